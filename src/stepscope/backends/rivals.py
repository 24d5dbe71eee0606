"""The user's own profiler. There is one Kineto in a process, and the user's claim comes first."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from stepscope.boot import kineto_daemon
from stepscope.boot.import_hooks import when_imported

_hooked = False
_running = False
# Set by the agent: ends our window, and returns once the profiler is free.
make_way: Callable[[], None] | None = None
# True while we call torch_npu, whose entry points are the user's too.
ours = False


def running() -> bool:
    """Whether the user's profiler is warming up or recording, on any thread."""
    torch = sys.modules.get("torch")
    return _running or (torch is not None and bool(torch._C._autograd._profiler_enabled()))


def claim() -> bool:
    """For a profiler that the job starts through us. False when its own is running."""
    global _running
    if _running:
        return False
    _running = True
    try:
        if make_way is not None:
            make_way()
        _running = not sys.modules["torch"]._C._autograd._profiler_enabled()
    except BaseException:
        _running = False
        raise
    return _running


def release() -> None:
    global _running
    _running = False


def watch() -> None:
    global _hooked
    if not _hooked:
        _hooked = True
        when_imported("torch.autograd.profiler", _hook_torch)
        when_imported("torch_npu.profiler.profiler_interface", _hook_npu)


def _hook_torch(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "_prepare_profiler", _starting)
    wrapt.wrap_function_wrapper(module, "_enable_profiler", _starting)
    wrapt.wrap_function_wrapper(module, "_disable_profiler", _stopping)


def _hook_npu(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "_ProfInterface.init_trace", _starting)
    wrapt.wrap_function_wrapper(module, "_ProfInterface.finalize_trace", _stopping)


def _starting(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    global _running
    if ours:
        return wrapped(*args, **kwargs)
    was_running, _running = _running, True
    try:
        if make_way is not None and not was_running:
            make_way()
        with kineto_daemon.Hidden():
            return wrapped(*args, **kwargs)
    except BaseException:
        _running = was_running
        raise


def _stopping(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    global _running
    try:
        return wrapped(*args, **kwargs)
    finally:
        _running = _running and ours
