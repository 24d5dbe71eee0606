"""Ranges that a window adds to the trace."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from stepscope.base import dynamo
from stepscope.base.patches import Patch, patch

_MODULE_DEPTH = 2

# These bypass the dispatcher, so a dispatch mode of the job's never sees them.
begin: Callable[[str], Any] = torch._C._autograd._record_function_with_args_enter
end: Callable[[Any], None] = torch._C._autograd._record_function_with_args_exit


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

    def wrap_forward(applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @dynamo.never_compiled
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or not applied.on or depth.modules >= _MODULE_DEPTH:
                return original(self, *args, **kwargs)
            depth.modules += 1
            handle = begin(f"Forward#{type(self).__name__}")
            try:
                return original(self, *args, **kwargs)
            finally:
                end(handle)
                depth.modules -= 1

        return forward

    def wrap_backward(applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @dynamo.never_compiled
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or not applied.on:
                return original(*args, **kwargs)
            handle = begin("Backward")
            try:
                return original(*args, **kwargs)
            finally:
                end(handle)

        return backward

    patch(undo, torch.nn.Module, "_call_impl", wrap_forward)
    patch(undo, torch.autograd, "backward", wrap_backward)
