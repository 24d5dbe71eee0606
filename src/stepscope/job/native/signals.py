"""Signals at the level of the C library, where Python runs no handler of the job's."""

import ctypes
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Literal

from stepscope.errors import StepscopeError
from stepscope.job.native.machine_code import address_of
from stepscope.util.libc import libc
from stepscope.util.threads import SPARE_SIGNALS

_SA_SIGINFO, _SA_RESTART = 4, 0x10000000


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("blocked", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def handler_of(number: int) -> int | None:
    """Returns a signal's handler, also one of native code's, which `getsignal` does not see."""
    action = _Action()
    libc.sigaction(number, None, ctypes.byref(action))
    return action.handler  # type: ignore[no-any-return]


def mask_calls() -> tuple[Callable[[], None], Callable[[], None]]:
    """Returns a call that blocks all signals on its thread, and one that undoes that.

    They run no bytecode.
    """
    every, usual = (ctypes.create_string_buffer(128) for _ in range(2))
    libc.sigfillset(every)
    libc.pthread_sigmask(int(signal.SIG_BLOCK), None, usual)
    return (
        partial(libc.pthread_sigmask, int(signal.SIG_BLOCK), every, usual),
        partial(libc.pthread_sigmask, int(signal.SIG_SETMASK), usual, None),
    )


def at_fork(when: Literal["before", "after_in_child"], call: Callable[[], None]) -> None:
    """Registers a fork hook with signals held back, since Python discards what handlers raise
    there.
    """
    block, unblock = mask_calls()
    # The hooks before a fork run in reverse.
    for hook in (unblock, call, block) if when == "before" else (block, call, unblock):
        os.register_at_fork(**{when: hook})


def _find_spare() -> int:
    """Returns a real-time signal that nothing in the process has a handler for."""
    for number in SPARE_SIGNALS:
        if handler_of(number) is None:
            return number
    raise StepscopeError("the job has a handler for every spare signal")


def install_on_spare(handler: int) -> int:
    """Returns the signal. All others are blocked while the handler runs."""
    number, action = _find_spare(), _Action(handler, flags=_SA_SIGINFO | _SA_RESTART)
    libc.sigfillset(ctypes.byref(action.blocked))
    libc.sigaction(number, ctypes.byref(action), None)
    return number


def put_to_sleep_for_good(thread: int) -> None:
    signal.pthread_kill(thread, install_on_spare(address_of(libc.pause)))
