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


class _OpenedRanges:
    """As `record_function.record`, it sees each range begin, which is when that attribute is set.

    A patch of `__enter__` would miss a caller that had bound the method before the window. With no
    `__get__`, reads go to the range's own attribute as usual.
    """

    def __init__(self) -> None:
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()
        self._owner = threading.get_ident()

    @dynamo.never_compiled
    def __set__(self, user_range: Any, record: Any) -> None:
        user_range.__dict__["record"] = record
        if record is not None and not dynamo.is_tracing() and threading.get_ident() == self._owner:
            self._ranges.add(user_range)

    def end_all(self) -> None:
        for user_range in list(self._ranges):
            if user_range.record is not None and user_range.run_callbacks_on_exit:
                end(user_range.record)  # Ending a range twice does nothing.


def end_open_ranges(undo: ExitStack) -> None:
    """At `undo`, end the user's ranges that began on this thread during the window.

    A range holds a raw pointer into its window's buffers. Ended during a later window, as one
    around a whole epoch would be, it writes through that pointer into freed memory.
    """
    owner: Any = torch.autograd.profiler.record_function
    owner.record = opened = _OpenedRanges()
    undo.callback(opened.end_all)
    undo.callback(delattr, owner, "record")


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
