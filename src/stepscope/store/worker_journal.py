"""The samples of one DataLoader worker, on their way to the window that has asked for them.

The window may take the file at any moment, so what is new is appended ten times a second.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from stepscope.store.samples import Frame, Process, Thread

PERIOD_S = 0.02
_WRITE_EVERY_S = 0.1
_COLUMNS = ("frames", "stacks", "time_ns", "weight_us")
_THREAD_COLUMNS = ("sample", "stack", "state")


class Journal:
    def __init__(self, folder: str, process: Process) -> None:
        self._path = Path(folder, f"{process.pid}-{os.urandom(4).hex()}.jsonl")
        self._path.touch()
        self._process = process
        self._written = dict.fromkeys(_COLUMNS + _THREAD_COLUMNS, 0)
        self._write_at = monotonic() + _WRITE_EVERY_S

    def write(self, *, last: bool = False) -> bool:
        """Raises FileNotFoundError once the window has taken the file, even if it asks again."""
        if (monotonic() < self._write_at and not last) or not self._process.threads:
            return True
        self._write_at, new = monotonic() + _WRITE_EVERY_S, {}
        for name, written in self._written.items():
            column = getattr(self._process if name in _COLUMNS else self._process.threads[0], name)
            new[name], self._written[name] = column[written:], len(column)
        with self._path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(json.dumps(new).encode() + b"\n")
        return True


def read_all(folder: Path) -> list[Process]:
    return [_read(path) for path in sorted(folder.glob("*.jsonl"))]


def _read(path: Path) -> Process:
    whole: dict[str, list[Any]] = {name: [] for name in _COLUMNS + _THREAD_COLUMNS}
    with suppress(ValueError):  # The last line may be torn.
        for line in path.read_bytes().splitlines():
            for name, values in json.loads(line).items():
                whole[name] += values
    thread = Thread("worker", True, **{name: whole.pop(name) for name in _THREAD_COLUMNS})
    frames = [Frame(*frame) for frame in whole.pop("frames")]
    pid = int(path.name.partition("-")[0])
    return Process(pid, frames, threads=[thread], **whole)
