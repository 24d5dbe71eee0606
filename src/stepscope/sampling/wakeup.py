"""Sleeps until a sample is due, sees what each thread is doing, and gets the GIL at once.

A thread that just wakes up waits 5 ms for the GIL while Python code runs, and so never sees a
shorter function. A lower switch interval would change how the job's own threads share the GIL. So
it is lowered for our one request alone, by a chain of C calls that needs no GIL.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from itertools import chain, compress, starmap
from time import monotonic_ns
from typing import Any, NamedTuple

from stepscope.base import machine_code, signals, thread_states
from stepscope.base.machine_code import Call, address_of, libc
from stepscope.base.patches import Patch, patch
from stepscope.base.signal_errors import ignoring
from stepscope.errors import StepscopeError
from stepscope.steps.counter import counter
from stepscope.store.samples import State

MOST_THREADS = 16
# Intervals in microseconds, which also mark them as ours. The request is repeated that often while
# native code holds the GIL, so the sampler that never stops is the more patient one.
URGENT, PATIENT = 3, 101
# How far into the runtime's state (until Python 3.11) or the interpreter's the GIL may lie.
_SEARCHED_BYTES = 16384 if sys.version_info >= (3, 12) else 512
_PR_SET_TIMERSLACK = 29


class _Gil(ctypes.Structure):
    """CPython's `_gil_runtime_state`."""

    _fields_ = (
        ("interval", ctypes.c_ulong),
        ("holder", ctypes.c_size_t),
        ("locked", ctypes.c_int),
        ("locks_and_conditions", ctypes.c_size_t * 25),
    )


class _Memory(ctypes.Structure):
    _fields_ = (
        ("calls", Call * (MOST_THREADS + 3)),
        ("timespec", ctypes.c_long * 2),
        ("urgent", ctypes.c_ulong),
        ("gil", _Gil),
        ("system_calls", ctypes.c_char * 40 * MOST_THREADS),
    )


@cache
def _parts() -> tuple[_Gil, Callable[[Any], None]]:
    """The GIL itself, and the routine that makes the calls."""
    gil, routine = _find_gil(), machine_code.executable(machine_code.instructions().follow_calls)
    signals.after_fork_in_child(_restore_interval)
    return gil, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine)


# For the calls, by the interval that they set.
_memories: dict[int, _Memory] = {}
_the_jobs_interval = 5000


def _find_gil() -> _Gil:
    """It begins with the switch interval, and then this thread's state, since we hold it."""
    if sys.version_info >= (3, 12):
        start = thread_states.python_api("PyInterpreterState_Get")()
    else:
        start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    global _the_jobs_interval
    _the_jobs_interval = round(sys.getswitchinterval() * 1e6)
    wanted = _the_jobs_interval, thread_states.python_api("PyThreadState_Get")()
    words = list((ctypes.c_size_t * (_SEARCHED_BYTES // thread_states.WORD)).from_address(start))
    for index in range(len(words) - 1):
        if (words[index], words[index + 1]) == wanted:
            return _Gil.from_address(start + index * thread_states.WORD)
    raise StepscopeError("this build of Python has no GIL of a known layout")


def _interval_as_the_job_set_it() -> int:
    """A sampler that finds the other's interval must not take it for the job's."""
    global _the_jobs_interval
    for memory in list(_memories.values()):
        if (found := memory.gil.interval) not in (0, URGENT, PATIENT):
            _the_jobs_interval, memory.gil.interval = found, 0
    return _the_jobs_interval


def _restore_interval() -> None:
    """Also for the child of a fork that came while we were asking for the GIL."""
    if _parts.cache_info().currsize:
        gil, interval = _parts()[0], _interval_as_the_job_set_it()
        if gil.interval in _memories:
            gil.interval = interval


def _as_the_job_set_it(applied: Patch) -> Callable[[], float]:
    def getswitchinterval() -> float:
        interval: float = applied.original()
        is_ours = round(interval * 1e6) in _memories
        return 1e-6 * _interval_as_the_job_set_it() if is_ours else interval

    return getswitchinterval


class Look(NamedTuple):
    stacks: dict[int, list[thread_states.Call]]
    monotonic_ns: int
    step: int


class Wakeup:
    """For one thread at a time with each interval, which makes it and uses it."""

    def __init__(self, undo: ExitStack, interval_us: int = URGENT) -> None:
        self._gil, self._follow = _parts()
        if interval_us not in _memories:
            _memories[interval_us] = machine_code.permanent(_Memory)
        self._memory = _memories[interval_us]
        self._memory.urgent = interval_us
        self._first_call = ctypes.addressof(self._memory.calls)
        self._files: dict[int, int] = {}
        self._slots: dict[int, int] = {}
        self._idents: dict[int, int] = {}
        self.holder: int | None = None
        undo.callback(_restore_interval)
        undo.callback(self._close_all_but, [])
        patch(undo, sys, "getswitchinterval", _as_the_job_set_it)
        libc.prctl(_PR_SET_TIMERSLACK, 1000, 0, 0, 0)  # Or the request takes 50 us longer.
        self.observe({})

    def observe(self, native_ids: dict[int, int]) -> None:
        """Takes the kernel's ids of threads, by Python's."""
        chosen = dict(list(native_ids.items())[:MOST_THREADS])
        self._close_all_but(list(chosen.values()))
        for native_id in chosen.values() - self._files.keys():
            with ignoring(OSError):
                path = f"/proc/self/task/{native_id}/syscall"
                self._files[native_id] = os.open(path, os.O_RDONLY)
        files = {ident: self._files[n] for ident, n in chosen.items() if n in self._files}
        self._slots = {ident: slot for slot, ident in enumerate(files)}
        self._idents = thread_states.idents_by_state()
        memory, gil, address = self._memory, ctypes.addressof(self._gil), ctypes.addressof
        texts = zip(files.values(), memory.system_calls, strict=False)
        calls: list[tuple[Any, ...]] = [
            (libc.nanosleep, address(memory.timespec), 0),
            *((libc.pread, file, address(text), len(text) - 1, 0) for file, text in texts),
            (libc.memcpy, address(memory.gil), gil, _Gil.locks_and_conditions.offset),
            (libc.memcpy, gil, address(memory) + _Memory.urgent.offset, _Gil.interval.size),
        ]
        for index, (function, *arguments) in enumerate(calls):
            following = address(memory.calls[index + 1]) if index + 1 < len(calls) else None
            memory.calls[index] = Call(address_of(function), (*arguments,), following, following)

    def _close_all_but(self, native_ids: list[int]) -> None:
        for native_id in self._files.keys() - set(native_ids):
            with ignoring(OSError):
                # The job may have closed all its files, and opened another with this number.
                file = self._files.pop(native_id)
                if os.readlink(f"/proc/self/fd/{file}").endswith(f"/{native_id}/syscall"):
                    os.close(file)

    def sleep(self, nanoseconds: int) -> Look:
        """No bytecode runs between getting the GIL and reading the stacks.

        The interval is put back first, or the thread that we took it from would ask for it at once.
        """
        memory, facts = self._memory, list[int]()
        memory.timespec[:] = divmod(max(nanoseconds, 0), 10**9)
        is_ours = map(_memories.__contains__, map(getattr, [self._gil], ["interval"]))
        saved = compress(filter(None, map(getattr, [memory.gil], ["interval"])), is_ours)
        first = chain(
            map(self._follow, [self._first_call]),
            map(setattr, [self._gil], ["interval"], saved),
            map(facts.append, starmap(monotonic_ns, [()])),
            map(facts.append, map(getattr, [counter], ["count"])),
        )
        try:
            stacks = thread_states.current_stacks(first)
        finally:
            _restore_interval()
        self.holder = self._idents.get(memory.gil.holder) if memory.gil.locked == 1 else None
        return Look(stacks, *facts)

    def state_of(self, ident: int) -> State:
        """As the last sleep ended."""
        if ident == self.holder:
            return State.PYTHON
        if ident not in self._slots:
            return State.UNKNOWN
        # "running", or the number of a system call and its arguments.
        number, _, rest = self._memory.system_calls[self._slots[ident]].value.partition(b" ")
        if not number or number.startswith(b"running"):
            return State.NATIVE if number else State.UNKNOWN
        on = int(rest.partition(b" ")[0], 16) - ctypes.addressof(self._gil)
        return State.WAITING_FOR_GIL if 0 <= on < ctypes.sizeof(_Gil) else State.BLOCKED
