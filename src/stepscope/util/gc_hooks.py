"""Keeps the garbage collector off our threads, and times it."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, repeat
from operator import le, sub
from time import perf_counter, time_ns
from typing import Any, TypeVar

from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import get_ident

# Keeps garbage collections, and so the job's finalisers, off our threads while they run.
#
# Python collects on whichever thread passes the collector's threshold. To raise the threshold is
# safer than to switch the collector off: the job's own `gc.disable` and `gc.enable` keep their
# meaning, and a collection still comes in the end.


T = TypeVar("T")
_MORE_OBJECTS = 1_000_003
_ALLOCATED_BY_A_WAIT, _MOST_WAITS_WHILE_DUE = 4, 50
_waits_while_due = 0
_raised: set[int] = set()
# Our threads that are not waiting.
_running: set[int] = set()


def begin_pause() -> None:
    _running.add(get_ident())
    _raise()


def end_pause() -> None:
    _running.discard(get_ident())
    if not _running:
        _lower()


def lifted_for(wait: Callable[[], T]) -> T:
    """Lets the job collect as usual while a thread of ours waits.

    On its own threads, it only calls.
    """
    if get_ident() not in _running:
        return wait()
    end_pause()
    try:
        return wait()
    finally:
        begin_pause()


def lifted_unless_due(wait: Callable[[], T]) -> T:
    """Lifts the pause for a short wait, unless that would set off a collection that is due.

    That is left to the job's next step, unless none comes soon.
    """
    global _waits_while_due
    is_due = gc.get_count()[0] + _MORE_OBJECTS + _ALLOCATED_BY_A_WAIT > gc.get_threshold()[0]
    _waits_while_due = _waits_while_due + 1 if is_due else 0
    return wait() if 0 < _waits_while_due < _MOST_WAITS_WHILE_DUE else lifted_for(wait)


def collect_if_due() -> None:
    """Runs a collection that is due, on a thread of the job's, which may need it to free
    tensors.
    """
    if _lower():
        # Each new container makes Python look at the threshold.
        _ = [set[int]() for _ in range(_ALLOCATED_BY_A_WAIT + 1)]
        if _running:
            _raise()


def forget_pause() -> None:
    """Ends all pauses, in the child of a fork."""
    _running.clear()
    _lower()


def _raise() -> None:
    threshold = gc.get_threshold()[0]
    if 0 < threshold < _MORE_OBJECTS:
        _raised.add(threshold + _MORE_OBJECTS)
        gc.set_threshold(threshold + _MORE_OBJECTS)


def _lower() -> bool:
    # A threshold that the job has set meanwhile stays.
    if (threshold := gc.get_threshold()[0]) in _raised:
        gc.set_threshold(threshold - _MORE_OBJECTS)
    return threshold in _raised


# Callbacks for `gc.callbacks` that run no bytecode.
#
# Python runs a signal's handler wherever the main thread next runs bytecode, and discards what a
# callback of the collector raises. A callback in Python would so lose the job's Ctrl-C and SIGTERM.
# These are put together from C parts: each phase of a collection advances an iterator.


def add_seconds(undo: ExitStack, owner: object, name: str) -> None:
    """Adds the length of each collection to that attribute, until `undo`."""
    timer = _Timer(perf_counter)
    totals = accumulate(timer.lengths, initial=getattr(owner, name))
    next(totals)
    _install(undo, timer.on_start, map(setattr, repeat(owner), repeat(name), totals))


def keep_spans(undo: ExitStack, spans: deque[tuple[int, int]], shortest_ns: int) -> None:
    """Notes when each collection that is long enough began and ended, until `undo`."""
    timer, discarded = _Timer(time_ns), deque[Any](maxlen=0)
    places = map((discarded, spans).__getitem__, map(le, repeat(shortest_ns), timer.lengths))
    ended = zip(timer.starts, timer.now, strict=False)
    _install(undo, timer.on_start, map(deque.append, places, ended))


def mark_while_collecting(undo: ExitStack, words: Any, index: int) -> None:
    """Sets that word to 1 during a collection, and otherwise to 0, until `undo`."""
    on_start, on_stop = (map(words.__setitem__, repeat(index), repeat(n)) for n in (1, 0))
    _install(undo, on_start, on_stop)


class _Timer:
    def __init__(self, clock: Callable[[], Any]) -> None:
        self._began = [clock()]
        self.now = iter(clock, None)
        self.starts = map(self._began.__getitem__, repeat(0))
        self.lengths = map(sub, self.now, self.starts)
        self.on_start = map(self._began.__setitem__, repeat(0), self.now)


def _install(undo: ExitStack, on_start: Iterator[None], on_stop: Iterator[None]) -> None:
    class Phases:
        start = property(partial(next, on_start))
        stop = property(partial(next, on_stop))

    # The collector's two arguments become the attribute's name and its default.
    callback = partial(getattr, Phases())
    undo.callback(_remove, callback)
    gc.callbacks.insert(0, callback)  # A job may take its own off with `pop`.


def _remove(callback: Any) -> None:
    with ignoring(ValueError):  # The job may have cleared the list.
        gc.callbacks.remove(callback)
