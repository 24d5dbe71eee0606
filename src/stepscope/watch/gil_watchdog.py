"""Stacks from a process whose GIL is held by native code, where no Python of ours can run.

A thread with no GIL naps, and looks for a heartbeat after each nap. After four with none it has
faulthandler write the stacks into memory, and only then copies them to the file. So nobody ever
waits for that file, and the stacks are read while they stand still.

faulthandler's own timer would not do. To put it off waits for its last write under the GIL. And it
fires as a suspended job resumes, while the stacks move; here a suspension of any length is one nap.
"""

import ctypes
import faulthandler
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from stepscope.base import machine_code, signals
from stepscope.base.machine_code import Call, address_of, libc
from stepscope.base.threads import Thread

_NAPS = 4
_MOST_BYTES = 1 << 20


class _Program(ctypes.Structure):
    _fields_ = (
        ("naps", Call * _NAPS),
        ("looks", Call * _NAPS),
        ("forget_heartbeat", Call),
        ("dump", Call),
        ("copy", Call),
        ("heartbeat", ctypes.c_char * 2),
        ("copy_from", ctypes.c_int64),
    )


_CLOEXEC = 1


@cache
def _dumper(pid: int) -> tuple[int, int, int]:
    """faulthandler's handler, its argument, and the memory file that it writes to.

    The handler is called as a function. No signal is ever sent.
    """
    # Some builds of Python, such as conda-forge's, lack os.memfd_create.
    number, memory = signals.find_spare(), machine_code.libc.memfd_create(b"stepscope", _CLOEXEC)
    faulthandler.register(number, memory, all_threads=True)
    return signals.handler_of(number) or 0, number, memory


@cache
def _follow_calls() -> Callable[[int], None]:
    address = machine_code.executable(machine_code.instructions().follow_calls)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def get_ready() -> None:
    """On the training thread: faulthandler gives its spare stack to the first thread that asks."""
    _dumper(os.getpid())
    _follow_calls()


class GilWatchdog:
    def __init__(self, descriptor: int, on_freeze: Callable[[], None]) -> None:
        """`on_freeze` is called once the process runs again."""
        self._descriptor, self._on_freeze = descriptor, on_freeze
        self._program: Any = machine_code.permanent(_Program)
        self._stopped = False
        self._link()
        self._thread: Thread | None = None

    def beat(self, frozen_after_s: float) -> None:
        """Call it at least four times in that many seconds."""
        self._program.heartbeat = b"!"
        for nap in self._program.naps:
            nap.arguments[0] = int(frozen_after_s / _NAPS * 1e6)
        self._thread = self._thread or Thread("stepscope-watchdog", self._run)

    def stop(self) -> None:
        """Its thread ends after the nap that it is in."""
        self._stopped = True
        for call in (*self._program.naps, *self._program.looks):
            call.if_zero = call.otherwise = None

    def _link(self) -> None:
        program, (handler, number, memory) = self._program, _dumper(os.getpid())

        def link(call: Call, function: int, *arguments: int, then: Call | None) -> None:
            call.function, call.arguments[: len(arguments)] = function, arguments
            call.if_zero = call.otherwise = None if then is None else ctypes.addressof(then)

        heartbeat = ctypes.addressof(program) + _Program.heartbeat.offset
        following = (*program.naps[1:], program.dump)
        for nap, look, then in zip(program.naps, program.looks, following, strict=True):
            link(nap, address_of(libc.usleep), then=look)
            link(look, address_of(libc.strlen), heartbeat, then=then)
            look.otherwise = ctypes.addressof(program.forget_heartbeat)
        forget = program.forget_heartbeat
        link(forget, address_of(libc.memset), heartbeat, 0, 1, then=program.naps[0])
        link(program.dump, handler, number, then=program.copy)
        offset = ctypes.addressof(program) + _Program.copy_from.offset
        copy = (self._descriptor, memory, offset, _MOST_BYTES)
        link(program.copy, address_of(libc.sendfile), *copy, then=None)

    def _run(self) -> None:
        memory = _dumper(os.getpid())[2]
        while not self._stopped:
            os.ftruncate(memory, 0)
            os.lseek(memory, 0, os.SEEK_SET)
            os.write(memory, b"Timeout (the GIL is held)!\n")
            self._program.copy_from = 0
            _follow_calls()(ctypes.addressof(self._program.naps))
            if not self._stopped:
                self._on_freeze()
