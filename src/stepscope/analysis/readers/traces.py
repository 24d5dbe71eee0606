"""Picks the reader for a source."""

from collections.abc import Iterator
from pathlib import Path

from stepscope.analysis.model.trace import Trace
from stepscope.analysis.readers import (
    ascend_csv,
    ascend_db,
    ascend_result,
    chrome,
    device_checks,
    nsight,
)
from stepscope.analysis.readers.json_stream import Progress
from stepscope.analysis.readers.sources import ASCEND_OUTPUT
from stepscope.errors import StepscopeError


def read(source: Path, on_progress: Progress, processes: int = 1) -> Iterator[Trace]:
    """Gives one trace for each device."""
    for trace in _unchecked(source, on_progress, processes):
        device_checks.check(trace)
        yield trace


def _unchecked(source: Path, on_progress: Progress, processes: int) -> Iterator[Trace]:
    if source.is_dir():
        output = source if source.name == ASCEND_OUTPUT else source / ASCEND_OUTPUT
        yield ascend_result.read(output, on_progress, processes)
    elif source.suffix.lower() == ".csv" and source.is_file():
        yield ascend_csv.read(source)
    elif source.suffix.lower() == ".db" and source.is_file():
        yield ascend_db.read(source)
    elif source.suffix.lower() == ".sqlite" and source.is_file():
        yield from nsight.read(source)
    elif source.suffix.lower() in (".nsys-rep", ".qdrep"):
        raise StepscopeError(
            "only nsys can read it. Export it first: nsys export --type sqlite FILE"
        )
    else:
        yield from chrome.read(source, on_progress, processes)
