"""The step log: lines of JSON, each whole by itself, in `DIR/steps/<run>-<writer>.jsonl`."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from stepscope.errors import StepscopeError
from stepscope.store.control import ControlFolder

VERSION = 1
FOLDER = "steps"
# What a line of the kind "steps" has a list of.
COLUMNS = (
    "step",
    "wall_us",
    "data_us",
    "forward_us",
    "backward_us",
    "optimizer_us",
    "gc_us",
    "cpu_us",
    "backward_cpu_us",
    "loop_us",
    "profiled",
)
TIMES = COLUMNS[1:-1]
DEVICE_PHASES = ("data", "forward", "backward", "optimizer", "other")
# What a line of the kind "device_steps" has a list of.
DEVICE_COLUMNS = ("step", *(f"{phase}_us" for phase in DEVICE_PHASES), "forward_busy_us")
Line = dict[str, Any]


class Place(TypedDict):
    """A stack, and the share of a slow step's samples that found it."""

    share: float
    frames: list[str]


def device_medians(rows: Sequence[Sequence[int]]) -> dict[str, int]:
    """Of rows with DEVICE_COLUMNS, by the names that they have beside the host's times."""
    columns = zip(DEVICE_COLUMNS[1:], list(zip(*rows, strict=True))[1:], strict=False)
    return {f"device_{name}": sorted(times)[len(times) // 2] for name, times in columns}


def encode(line: Line) -> bytes:
    # The newline comes first, so that a line torn by a kill spoils no other.
    return b"\n" + json.dumps({"version": VERSION, **line}, separators=(",", ":")).encode()


def latest_run(control: ControlFolder) -> str | None:
    logs = [path for home in control.homes for path in home.glob(f"{FOLDER}/*-*-*-*.jsonl")]
    newest = max(logs, key=lambda path: path.stat().st_mtime, default=None)
    return None if newest is None else "-".join(newest.name.split("-")[:3])


class Reader:
    """Each call of `new_lines` goes on where the last one ended, also across a rotation."""

    def __init__(self, control: ControlFolder, run: str) -> None:
        self._homes, self._run = control.homes, run
        self._offsets: dict[tuple[int, bytes], int] = {}

    def new_lines(self) -> Iterator[Line]:
        for suffix in (".jsonl.1", ".jsonl"):
            for home in self._homes:
                for path in sorted(home.glob(f"{FOLDER}/{self._run}-*{suffix}")):
                    with suppress(FileNotFoundError):
                        yield from self._read(path) if path.is_file() else ()

    def _read(self, path: Path) -> Iterator[Line]:
        with open(path, "rb") as file:
            key = os.fstat(file.fileno()).st_ino, file.read(100)
            offset = file.seek(self._offsets.get(key, 0))
            for text in file:
                offset += len(text)
                try:
                    line = json.loads(text)
                    too_new = line["version"] > VERSION
                    whole = _is_whole(_with_every_column(line))
                except (ValueError, KeyError, TypeError, RecursionError):
                    continue
                if too_new:
                    raise StepscopeError(f"{path} has a newer format. Upgrade stepscope.")
                self._offsets[key] = offset
                if whole:
                    yield line


def _with_every_column(line: Line) -> Line:
    """In older logs, the loop's own time is part of `forward_us`."""
    if line.get("kind") == "steps":
        line.setdefault("loop_us", [0] * len(line.get("step", ())))
    return line


def _is_whole(line: Line) -> bool:
    if line["version"] > VERSION or not isinstance(line["rank"], int):
        return False
    if columns := {"steps": COLUMNS, "device_steps": DEVICE_COLUMNS}.get(line["kind"]):
        return len({len(line[column]) for column in columns}) == 1 and len(line["step"]) > 0
    return isinstance(line["step"], int) and isinstance(line["message"], str)
