"""Times the DataLoader, backward and the garbage collector."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any

from stepscope.backends.autograd_engine import patch_backward
from stepscope.backends.backend import inside_backward
from stepscope.base import dynamo, gc_timing
from stepscope.base.patches import Patch, patch
from stepscope.steps.meter import RECORD, SLOTS, meter


def install(undo: ExitStack) -> None:
    if loader := sys.modules.get("torch.utils.data.dataloader"):
        patch(undo, loader._BaseDataLoaderIter, "__next__", _timed_next)
    if "torch.autograd" in sys.modules:
        patch_backward(undo, _timed_backward)
    gc_timing.add_seconds(undo, meter, "gc_s")
    meter.ring = meter.ring or bytearray(SLOTS * RECORD.size)
    meter.mark, meter.on = perf_counter(), True
    undo.callback(setattr, meter, "on", False)
    undo.callback(setattr, meter, "device", None)


def _timed_next(applied: Patch) -> Callable[[Any], Any]:
    original = applied.original

    @dynamo.never_compiled
    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        # A prefetching thread's wait costs the step nothing.
        if dynamo.is_tracing() or not applied.on or get_ident() != meter.thread:
            return original(self)
        # Set rather than added to, so that a loader inside a loader counts once.
        total = meter.data_s - perf_counter()
        device = meter.device
        if device is not None:
            dynamo.outside_compiler(device.mark, "other")
        try:
            return original(self)
        finally:
            meter.data_s = total + perf_counter()
            if device is not None:
                dynamo.outside_compiler(device.mark, "data")

    return next_batch


def _timed_backward(applied: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
    @dynamo.never_compiled
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing() or not applied.on or get_ident() != meter.thread:
            return original(*args, **kwargs)
        now = perf_counter()
        before = meter.before_backward_s + now - meter.mark
        total, cpu = meter.backward_s - now, meter.backward_cpu_s - thread_time()
        device = meter.device
        if device is not None:
            # Checkpointing runs one backward inside another.
            dynamo.outside_compiler(
                device.mark, "backward" if dynamo.outside_compiler(inside_backward) else "forward"
            )
        try:
            return original(*args, **kwargs)
        finally:
            if device is not None:
                dynamo.outside_compiler(device.mark, "backward")
            meter.mark = now = perf_counter()
            meter.before_backward_s, meter.backward_s = before, total + now
            meter.backward_cpu_s = cpu + thread_time()

    return backward
