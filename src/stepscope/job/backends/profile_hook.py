"""Python's profile hook. A thread has one, and the job's claim to it comes first."""

import cProfile
import functools
import pstats
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

# By name, so that these stay the real ones while `sys` is patched.
from sys import getprofile, setprofile
from time import monotonic
from types import SimpleNamespace
from typing import Any, TextIO

from stepscope.job.native import proved, thread_states
from stepscope.job.patching import Patch, patch

OWN_PROFILER = "the job started its own Python profiler"
_CLAIM_LASTS_S = 60.0
_claimed_until = 0.0
_set_on_all_threads = getattr(threading, "setprofile_all_threads", None)


class OurProfile(cProfile.Profile):
    """Its start is not taken for the job's."""

    enable = cProfile.Profile.enable


def _is_ours(hook: object) -> bool:
    return isinstance(hook, OurProfile) or _is_torchs(hook)


def _is_torchs(hook: object) -> bool:
    return type(hook).__name__ == "TraceContext"


def traced_by_torch() -> bool:
    return _is_torchs(getprofile())


def claim_now_and_then() -> None:
    """Claims the hook for a profiler of the job's that holds it only during parts of a step."""
    global _claimed_until
    _claimed_until = monotonic() + _CLAIM_LASTS_S


def in_use() -> bool:
    """Tells whether any thread has a profile hook."""
    if monotonic() < _claimed_until:
        return True
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.PROFILER_ID):
        return True
    if getprofile() is not None or threading.getprofile() is not None:
        return True
    return proved.why_not_this_python() is None and thread_states.any_has_a_profile_hook()


def leave_trace() -> None:
    """Keeps a thread of ours out of a trace with stacks."""
    if getprofile() is not None:
        with suppress(RuntimeError):  # Python 3.11 refuses while another thread sets its own.
            setprofile(None)


def remove_torchs_tracer(*, only_here: bool) -> None:
    """Removes torch's tracer from the threads, or only from the calling one.

    From Python 3.12, torch could not do it safely later, while the job's threads run.
    """
    if _set_on_all_threads is not None and not only_here:
        _set_on_all_threads(None)
    elif traced_by_torch():
        setprofile(None)


def yield_to_the_job(undo: ExitStack, make_way: Callable[[str], None]) -> None:
    """Makes the hook look free to the job until `undo`; `make_way` frees it when the job asks."""

    def wrap_start(applied: Patch) -> Callable[..., Any]:
        @functools.wraps(applied.original)
        def start(*args: Any, **kwargs: Any) -> Any:
            if applied.on and any(argument is not None for argument in args):
                make_way(OWN_PROFILER)
            return applied.original(*args, **kwargs)

        return start

    def wrap_get(applied: Patch) -> Callable[[], Any]:
        # A job that saved ours could not put it back: it is not callable.
        return lambda: None if _is_ours(hook := applied.original()) else hook

    patch(undo, cProfile.Profile, "enable", wrap_start)
    patch(undo, sys, "setprofile", wrap_start)
    patch(undo, sys, "getprofile", wrap_get)
    if _set_on_all_threads is not None:
        patch(undo, threading, "setprofile_all_threads", wrap_start)


# Since Python 3.12, cProfile belongs to the process rather than to a thread.
_PER_THREAD = sys.version_info < (3, 12)
_state: Any = threading.local() if _PER_THREAD else SimpleNamespace()


class SharedProfile:
    """cProfile for several listeners at once, although Python runs only one profiler at a time.

    Each set of listeners that run together has a profiler of its own. A listener's result is the
    sum over the sets that it was in.
    """

    def __init__(self, *, c_functions: bool = True) -> None:
        self.c_functions = c_functions
        self._parts: list[cProfile.Profile] = []
        self._with_others: dict[tuple[SharedProfile, ...], cProfile.Profile] = {}

    def start(self) -> bool:
        """Starts to listen.

        Returns False if another profiler holds Python's hook, and leaves it to that.
        """
        return _switch((*getattr(_state, "listeners", ()), self))

    def stop(self) -> None:
        _switch(tuple(other for other in getattr(_state, "listeners", ()) if other is not self))

    def stats(self, stream: TextIO) -> pstats.Stats:
        """Returns the statistics, which print to `stream`."""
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
