"""Times the DataLoader, backward and the garbage collector. Nothing here touches a device."""

import functools
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any

from stepscope.backends import dynamo
from stepscope.backends.patches import patch
from stepscope.watch.meter import RECORD, SLOTS, meter

_collection_began = 0.0


def install(undo: ExitStack) -> None:
    if loader := sys.modules.get("torch.utils.data.dataloader"):
        patch(undo, loader._BaseDataLoaderIter, "__next__", _timed_next)
    if autograd := sys.modules.get("torch.autograd"):
        patch(undo, autograd, "backward", _timed_backward)
    gc.callbacks.append(_on_collection)
    undo.callback(_stop_timing_collections)
    meter.ring = meter.ring or bytearray(SLOTS * RECORD.size)
    meter.mark, meter.on = perf_counter(), True
    undo.callback(setattr, meter, "on", False)


def _stop_timing_collections() -> None:
    with suppress(ValueError):  # The job may have cleared the list.
        gc.callbacks.remove(_on_collection)


def _timed_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @dynamo.never_compiled
    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        # A prefetching thread's wait costs the step nothing.
        if dynamo.is_tracing() or get_ident() != meter.thread:
            return original(self)
        # Set rather than added to, so that a loader inside a loader counts once.
        total = meter.data_s - perf_counter()
        try:
            return original(self)
        finally:
            meter.data_s = total + perf_counter()

    return next_batch


def _timed_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @dynamo.never_compiled
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing() or get_ident() != meter.thread:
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


@dynamo.never_compiled
def _on_collection(phase: str, _: object) -> None:
    global _collection_began
    if phase == "start":
        _collection_began = perf_counter()
    elif _collection_began:
        meter.gc_s += perf_counter() - _collection_began
