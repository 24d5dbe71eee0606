"""How our threads use the device: never during a graph capture, and never waiting for ever."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.util.threads import Worker
from stepscope.util.unpatched import sleep

# Keeps our threads away from the device while the job captures a graph.
#
# A query from any thread spoils a capture in the global mode.


_QUERY_ENDS_WITHIN_S = 5.0
# The ids of the graphs that are being captured.
graph_captures_underway: set[int] = set()
# The process in which a thread of ours queries the device. The child of a fork has no such thread.
_querying = 0
graph_was_captured = False


def begin_graph_capture(graph: object) -> None:
    global graph_was_captured
    graph_captures_underway.add(id(graph))
    graph_was_captured, deadline = True, monotonic() + _QUERY_ENDS_WITHIN_S
    while _querying == os.getpid() and monotonic() < deadline:
        sleep(0.001)


def end_graph_capture(graph: object) -> None:
    graph_captures_underway.discard(id(graph))


@contextmanager
def graph_capture_held_back() -> Iterator[bool]:
    """Makes a new capture wait. Gives False if one is under way already."""
    global _querying
    try:
        _querying = os.getpid()
        yield not graph_captures_underway
    finally:
        _querying = 0


# Finds out whether the whole device finishes its work, with no risk of waiting for ever.
#
# It never does while a pipeline has posted a receive that needs our next send. So a thread asks.


_waiter: Worker | None = None


def prepare_device_wait() -> None:
    """Starts the waiting thread as a window opens, since Python may refuse a new one at exit."""
    global _waiter
    if _waiter is None or not _waiter.thread.is_alive():
        _waiter = Worker("stepscope-device")


def release_device_wait() -> None:
    """Ends the waiting thread once the window has closed.

    One that is stuck stays, so that they do not pile up.
    """
    global _waiter
    if _waiter is not None and not _waiter.is_stuck:
        _waiter.close()
        _waiter = None


def device_finishes(runtime: Any, within_s: float) -> bool:
    """Tells whether the training thread's device finishes its work in time.

    Call it on that thread.
    """
    if _waiter is None:
        return False
    try:
        _waiter.call(partial(_synchronize, runtime, runtime.current_device()), within_s)
    except StepscopeError:
        return False
    return True


def _synchronize(runtime: Any, index: int) -> None:
    # A thread with no device of its own would go back to device 0, and open a context there.
    if set_device := getattr(runtime, "set_device", None):
        set_device(index)
    runtime.synchronize(index)
