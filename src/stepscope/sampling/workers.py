"""The samples of DataLoader workers, and their way to the parent.

A worker may be ended at any moment, so it appends what is new to its file ten times a second.
"""

import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from stepscope.base.signal_errors import ignoring
from stepscope.sampling.request_folder import request_folder
from stepscope.sampling.sampler import WORKER_PERIOD_S, Sampler
from stepscope.store.local import make_private
from stepscope.store.samples import Process

_WRITE_EVERY_S = 0.1
_COLUMNS = ("frames", "stacks", "time_ns", "weight_us")
_THREAD_COLUMNS = ("sample", "stack", "state")


def sample_into(folder: str, fetching_thread: int) -> None:
    """In a worker, until the folder is gone."""
    sampler = Sampler(fetching_thread, WORKER_PERIOD_S)
    journal = _Journal(Path(folder, f"{os.getpid()}-{os.urandom(4).hex()}.jsonl"), sampler.process)
    with ExitStack() as undo, ignoring(FileNotFoundError):
        journal.create()
        sampler.run(undo, journal.write)


class _Journal:
    def __init__(self, path: Path, process: Process) -> None:
        self._path, self._process = path, process
        self._written = dict.fromkeys(_COLUMNS + _THREAD_COLUMNS, 0)
        self._write_at = monotonic() + _WRITE_EVERY_S

    def create(self) -> None:
        self._path.touch()

    def write(self) -> bool:
        """Raises FileNotFoundError once the parent has taken the file, even if it asks again."""
        if monotonic() < self._write_at or not self._process.threads:
            return True
        self._write_at, new = monotonic() + _WRITE_EVERY_S, {}
        for name, written in self._written.items():
            column = getattr(self._process if name in _COLUMNS else self._process.threads[0], name)
            new[name], self._written[name] = column[written:], len(column)
        with self._path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(json.dumps(msgspec.to_builtins(new)).encode() + b"\n")
        return True


class Request:
    """In the parent. Its workers sample while one is open, and a new one closes the last."""

    _last: "Request | None" = None

    def __init__(self) -> None:
        self._folder = Path(request_folder(os.getpid()))
        self.problems: list[str] = []

    @classmethod
    def is_open(cls) -> bool:
        return cls._last is not None and cls._last._folder == Path(request_folder(os.getpid()))

    def open(self) -> None:
        if Request._last is not None and self.is_open():
            Request._last.close()
        Request._last = self
        make_private(self._folder, self._folder.parent)

    def so_far(self) -> list[Process]:
        with ignoring(FileNotFoundError):
            return [_read(path) for path in sorted(self._folder.glob("*.jsonl"))]
        return []

    def close(self) -> list[Process]:
        if Request._last is not self:
            return []
        Request._last = None
        taken = self._folder.with_suffix(".taken")
        try:
            self._folder.rename(taken)
            self.problems += [path.read_text() for path in taken.glob("*.failed")]
            return [_read(path) for path in sorted(taken.glob("*.jsonl"))]
        except FileNotFoundError:
            return []
        finally:
            shutil.rmtree(taken, ignore_errors=True)


def _read(path: Path) -> Process:
    whole: dict[str, list[Any]] = {name: [] for name in _COLUMNS + _THREAD_COLUMNS}
    with ignoring(ValueError):  # The last line may be torn.
        for line in path.read_bytes().splitlines():
            for name, values in json.loads(line).items():
                whole[name] += values
    thread = {"name": "worker", "main": True} | {name: whole.pop(name) for name in _THREAD_COLUMNS}
    pid = int(path.name.partition("-")[0])
    return msgspec.convert({"pid": pid, "threads": [thread], **whole}, Process)
