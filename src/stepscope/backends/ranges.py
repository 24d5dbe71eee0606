"""Ranges that a window adds to the trace, and the user's ranges that are open when it ends."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from stepscope.backends import dynamo
from stepscope.backends.patches import patch

_MODULE_DEPTH = 2

# These bypass the dispatcher, so a dispatch mode of the job's never sees them.
begin: Callable[[str], Any] = torch._C._autograd._record_function_with_args_enter
end: Callable[[Any], None] = torch._C._autograd._record_function_with_args_exit


def end_open_ranges(undo: ExitStack) -> None:
    """At `undo`, end the user's ranges that began on this thread during the window.

    A range holds a raw pointer into its window's buffers. Ended during a later window, as one
    around a whole epoch would be, it writes through that pointer into freed memory.
    """
    entered: weakref.WeakSet[Any] = weakref.WeakSet()
    owner = threading.get_ident()

    def wrap(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @dynamo.never_compiled
        @functools.wraps(original)
        def enter(self: Any) -> Any:
            if not dynamo.is_tracing() and threading.get_ident() == owner:
                entered.add(self)
            return original(self)

        return enter

    def end_all() -> None:
        for user_range in list(entered):
            if user_range.record is not None and user_range.run_callbacks_on_exit:
                end(user_range.record)  # Ending a range twice does nothing.

    undo.callback(end_all)
    patch(undo, torch.autograd.profiler.record_function, "__enter__", wrap)


class _Depth(threading.local):
    modules = 0


def mark_phases(
    undo: ExitStack, begin: Callable[[str], Any] = begin, end: Callable[[Any], None] = end
) -> None:
    """Until `undo`, put ranges around backward, and around the model and each of its children.

    torch marks data loading and the optimizer itself. Module hooks would do for the forward pass,
    but they slow every module down and make compiled models recompile.
    """
    depth = _Depth()

    def wrap_forward(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.never_compiled
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or depth.modules >= _MODULE_DEPTH:
                return original(self, *args, **kwargs)
            depth.modules += 1
            handle = begin(f"Forward#{type(self).__name__}")
            try:
                return original(self, *args, **kwargs)
            finally:
                end(handle)
                depth.modules -= 1

        return forward

    def wrap_backward(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo.never_compiled
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing():
                return original(*args, **kwargs)
            handle = begin("Backward")
            try:
                return original(*args, **kwargs)
            finally:
                end(handle)

        return backward

    patch(undo, torch.nn.Module, "_call_impl", wrap_forward)
    patch(undo, torch.autograd, "backward", wrap_backward)
