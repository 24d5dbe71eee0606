"""A report in the formats of other tools: speedscope, CSV and Parquet."""

import csv
import io
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope import classify
from stepscope.analysis.model.profile import threads_of
from stepscope.analysis.model.trace import Numbering
from stepscope.analysis.read import sources
from stepscope.analysis.tables import Row
from stepscope.errors import StepscopeError
from stepscope.store import samples
from stepscope.store.files import atomic_file, encode_document, write_atomically
from stepscope.util.stderr import printable


def require(module: str, package: str) -> ModuleType:
    """Libraries that only one kind of output needs."""
    try:
        return import_module(module)
    except ImportError:
        raise StepscopeError(f"this output needs {package}: pip install {package}") from None


def speedscope(path: Path) -> bytes:
    """Encodes the stack samples in speedscope's file format: a profile for each thread
    and worker.
    """
    found = sources.find(path)
    files = dict.fromkeys([*map(sources.samples_path, found.sources), *found.samples])
    frames, profiles = Numbering(), []
    for file in filter(Path.exists, files):
        stored, rank = samples.read(file), f"rank {sources.rank_from_name(file)}"
        profiles += _profiles(rank, stored.job, frames)
        for worker in stored.workers:
            profiles += _profiles(f"{rank}, process {worker.pid}", worker, frames)
    if not profiles:
        raise StepscopeError(f"{path} has no stack samples. Only stepscope's own captures do.")
    shared = [
        {
            "name": f"{classify.place(frame).function}:{frame.line}",
            "file": frame.file,
            "line": frame.line,
        }
        for frame in frames
    ]
    return encode_document(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "exporter": "stepscope",
            "name": path.name,
            "shared": {"frames": shared},
            "profiles": profiles,
        }
    )


def _profiles(title: str, process: samples.Process, frames: Numbering) -> list[dict[str, Any]]:
    return [
        {
            "type": "sampled",
            "name": f"{title}, {name}",
            "unit": "microseconds",
            "startValue": 0,
            "endValue": sum(sample.us for sample in taken),
            "samples": [[frames[frame] for frame in sample.stack] for sample in taken],
            "weights": [sample.us for sample in taken],
        }
        for name, _, taken in threads_of(process)
        if taken
    ]


# Tables as CSV or Parquet files.


def write_csv(tables: dict[str, list[Row]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        text = io.StringIO()
        csv.writer(text).writerows([*rows[:1], *(map(_inert, row.values()) for row in rows)])
        write_atomically(folder / f"{name}.csv", text.getvalue().encode())


def _inert(value: object) -> object:
    # A spreadsheet would run a name such as `=cmd|...` as a formula.
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_parquet(tables: dict[str, list[Row]], folder: Path) -> None:
    arrow, parquet = require("pyarrow", "pyarrow"), require("pyarrow.parquet", "pyarrow")
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with atomic_file(folder / f"{name}.parquet", replace=True) as file:
            parquet.write_table(arrow.Table.from_pylist(rows), file)
