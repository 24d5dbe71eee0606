"""Reads a process's stacks through Python's own reader, which it has from 3.14 on."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from stepscope.errors import StepscopeError, describe
from stepscope.host.frames import Call


class Unwinder:
    is_starting = False

    def __init__(self, pid: int) -> None:
        try:
            self._unwinder: Any = import_module("_remote_debugging").RemoteUnwinder(
                pid, all_threads=True
            )
        except (ImportError, RuntimeError) as error:
            raise StepscopeError(f"Python cannot read this process ({describe(error)})") from None

    def rounds(self) -> Iterator[dict[int, list[Call]]]:
        """By thread. A round is empty if a stack moved while it was read."""
        while True:
            try:
                threads = self._unwinder.get_stack_trace()
            except (OSError, RuntimeError, ValueError, MemoryError):
                threads = []
            yield {
                thread.thread_id: [
                    Call(frame.funcname, frame.filename, max(frame.lineno or 0, 0))
                    for frame in reversed(thread.frame_info)
                ]
                for thread in threads
            }

    def close(self) -> None:
        self._unwinder = None
