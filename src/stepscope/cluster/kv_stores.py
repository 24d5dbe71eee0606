"""Places where ranks leave short texts for each other. No call ever waits for another rank."""

import socket
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from stepscope.base.signal_errors import ignoring
from stepscope.base.threads import Worker
from stepscope.errors import StepscopeError
from stepscope.runtime.identity import process_group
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


def job_store() -> Any:
    """Looked up for each call: a reference of ours would keep its server alive past its group."""
    distributed = process_group()
    if distributed is None:
        raise StepscopeError("the job has ended its process group")
    return distributed.distributed_c10d._get_default_store()


def job_store_server() -> tuple[str, int] | None:
    """Its address, if it is a TCP store."""
    store = job_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if type(store).__name__ == "TCPStore" else None


class OwnClient:
    """A client serves one call at a time, and the job's may wait for ever, as in `new_group`."""

    def __init__(self) -> None:
        self._client: Any = None
        self._address: tuple[str, int] | None = None

    def __call__(self) -> Any:
        if (address := job_store_server()) is None:
            return job_store()
        if self._client is None or address != self._address:
            # torch would try a server that has gone again and again, and print each failure.
            socket.create_connection(address, _ANSWER_WITHIN_S).close()
            timeout = timedelta(seconds=_ANSWER_WITHIN_S)
            self._client = process_group().TCPStore(
                *address, is_master=False, timeout=timeout, wait_for_workers=False
            )
            self._address = address
        return self._client

    def drop(self) -> None:
        self._client = None


class DistributedStore:
    """The job's own torch.distributed store. It is not a process group, and has no collectives."""

    def __init__(self, store: Callable[[], Any] | None = None) -> None:
        self._own_client = OwnClient()
        self._store = store or self._own_client
        # A server that is suspended never answers, and the control thread must go on.
        self._worker = Worker("stepscope-store")

    def get(self, key: str) -> str | None:
        # The store's own get waits for the key. This never matches, and tells what is there.
        text = self._call("compare_set", key, _ABSENT, _ABSENT).decode()
        return None if text == _ABSENT else str(text)

    def put(self, key: str, text: str) -> None:
        self._call("set", key, text)

    def claim(self, key: str, text: str) -> str:
        return str(self._call("compare_set", key, "", text).decode())

    def take_number(self, key: str) -> int:
        return int(self._call("add", key, 1))

    def numbers_taken(self, key: str) -> int:
        return int(self._call("add", key, 0))

    def _call(self, method: str, key: str, *arguments: object) -> Any:
        def call() -> Any:
            try:
                return getattr(self._store(), method)(f"stepscope/{key}", *arguments)
            except Exception:
                self._own_client.drop()
                raise

        return self._worker.call(call, _ANSWER_WITHIN_S)
