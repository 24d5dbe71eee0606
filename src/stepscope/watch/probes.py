"""Times the DataLoader, backward and the garbage collector. Nothing here touches a device."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any

from stepscope.base import dynamo, gc_timing
from stepscope.base.patches import Patch, patch
from stepscope.steps.meter import RECORD, SLOTS, meter


def install(undo: ExitStack) -> None:
    if loader := sys.modules.get("torch.utils.data.dataloader"):
        patch(undo, loader._BaseDataLoaderIter, "__next__", _timed_next)
    if autograd := sys.modules.get("torch.autograd"):
        patch(undo, autograd, "backward", _timed_backward)
    gc_timing.add_seconds(undo, meter, "gc_s")
    meter.ring = meter.ring or bytearray(SLOTS * RECORD.size)
    meter.mark, meter.on = perf_counter(), True
    undo.callback(setattr, meter, "on", False)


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
        try:
            return original(self)
        finally:
            meter.data_s = total + perf_counter()

    return next_batch


def _timed_backward(applied: Patch) -> Callable[..., Any]:
    original = applied.original

    @dynamo.never_compiled
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing() or not applied.on or get_ident() != meter.thread:
            return original(*args, **kwargs)
        now = perf_counter()
        before = meter.before_backward_s + now - meter.mark
        total, cpu = meter.backward_s - now, meter.backward_cpu_s - thread_time()
        try:
            return original(*args, **kwargs)
        finally:
            meter.mark = now = perf_counter()
            meter.before_backward_s, meter.backward_s = before, total + now
            meter.backward_cpu_s = cpu + thread_time()

    return backward
