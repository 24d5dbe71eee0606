"""Answers the monitor's questions about threads, on the link's thread."""

import sys
from types import CodeType
from typing import Any

from stepscope.base import threads
from stepscope.base.notes import in_whole_words
from stepscope.channel.messages import ThreadFrames, Threads
from stepscope.sampling.current_stacks import Call, current_stacks, variable
from stepscope.sampling.references import attributes_of
from stepscope.sampling.stacks import describe
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.store.samples import Frame, not_too_deep

_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
_MOST_FRAMES = 20_000
# The code is kept, so that no other can get its address.
_described: dict[tuple[int, int], tuple[Frame, CodeType]] = {}


def read_threads(*, only_training: bool) -> Threads:
    stacks, training = current_stacks(), meter.thread
    if only_training:
        return Threads([ThreadFrames("", True, _frames(stacks.get(training, [])))])
    names = {thread.ident: thread.name for thread in threads.of_the_job()}
    ours = {thread.ident for thread in threads.running()}
    found = Threads(
        [
            ThreadFrames(names.get(ident, f"thread {ident:#x}"), ident == training, _frames(calls))
            for ident, calls in stacks.items()
            if ident not in ours
        ]
    )
    calls = stacks.get(training, [])
    found.peer, found.handling = _peer(calls), _exception_in_flight()
    found.on_behalf_of = _logged_metric(calls)
    found.batches = 0 if counter.ticked_at else _batches(calls)
    return found


def _frames(calls: list[Call]) -> list[Frame]:
    if len(_described) > _MOST_FRAMES:
        _described.clear()
    frames = []
    for call in reversed(not_too_deep(calls)):
        # As unique as `id`, which would call the job's audit hooks for every frame.
        if (key := (object.__hash__(call[0]), call[1])) not in _described:
            _described[key] = describe(*call), call[0]
        frames.append(_described[key][0])
    return frames


def _exception_in_flight() -> str:
    """With no call of the job's own `__str__`."""
    found: object = sys._current_exceptions().get(meter.thread)
    error = found[1] if isinstance(found, tuple) else found
    if not isinstance(error, BaseException):
        return ""
    texts = [in_whole_words(text) for text in error.args if type(text) is str]
    return ": ".join([type(error).__name__, *texts[:1]])


def _attributes_of_self(calls: list[Call], function: str) -> dict[str, Any]:
    """Of the object whose method the training thread is in."""
    for call, frame in zip(not_too_deep(calls), reversed(_frames(calls)), strict=True):
        if frame.function == function:
            return attributes_of(variable(meter.thread, call[0], "self")) or {}
    return {}


def _logged_metric(calls: list[Call]) -> str:
    """Lightning reduces a metric after the hook that logged it has returned."""
    meta = attributes_of(_attributes_of_self(calls, "_ResultMetric.compute").get("meta")) or {}
    name, hook = meta.get("name"), meta.get("fx")
    is_known = type(name) is type(hook) is str
    return f'"{name}", which {hook} logs with sync_dist=True' if is_known else ""


def _batches(calls: list[Call]) -> int:
    count = _attributes_of_self(calls, "_BaseDataLoaderIter.__next__").get("_num_yielded")
    return count if type(count) is int else 0


def _peer(calls: list[Call]) -> int | None:
    """gloo's flight recorder has no sends and receives."""
    if not calls or calls[0][2] != "torch.distributed.distributed_c10d":
        return None
    name = _PEER_ARGUMENTS.get(calls[0][0].co_name)
    peer = None if name is None else variable(meter.thread, calls[0][0], name)
    return peer if type(peer) is int else None
