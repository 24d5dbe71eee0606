"""Stacks from a process whose GIL is held by native code, where no thread of ours can run.

faulthandler's timer needs no GIL. We keep putting it off, so it fires only when we cannot.
"""

import faulthandler
import os
import threading

from stepscope.boot import fault_timer

_lock = threading.RLock()
_armed = False


def put_off(seconds: float, descriptor: int) -> None:
    global _armed
    with _lock:
        _armed = fault_timer.is_free()
        if _armed:
            fault_timer.original(seconds, file=descriptor)


def cancel() -> None:
    global _armed
    with _lock:
        if _armed and fault_timer.is_free():
            faulthandler.cancel_dump_traceback_later()
        _armed = False


def _before_fork() -> None:
    """A child would wait at its exit for the timer's thread, which it does not have."""
    _lock.acquire()
    cancel()


os.register_at_fork(
    before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
)
