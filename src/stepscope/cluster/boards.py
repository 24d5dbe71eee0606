"""Places where ranks leave short texts for each other. No call ever waits for another rank."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from stepscope.cluster.identity import process_group
from stepscope.errors import StepscopeError
from stepscope.store.files import read_snapshot, write_atomically

_MAX_BYTES = 16 << 20
_ABSENT = "?"


class Board(Protocol):
    def get(self, key: str) -> str | None: ...

    def put(self, key: str, text: str) -> None: ...

    def claim(self, key: str, text: str) -> str:
        """Set the key unless another rank has. Returns the text that holds."""

    def take_number(self, key: str) -> int:
        """1 for the first caller, 2 for the next."""

    def numbers_taken(self, key: str) -> int: ...


class FolderBoard:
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
        with suppress(FileExistsError):
            write_atomically(path, text.encode(), replace=False)
            return True
        return False


def job_store() -> Any:
    """Looked up for each call: a reference of ours would keep its server alive past its group."""
    distributed = process_group()
    if distributed is None:
        raise StepscopeError("the job has ended its process group")
    return distributed.distributed_c10d._get_default_store()


def job_store_is_a_server() -> bool:
    """A file store keeps every value that was ever set, so it must be spared our heartbeats."""
    store = job_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "TCPStore"


class StoreBoard:
    """The job's own torch.distributed store. It is not a process group, and has no collectives."""

    def __init__(self, store: Callable[[], Any] = job_store) -> None:
        self._store = store

    def get(self, key: str) -> str | None:
        # The store's own get waits for the key. This never matches, and tells what is there.
        text = self._store().compare_set(f"stepscope/{key}", _ABSENT, _ABSENT).decode()
        return None if text == _ABSENT else str(text)

    def put(self, key: str, text: str) -> None:
        self._store().set(f"stepscope/{key}", text)

    def claim(self, key: str, text: str) -> str:
        return str(self._store().compare_set(f"stepscope/{key}", "", text).decode())

    def take_number(self, key: str) -> int:
        return int(self._store().add(f"stepscope/{key}", 1))

    def numbers_taken(self, key: str) -> int:
        return int(self._store().add(f"stepscope/{key}", 0))
