"""Places where nodes leave short texts for each other. No call ever waits for another node."""

import hashlib
import os
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from stepscope.base.signal_errors import ignoring
from stepscope.channel import messages
from stepscope.errors import StepscopeError
from stepscope.monitor.job_process import JobProcess
from stepscope.store.files import read_snapshot, write_atomically

_MAX_BYTES = 16 << 20
_ABSENT = "?"
_ANSWER_WITHIN_S = 3.0


class KeyValueStore(Protocol):
    def get(self, key: str) -> str | None: ...

    def put(self, key: str, text: str) -> None: ...

    def claim(self, key: str, text: str) -> str:
        """Set the key unless another rank has. Returns the text that holds."""

    def take_number(self, key: str) -> int:
        """1 for the first caller, 2 for the next."""

    def numbers_taken(self, key: str) -> int: ...


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> str | None:
        try:
            return read_snapshot(f"{self._folder}/{key}", _MAX_BYTES).content.decode()
        except FileNotFoundError:
            return None

    def put(self, key: str, text: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / key, text.encode())

    def claim(self, key: str, text: str) -> str:
        return text if self._create(key, text) else self.get(key) or text

    def take_number(self, key: str) -> int:
        return next(n for n in count(self.numbers_taken(key) + 1) if self._create(f"{key}/{n}", ""))

    def numbers_taken(self, key: str) -> int:
        return sum(1 for _ in (self._folder / key).glob("[0-9]*"))

    def _create(self, key: str, text: str) -> bool:
        path = self._folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with ignoring(FileExistsError):
            write_atomically(path, text.encode(), replace=False)
            return True
        return False


class DistributedStore:
    """The job's own torch.distributed store, which one of its ranks calls for us."""

    def __init__(self, processes: list[JobProcess]) -> None:
        self._processes = processes
        self._failures = 0

    def get(self, key: str) -> str | None:
        # The store's own get waits for the key. This never matches, and tells what is there.
        text = self._call("compare_set", key, _ABSENT, _ABSENT)
        return None if text == _ABSENT else str(text)

    def put(self, key: str, text: str) -> None:
        self._call("set", key, text)

    def claim(self, key: str, text: str) -> str:
        return str(self._call("compare_set", key, "", text))

    def take_number(self, key: str) -> int:
        return int(self._call("add", key, 1))

    def numbers_taken(self, key: str) -> int:
        return int(self._call("add", key, 0))

    def _call(self, method: str, key: str, *arguments: object) -> Any:
        """After a failure it asks another rank, since that one may be frozen."""
        if not (there := [each for each in self._processes if each.connection is not None]):
            raise StepscopeError("the job has ended")
        process, named = there[self._failures % len(there)], [f"stepscope/{key}", *arguments]
        try:
            return process.call(Any, _ANSWER_WITHIN_S, messages.CallStore, method, named)
        except StepscopeError:
            self._failures += 1
            raise


def shared_store(processes: list[JobProcess], first: JobProcess) -> KeyValueStore:
    """Where the nodes meet. The list may grow later."""
    if first.first_step is not None and first.first_step.store is not None:
        return DistributedStore(processes)
    job = hashlib.sha256(os.fsencode(first.context.identity.peers)).hexdigest()[:12]
    return FolderStore(first.context.control.path / "status/boards" / job)
