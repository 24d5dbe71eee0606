"""Calls the job's own torch.distributed store for the monitor, which has no torch."""

import _socket
import sys
from datetime import timedelta
from typing import Any, Literal

from stepscope.errors import StepscopeError
from stepscope.runtime.identity import process_group

_ANSWER_WITHIN_S = 3.0


def kind() -> Literal["tcp", "other"] | None:
    if process_group() is None:
        return None
    return "other" if _server() is None else "tcp"


class JobStore:
    """A client serves one call at a time, and the job's may wait for ever. So we have our own."""

    def __init__(self) -> None:
        self._client: Any = None
        self._address: tuple[str, int] | None = None

    def call(self, method: str, arguments: list[str | int]) -> str | int | None:
        try:
            store = self._store()
            if sys.modules["torch"].__version__ < (2, 4):
                store = _WithoutCompareSet(store)
            result: bytes | int | None = getattr(store, method)(*arguments)
        except Exception:
            self._client = None
            raise
        return result.decode() if isinstance(result, bytes) else result

    def _store(self) -> Any:
        if (address := _server()) is None:
            return _default_store()
        if self._client is None or address != self._address:
            _knock(*address)
            timeout = timedelta(seconds=_ANSWER_WITHIN_S)
            self._client = process_group().TCPStore(
                *address, is_master=False, timeout=timeout, wait_for_workers=False
            )
            self._address = address
        return self._client


class _WithoutCompareSet:
    """Before torch 2.4, `compare_set` makes its result without the GIL, which can crash the job."""

    def __init__(self, store: Any) -> None:
        self._store, self.add = store, store.add

    def set(self, key: str, text: str) -> None:
        self._store.set(key, text)
        self.add(f"{key}#sets", 1)

    def compare_set(self, key: str, expected: str, text: str) -> Any:
        """It serves our two uses: to read a key that may be absent, and to claim one."""
        if not self.add(f"{key}#sets", 0):
            if expected:
                return expected
            if self.add(f"{key}#claims", 1) == 1:
                self.set(key, text)
        return self._store.get(key)


def _default_store() -> Any:
    """Looked up for each call: a reference of ours would keep its server alive past its group."""
    if (distributed := process_group()) is None:
        raise StepscopeError("the job has ended its process group")
    return distributed.distributed_c10d._get_default_store()


def _server() -> tuple[str, int] | None:
    store = _default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if type(store).__name__ == "TCPStore" else None


def _knock(host: str, port: int) -> None:
    """torch would try a server that has gone again and again, and print each failure."""
    name = host.encode()  # For text, Python would import its IDNA codec.
    for family, style, _, _, address in _socket.getaddrinfo(name, port, 0, _socket.SOCK_STREAM):
        probe = _socket.socket(family, style)
        probe.settimeout(_ANSWER_WITHIN_S)
        is_there = probe.connect_ex(address) == 0
        probe.close()
        if is_there:
            return
    raise StepscopeError(f"nothing answers at {host}:{port}")
