"""cProfile for several listeners at once, although Python runs only one profiler at a time.

Each set of listeners that run together has a profiler of its own. A listener's result is the sum
over the sets that it was in.
"""

import cProfile
import pstats
import sys
import threading
from sys import getprofile
from types import SimpleNamespace
from typing import Any, TextIO

from stepscope.backends.python_hook import OurProfile

# Since Python 3.12, cProfile belongs to the process rather than to a thread.
_PER_THREAD = sys.version_info < (3, 12)
_state: Any = threading.local() if _PER_THREAD else SimpleNamespace()


class SharedProfile:
    def __init__(self, *, c_functions: bool = True) -> None:
        self.c_functions = c_functions
        self._parts: list[cProfile.Profile] = []
        self._with_others: dict[tuple[SharedProfile, ...], cProfile.Profile] = {}

    def start(self) -> bool:
        """False when another profiler holds Python's hook. It keeps it."""
        return _switch((*getattr(_state, "listeners", ()), self))

    def stop(self) -> None:
        _switch(tuple(other for other in getattr(_state, "listeners", ()) if other is not self))

    def stats(self, stream: TextIO) -> pstats.Stats:
        """They print to `stream`."""
        total = pstats.Stats(stream=stream)
        for part in list(self._parts):
            # Given the profiler itself, pstats would switch off whichever one is running.
            part.snapshot_stats()
            if part.stats:
                snapshot: Any = SimpleNamespace(stats=part.stats, create_stats=lambda: None)
                total.add(snapshot)
        return total


def _switch(listeners: tuple[SharedProfile, ...]) -> bool:
    running = getattr(_state, "profiler", None)
    if running is not None and (not _PER_THREAD or getprofile() is running):
        running.disable()
    _state.listeners, _state.profiler = listeners, None
    if not listeners or (_PER_THREAD and getprofile() is not None):
        return False
    known, others = listeners[-1]._with_others, listeners[:-1]
    if others not in known:
        known[others] = OurProfile(builtins=any(each.c_functions for each in listeners))
        for listener in listeners:
            listener._parts.append(known[others])
    _state.profiler = known[others]
    try:
        _state.profiler.enable()
    except ValueError:
        _state.profiler = None
    return _state.profiler is not None
