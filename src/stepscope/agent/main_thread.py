"""Get the main thread's attention in the middle of a step, with no signal handler."""

import ctypes
from collections import deque
from collections.abc import Callable

from stepscope.backends.dynamo import never_compiled, outside_compiler

_calls: deque[Callable[[], None]] = deque(maxlen=1)
_add_pending_call = ctypes.pythonapi["Py_AddPendingCall"]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
@never_compiled
def _run(_: object) -> int:
    if _calls:
        outside_compiler(_calls.pop())
    return 0


def call_soon(function: Callable[[], None]) -> None:
    """Have the main thread call `function` when it next runs Python code."""
    if not _calls:
        _calls.append(function)
        if _add_pending_call(_run, None) != 0:
            _calls.clear()
