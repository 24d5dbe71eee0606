"""The job's own profiler. There is one Kineto in a process, and the job's claim comes first."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import ModuleType
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.job.backends.backend import Backend
from stepscope.job.native import gate, gate_trust
from stepscope.job.native.gate import Gate
from stepscope.job.patching import FOR_GOOD, Patch, around, patch
from stepscope.util import environment
from stepscope.util.import_hooks import when_imported
from stepscope.util.signal_errors import ignoring

OWN_PROFILER = "the job started its own profiler"
_MARK = "_stepscope_guard"
# Each holds the native functions under names of its own.
_MODULES = ("torch.autograd", "torch.autograd.profiler", "torch.autograd.profiler_legacy")


class _Thread(threading.local):
    def __init__(self) -> None:
        # True while we call the entry points, which are the job's too.
        self.ours = False
        self.gates: list[Gate] = []


_thread = _Thread()
_hooked = False
_running = False
# Set by the agent: ends our window for the given reason, and returns once the profiler is free.
on_claim: Callable[[str], None] | None = None
# Set in a child that was forked during a window.
before_next_start: Callable[[], None] | None = None


def make_way(reason: str = OWN_PROFILER) -> None:
    if _thread.ours:
        return
    if on_claim is not None:
        on_claim(reason)
    if before_next_start is not None:
        before_next_start()


@contextmanager
def as_ours() -> Iterator[None]:
    try:
        _thread.ours = True
        yield
    finally:
        _thread.ours = False


def running() -> bool:
    """Whether the job's profiler is warming up or recording, on any thread."""
    torch = sys.modules.get("torch")
    return _running or (torch is not None and bool(torch._C._autograd._profiler_enabled()))


def claim() -> bool:
    """Claims Kineto for a profiler that the job starts through us.

    False when its own is running.
    """
    global _running
    if _running:
        return False
    _running = True
    try:
        make_way()
        _running = not sys.modules["torch"]._C._autograd._profiler_enabled()
    except BaseException:
        _running = False
        raise
    return _running


def release() -> None:
    global _running
    _running = False


def yield_to_tensor_swaps(undo: ExitStack) -> None:
    """Ends the window before the job swaps tensors.

    A window with shapes or stacks holds weak references to tensors, and a swap allows none.
    """

    def wrap(applied: Patch) -> Callable[[Any, Any], Any]:
        def swap(first: Any, second: Any) -> Any:
            try:
                return applied.original(first, second)
            except RuntimeError as error:
                if "weakref" not in str(error):
                    raise
            make_way("the job swapped tensors that the window refers to")
            return applied.original(first, second)

        return swap

    if hasattr(native := sys.modules["torch"]._C, "_swap_tensor_impl"):
        patch(undo, native, "_swap_tensor_impl", wrap)


def yield_to_audit_hooks(undo: ExitStack) -> None:
    """Ends the window before the job adds an audit hook, with which its tracer's stop is unsafe."""

    def add(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        make_way("the job added an audit hook")
        original(*args, **kwargs)

    patch(undo, sys, "addaudithook", around(add))


def watch(backends: Iterable[Backend]) -> None:
    global _hooked
    if not _hooked:
        _hooked = True
        when_imported("torch", lambda torch: _hook_torch(torch._C._autograd))
        for module in _MODULES:
            when_imported(module, _hook_torch)
        for module, start, stop in filter(None, (each.user_profiler_calls for each in backends)):
            when_imported(module, partial(_hook_vendor, start, stop))


def _hook_torch(module: ModuleType) -> None:
    wrappers = {
        "_prepare_profiler": _starting,
        "_run_on_profiler_start": _before_start,
        "_enable_profiler": _enabling,
        "_enable_profiler_legacy": _enabling,
        "_toggle_collection_dynamic": _adding_callback,
        "_disable_profiler": _stopping,
        "_disable_profiler_legacy": _stopping,
    }
    for name, wrapper in wrappers.items():
        if hasattr(module, name) and not hasattr(getattr(module, name), _MARK):
            patch(FOR_GOOD, module, name, around(wrapper))
            setattr(getattr(module, name), _MARK, True)


def _hook_vendor(start: str, stop: str, module: ModuleType) -> None:
    for path, wrapper in ((start, _starting), (stop, _stopping)):
        *owners, name = path.split(".")
        patch(FOR_GOOD, reduce(getattr, owners, module), name, around(wrapper))


def _before_start(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # It sets a flag that the end of our window would clear again.
    if not _running:
        make_way()
    return wrapped(*args, **kwargs)


def _starting(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _running
    if _thread.ours:
        return wrapped(*args, **kwargs)
    was_running, _running = _running, True
    try:
        if not was_running:
            make_way()
        with environment.KinetoDaemonHidden():
            return wrapped(*args, **kwargs)
    except BaseException:
        _running = was_running
        raise


def _enabling(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _starting(_adding_callback, wrapped, *args, **kwargs)


def _adding_callback(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A range that outlives the job's profiler would write into freed memory during our window.
    handles = None
    if not _thread.ours and gate_trust.why_not() is None:
        with ignoring(StepscopeError):  # Then no window of ours opens either.
            handles = gate.callback_handles()
    elif not _thread.ours and gate_trust.needs_a_check():
        gate_trust.job_has_profiled_without_it = True
    result = wrapped(*args, **kwargs)
    # NVTX and ITT keep no buffers, and must see the end of each range that they began.
    kind = sys.modules["torch"]._C._autograd._profiler_type().name
    if handles is not None and kind in ("KINETO", "LEGACY"):
        with ignoring(StepscopeError):
            _thread.gates += filter(None, [gate.gate_the_end(handles)])
    return result


def _stopping(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _running
    try:
        return wrapped(*args, **kwargs)
    finally:
        if not _thread.ours:
            while _thread.gates and not sys.modules["torch"]._C._autograd._profiler_enabled():
                _thread.gates.pop().close()
            _running = False
