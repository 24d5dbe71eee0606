"""A real-time signal that nothing in the process has a handler for."""

import ctypes
import signal

from stepscope.backends.machine_code import libc
from stepscope.errors import StepscopeError

_SA_SIGINFO, _SA_RESTART = 4, 0x10000000


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("blocked", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def handler_of(number: int) -> int | None:
    """Also one that native code has installed, which Python's `getsignal` does not see."""
    action = _Action()
    libc.sigaction(number, None, ctypes.byref(action))
    return action.handler  # type: ignore[no-any-return]


def find() -> int:
    # Programs count up from the first, and debuggers take the last.
    for number in range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1):
        if handler_of(number) is None:
            return number
    raise StepscopeError("the job has a handler for every real-time signal")


def install(handler: int) -> int:
    """Returns the signal. All others are blocked while the handler runs."""
    number, action = find(), _Action(handler, flags=_SA_SIGINFO | _SA_RESTART)
    libc.sigfillset(ctypes.byref(action.blocked))
    libc.sigaction(number, ctypes.byref(action), None)
    return number
