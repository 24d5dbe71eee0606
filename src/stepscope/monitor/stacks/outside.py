"""One look at another process: where a thread is, and what it is doing there."""

import os
import struct
import sys
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

from stepscope import classify
from stepscope.host import blocking
from stepscope.host.blocking import Target
from stepscope.host.frames import Call, Frames
from stepscope.host.gil_layout import GilLayout
from stepscope.monitor.stacks import locks
from stepscope.monitor.stacks.austin import Austin
from stepscope.monitor.stacks.unwinder import Unwinder
from stepscope.store.run_log import Stack
from stepscope.store.samples import State, not_too_deep

_TRIES = 5
_GIL, _POINTER, _NATIVE_ID = struct.Struct("LNi"), struct.Struct("N"), struct.Struct("i")


class Activity(NamedTuple):
    state: State
    # The thread that holds the GIL.
    holder: int | None = None
    target: Target | None = None


class Outside:
    """It raises PermissionError where the process may not be read. For one thread at a time."""

    def __init__(self, pid: int, gil: GilLayout | None, frames: Frames) -> None:
        self.pid, self._gil, self._frames = pid, gil, frames
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._reader: Austin | Unwinder | None = None

    def is_ready(self) -> bool:
        """A thread that samples other processes too asks this first, so that it never waits."""
        return not self._started().is_starting

    def calls(self, thread: int) -> dict[int, list[Call]] | None:
        """Of all threads that could be read, or None if that one could not."""
        rounds: Any = self._started().rounds()
        with closing(rounds):
            return next((found for found in islice(rounds, _TRIES) if thread in found), None)

    def stack(self, calls: list[Call]) -> Stack:
        return tuple(map(self._frames.of, not_too_deep(calls)))

    def activity(self, thread: int) -> Activity:
        with suppress(OSError, OverflowError, ValueError, struct.error):
            if (holder := self._holder()) == thread:
                return Activity(State.PYTHON, holder)
            return self._without_the_gil(thread, holder)
        return Activity(State.UNKNOWN)

    def awaited(
        self, target: Target | None, thread: int, calls: dict[int, list[Call]]
    ) -> Target | None:
        """Names a lock and its holder. A lock with no name is some wait for another thread."""
        if target is None or target in (blocking.TIMER, blocking.DRIVER):
            return None
        if target.kind != "lock":
            return target
        if (lock := locks.awaited(self.stack(calls[thread]), self._frames)) is None:
            return None
        if target == blocking.SHARED_LOCK:
            return Target("lock", lock, "another process")
        stacks = {each: self.stack(its) for each, its in calls.items() if its}
        own = stacks.pop(thread)
        if held_in := locks.holder(lock, stacks.values(), self._frames):
            who = f"another thread, in {classify.place(held_in)}, to judge by the lock's name"
            return Target("lock", lock, who)
        if held_in := locks.holder(lock, [classify.in_the_worker(own)], self._frames):
            return Target("lock", lock, "this very thread")
        return Target("lock", lock)

    def close(self) -> None:
        os.close(self._memory)
        if self._reader is not None:
            self._reader.close()

    def _started(self) -> Austin | Unwinder:
        kind = Unwinder if sys.version_info >= (3, 14) else Austin
        self._reader = self._reader or kind(self.pid)
        return self._reader

    def _holder(self) -> int | None:
        if (gil := self._gil) is None:
            return None
        _, state, locked = self._read(_GIL, gil.address)
        if locked != 1:
            return None
        (pthread,) = self._read(_POINTER, state + gil.ident_offset)
        return self._read(_NATIVE_ID, pthread + gil.native_id_offset)[0]

    def _without_the_gil(self, thread: int, holder: int | None) -> Activity:
        """The file has "running", or the number of a system call and its arguments."""
        if (gil := self._gil) is None:
            return Activity(State.UNKNOWN, holder)
        with open(f"/proc/{self.pid}/task/{thread}/syscall", "rb", buffering=0) as file:
            call = file.read(200).split()
        if call == [b"running"]:
            return Activity(State.NATIVE, holder)
        if 0 <= int(b"".join(call[1:2]), 16) - gil.address < gil.size:
            return Activity(State.WAITING_FOR_GIL, holder)
        return Activity(State.BLOCKED, holder, blocking.target_of(self.pid, self._memory, call))

    def _read(self, layout: struct.Struct, address: int) -> tuple[int, ...]:
        return layout.unpack(os.pread(self._memory, layout.size, address))
