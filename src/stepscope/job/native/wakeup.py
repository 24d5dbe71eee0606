"""Sleeps until a window's sample is due, sees what each thread does, and gets the GIL at once.

A thread that just wakes up waits 5 ms for the GIL while Python code runs, and so never sees a
shorter function. A lower switch interval would change how the job's own threads share the GIL. So
it is lowered for our one request alone, by a chain of C calls that needs no GIL.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain, compress
from typing import Any

from stepscope.job.native import machine_code, signals, thread_states
from stepscope.job.native.machine_code import NativeCall, address_of
from stepscope.job.native.thread_states import Gil
from stepscope.job.patching import Patch, patch
from stepscope.store.samples import ThreadState
from stepscope.util.libc import libc
from stepscope.util.signal_errors import ignoring

_MOST_THREADS = 16
# An interval in microseconds that no job sets, and that so marks it as ours.
_URGENT = 3
_PR_SET_TIMERSLACK = 29
_the_jobs_interval = 5000


class _Memory(ctypes.Structure):
    _fields_ = (
        ("calls", NativeCall * (_MOST_THREADS + 3)),
        ("timespec", ctypes.c_long * 2),
        ("urgent", ctypes.c_ulong),
        ("gil", Gil),
        ("system_calls", ctypes.c_char * 40 * _MOST_THREADS),
    )


@cache
def _parts() -> tuple[Gil, _Memory, Callable[[Any], None]]:
    """Returns the GIL itself, the memory for the calls, and the routine that makes them."""
    the_gil, memory = Gil.from_address(thread_states.gil_address()), machine_code.permanent(_Memory)
    routine = machine_code.executable(machine_code.instructions().follow_calls)
    memory.urgent, memory.gil.interval = _URGENT, the_gil.interval
    signals.at_fork("after_in_child", _restore_interval)
    return the_gil, memory, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine)


def _interval_as_the_job_set_it() -> int:
    global _the_jobs_interval
    if (found := _parts()[1].gil.interval) not in (0, _URGENT):
        _the_jobs_interval = found
    return _the_jobs_interval


def _restore_interval() -> None:
    """Restores the switch interval, also in the child of a fork that came while we asked for the
    GIL.
    """
    the_gil, interval = _parts()[0], _interval_as_the_job_set_it()
    if the_gil.interval == _URGENT:
        the_gil.interval = interval


def _as_the_job_set_it(applied: Patch) -> Callable[[], float]:
    def getswitchinterval() -> float:
        interval: float = applied.original()
        is_ours = round(interval * 1e6) == _URGENT
        return 1e-6 * _interval_as_the_job_set_it() if is_ours else interval

    return getswitchinterval


class Wakeup:
    """For one thread at a time, which makes it and uses it."""

    def __init__(self, undo: ExitStack) -> None:
        self._gil, self._memory, self._follow = _parts()
        self._first_call = ctypes.addressof(self._memory.calls)
        self._files: dict[int, int] = {}
        self._slots: dict[int, int] = {}
        self._idents: dict[int, int] = {}
        self._holder: int | None = None
        undo.callback(_restore_interval)
        undo.callback(self._close_all_but, [])
        patch(undo, sys, "getswitchinterval", _as_the_job_set_it)
        libc.prctl(_PR_SET_TIMERSLACK, 1000, 0, 0, 0)  # Or the request takes 50 us longer.
        self.observe({})

    def observe(self, native_ids: dict[int, int]) -> None:
        """Takes the kernel's ids of threads, by Python's."""
        chosen = dict(list(native_ids.items())[:_MOST_THREADS])
        self._close_all_but(list(chosen.values()))
        for native_id in chosen.values() - self._files.keys():
            with ignoring(OSError):
                path = f"/proc/self/task/{native_id}/syscall"
                self._files[native_id] = os.open(path, os.O_RDONLY)
        files = {ident: self._files[n] for ident, n in chosen.items() if n in self._files}
        self._slots = {ident: slot for slot, ident in enumerate(files)}
        self._idents = thread_states.idents_by_state()
        memory, the_gil, address = self._memory, ctypes.addressof(self._gil), ctypes.addressof
        texts = zip(files.values(), memory.system_calls, strict=False)
        calls: list[tuple[Any, ...]] = [
            (libc.nanosleep, address(memory.timespec), 0),
            *((libc.pread, file, address(text), len(text) - 1, 0) for file, text in texts),
            (libc.memcpy, address(memory.gil), the_gil, Gil.locks_and_conditions.offset),
            (libc.memcpy, the_gil, address(memory) + _Memory.urgent.offset, Gil.interval.size),
        ]
        for index, (function, *arguments) in enumerate(calls):
            following = address(memory.calls[index + 1]) if index + 1 < len(calls) else None
            memory.calls[index] = NativeCall(
                address_of(function), (*arguments,), following, following
            )

    def _close_all_but(self, native_ids: list[int]) -> None:
        for native_id in self._files.keys() - set(native_ids):
            with ignoring(OSError):
                # The job may have closed all its files, and opened another with this number.
                file = self._files.pop(native_id)
                if os.readlink(f"/proc/self/fd/{file}").endswith(f"/{native_id}/syscall"):
                    os.close(file)

    def sleep(self, nanoseconds: int) -> Iterator[object]:
        """Returns an iterator that sleeps when it is gone through.

        No bytecode runs, so the caller can read the stacks at once.

        The interval is put back first, or the thread that we took it from would ask for it at once.
        """
        memory = self._memory
        memory.timespec[:] = divmod(max(nanoseconds, 0), 10**9)
        is_ours = map(_URGENT.__eq__, map(getattr, [self._gil], ["interval"]))
        saved = compress(filter(None, map(getattr, [memory.gil], ["interval"])), is_ours)
        return chain(
            map(self._follow, [self._first_call]), map(setattr, [self._gil], ["interval"], saved)
        )

    def woke(self) -> None:
        _restore_interval()
        seen = self._memory.gil
        self._holder = self._idents.get(seen.holder) if seen.locked == 1 else None

    def state_of(self, ident: int) -> ThreadState:
        """Returns a thread's state as the last sleep ended."""
        if ident == self._holder:
            return ThreadState.PYTHON
        if ident not in self._slots:
            return ThreadState.UNKNOWN
        # "running", or the number of a system call and its arguments.
        number, _, rest = self._memory.system_calls[self._slots[ident]].value.partition(b" ")
        if not number or number.startswith(b"running"):
            return ThreadState.NATIVE if number else ThreadState.UNKNOWN
        on = int(rest.partition(b" ")[0], 16) - ctypes.addressof(self._gil)
        return ThreadState.WAITING_FOR_GIL if 0 <= on < ctypes.sizeof(Gil) else ThreadState.BLOCKED
