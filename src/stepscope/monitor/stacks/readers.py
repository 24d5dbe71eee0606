"""Reads the stacks of another process from its memory, and never pauses it."""

import os
import re
import select
import signal
import struct
import subprocess
import sys
import tty
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache
from importlib import import_module, metadata
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

from stepscope import classify
from stepscope.errors import StepscopeError, describe
from stepscope.monitor.stacks.source import CallSite, Frames
from stepscope.procfs import blocking, processes
from stepscope.procfs.blocking import Target
from stepscope.protocol.shared_memory import GilLayout
from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame, ThreadState, not_too_deep

_INTERVAL_US = 2000
STARTS_WITHIN_S, _ANSWERS_WITHIN_S = 2.0, 0.2
# The thread, its calls from the outermost on, and the microseconds since the round before.
_LINE = re.compile(rb"P\d+;T\d+:(\d+);?(.*) (\d+)")


@cache
def _program() -> str:
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("austin-dist") or ():
            if file.name == "austin" and os.access(path := str(file.locate()), os.X_OK):
                return path
    raise StepscopeError("the package austin-dist is not installed")


class Austin:
    """Reads a process's stacks through Austin, which copies its memory and never pauses it.

    Austin only samples at a fixed rate, which would fall into step with a training loop. So it
    stays stopped, and is let run for one round of the threads whenever a sample is due. It writes
    to a terminal, since only there does it flush each line. That is also its controlling terminal,
    so the kernel ends it when the monitor dies.
    """

    def __init__(self, pid: int) -> None:
        self._pid, program = pid, _program()
        if processes.is_free_threaded(pid):
            raise StepscopeError("Austin cannot read a free-threaded Python")
        self._terminal, theirs = os.openpty()
        try:
            tty.setraw(theirs)
            terminal = os.ttyname(theirs)
            options = [f"--interval={_INTERVAL_US}", f"--output={terminal}", f"--pid={pid}"]
            self._process = subprocess.Popen(
                # A session gets its controlling terminal only by opening one for reading too.
                ["/bin/sh", "-c", 'exec "$@" <>"$0"', terminal, program, *options],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"AUSTIN_NO_LOGGING": "1"},
                start_new_session=True,
            )
        except OSError:
            os.close(self._terminal)
            raise
        finally:
            os.close(theirs)
        self._output = select.poll()
        self._output.register(self._terminal, select.POLLIN)
        self._stopped_at, self._has_begun = monotonic(), False

    @property
    def is_starting(self) -> bool:
        """Tells whether Austin has yet to print anything.

        To ask it for a round would then mean to wait.
        """
        self._has_begun = self._has_begun or bool(self._output.poll(0))
        return not self._has_begun and monotonic() < self._stopped_at + STARTS_WITHIN_S

    def rounds(self) -> Iterator[dict[int, list[CallSite]]]:
        """Yields rounds, each with the stacks that were read whole, by thread.

        It stops when this is closed.
        """
        stopped_us = 1e6 * (monotonic() - self._stopped_at)
        if self.is_starting:
            stopped_us, self._has_begun = 0, bool(self._output.poll(1000 * STARTS_WITHIN_S))
        if not self._has_begun:
            raise StepscopeError("Austin does not answer")
        while stopped_us and self._output.poll(0):
            self._read()
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            for number, (since_us, lines) in enumerate(self._rounds()):
                # The first may be the rest of one that the last stop has interrupted.
                if number or since_us >= min(stopped_us / 2, 5 * _INTERVAL_US):
                    parsed = {thread: _calls(line) for thread, line in lines.items()}
                    yield {thread: calls for thread, calls in parsed.items() if calls is not None}
        finally:
            os.kill(self._process.pid, signal.SIGSTOP)
            self._stopped_at = monotonic()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)

    def _rounds(self) -> Iterator[tuple[int, dict[int, bytes]]]:
        # A round ends with the main thread. If that has no line, a thread comes a second time.
        lines: dict[int, bytes] = {}
        rest, since_us, deadline = b"", 0, monotonic() + _ANSWERS_WITHIN_S
        while self._output.poll(max(deadline - monotonic(), 0) * 1000) and monotonic() < deadline:
            *whole, rest = (rest + self._read()).split(b"\n")
            for match in filter(None, map(_LINE.fullmatch, whole)):
                if (thread := int(match[1])) in lines:
                    yield since_us, lines
                    lines = {}
                lines[thread], since_us = match[2], int(match[3])
                if thread == self._pid:
                    yield since_us, lines
                    lines = {}

    def _read(self) -> bytes:
        with suppress(OSError):
            if content := os.read(self._terminal, 1 << 16):
                return content
        raise StepscopeError("Austin cannot read this process")


def _calls(line: bytes) -> list[CallSite] | None:
    """Returns None for a stack that moved while it was read, or has a name that is not ASCII."""
    try:
        return list(map(_call, line.split(b";"))) if line else []
    except ValueError:
        return None


@lru_cache(10_000)
def _call(text: bytes) -> CallSite:
    file, name, line = text.decode("ascii").rsplit(":", 2)
    return CallSite(name, file, int(line))


class Unwinder:
    """Reads a process's stacks through Python's own reader, which it has from 3.14 on."""

    is_starting = False

    def __init__(self, pid: int) -> None:
        try:
            self._unwinder: Any = import_module("_remote_debugging").RemoteUnwinder(
                pid, all_threads=True
            )
        except (ImportError, RuntimeError) as error:
            raise StepscopeError(f"Python cannot read this process ({describe(error)})") from None

    def rounds(self) -> Iterator[dict[int, list[CallSite]]]:
        """Yields the stacks by thread. A round is empty if a stack moved while it was read."""
        while True:
            try:
                threads = self._unwinder.get_stack_trace()
            except (OSError, RuntimeError, ValueError, MemoryError):
                threads = []
            yield {
                thread.thread_id: [
                    CallSite(frame.funcname, frame.filename, max(frame.lineno or 0, 0))
                    for frame in reversed(thread.frame_info)
                ]
                for thread in threads
            }

    def close(self) -> None:
        self._unwinder = None


# Which of Python's locks a thread waits for, and who holds it. A lock itself does not tell.
#
# So this goes by the source: a holder is a thread that stands inside a `with` of the same lock.


_TAKES = re.compile(
    r"\s*(?:with\s+([\w.]+)\s*[:,]|.*?([\w.]+)\.acquire\(|.*?([\w.]+)\.__enter__\()"
)


def awaited_lock(stack: Stack, frames: Frames) -> str | None:
    """Gives the lock as the innermost line names it. A condition's wait has one of its own."""
    if stack and stack[-1].module == "threading" and stack[-1].function.endswith("wait"):
        return None
    match = _TAKES.match(frames.text(stack[-1])) if stack else None
    return match and next(filter(None, match.groups()))


def lock_holder(lock: str, others: Iterable[Stack], frames: Frames) -> Frame | None:
    """Gives the innermost frame of the user's in the thread that holds it."""
    name = lock.rpartition(".")[2]
    for stack in others:
        if any(name in frames.entered(frame) for frame in stack):
            own = (f for f in reversed(stack) if classify.origin(f) is not classify.Origin.RUNTIME)
            return next(own, stack[-1])
    return None


_TRIES = 5
_GIL, _POINTER, _NATIVE_ID = struct.Struct("LNi"), struct.Struct("N"), struct.Struct("i")


class ThreadActivity(NamedTuple):
    state: ThreadState
    # The thread that holds the GIL.
    holder: int | None = None
    target: Target | None = None


class StackReader:
    """One look at another process: where a thread is, and what it is doing there.

    It raises PermissionError where the process may not be read. For one thread at a time.
    """

    def __init__(self, pid: int, gil: GilLayout | None, frames: Frames) -> None:
        self.pid, self._gil, self._frames = pid, gil, frames
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._reader: Austin | Unwinder | None = None

    def is_ready(self) -> bool:
        """Tells whether a read would return at once.

        A thread that samples other processes too asks this first, so that it never waits.
        """
        return not self._started().is_starting

    def calls(self, thread: int) -> dict[int, list[CallSite]] | None:
        """Reads the stacks of all threads that can be read, or gives None if that one cannot."""
        rounds: Any = self._started().rounds()
        with closing(rounds):
            return next((found for found in islice(rounds, _TRIES) if thread in found), None)

    def stack(self, calls: list[CallSite]) -> Stack:
        return tuple(map(self._frames.of, not_too_deep(calls)))

    def activity(self, thread: int) -> ThreadActivity:
        with suppress(OSError, OverflowError, ValueError, struct.error):
            if (holder := self._holder()) == thread:
                return ThreadActivity(ThreadState.PYTHON, holder)
            return self._without_the_gil(thread, holder)
        return ThreadActivity(ThreadState.UNKNOWN)

    def awaited(
        self, target: Target | None, thread: int, calls: dict[int, list[CallSite]]
    ) -> Target | None:
        """Names a lock and its holder. A lock with no name is some wait for another thread."""
        if target is None or target in (blocking.TIMER, blocking.DRIVER):
            return None
        if target.kind != "lock":
            return target
        if (lock := awaited_lock(self.stack(calls[thread]), self._frames)) is None:
            return None
        if target == blocking.SHARED_LOCK:
            return Target("lock", lock, "another process")
        stacks = {each: self.stack(its) for each, its in calls.items() if its}
        own = stacks.pop(thread)
        if held_in := lock_holder(lock, stacks.values(), self._frames):
            who = f"another thread, in {classify.place(held_in)}, to judge by the lock's name"
            return Target("lock", lock, who)
        if held_in := lock_holder(lock, [classify.in_the_worker(own)], self._frames):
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

    def _without_the_gil(self, thread: int, holder: int | None) -> ThreadActivity:
        # The file has "running", or the number of a system call and its arguments.
        if (gil := self._gil) is None:
            return ThreadActivity(ThreadState.UNKNOWN, holder)
        with open(f"/proc/{self.pid}/task/{thread}/syscall", "rb", buffering=0) as file:
            call = file.read(200).split()
        if call == [b"running"]:
            return ThreadActivity(ThreadState.NATIVE, holder)
        if 0 <= int(b"".join(call[1:2]), 16) - gil.address < gil.size:
            return ThreadActivity(ThreadState.WAITING_FOR_GIL, holder)
        return ThreadActivity(
            ThreadState.BLOCKED, holder, blocking.target_of(self.pid, self._memory, call)
        )

    def _read(self, layout: struct.Struct, address: int) -> tuple[int, ...]:
        return layout.unpack(os.pread(self._memory, layout.size, address))
