"""Backward passes that fill a whole tensor's gradient, for an operator that read only a part."""

import re

import numpy as np

from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.model import nesting
from stepscope.analysis.model.digest import Symptom, micro
from stepscope.analysis.model.nesting import NOBODY
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule

_INDEXING = re.compile(
    r"^autograd::engine::evaluate_function: (torch::autograd::)?((Select|Slice)Backward|CopySlices)"
)
_DENSE_EMBEDDING = re.compile(r"^aten::_?embedding_(bag_)?dense_backward")


def _cost(measured: Measurements, pattern: re.Pattern[str]) -> tuple[Array, Spans]:
    """Gives those host events, and the time for which they hold the step up."""
    timeline, device = measured.timeline, measured.device
    named = timeline.trace.named(timeline.host, pattern)
    calls = timeline.host.spans(rows := np.flatnonzero(nesting.outermost(timeline.parent, named)))
    if device is None or not len(rows):
        return rows, calls
    is_theirs = np.append(nesting.nearest(timeline.parent, named), [NOBODY])[timeline.launcher]
    kernels = timeline.device.spans(is_theirs != NOBODY)
    return rows, (kernels & device.binding) | (calls - device.binding)


class IndexingGradients(TraceRule):
    kind = "indexing_gradients"
    part_of = ("launch_bound", "backward", IDLE)
    summary = "Backward fills a full-size gradient for each index into a tensor"
    evidence = "such nodes of backward ({count} a step) take {lost}: {culprits}"
    remedy = (
        "Vectorise the loop that indexes, or take the parts once with unbind() or split(). Index "
        "before a repeat(), or broadcast in its place."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host = measured.timeline, measured.timeline.host
        rows, lost = _cost(measured, _INDEXING)
        if not len(rows):
            return None
        pairs, nodes = timeline.trace.derivatives, host.spans(rows)
        pairs = pairs.take(nodes.holds(pairs.backward))
        forward = timeline.event_at(pairs.forward_track, pairs.forward)
        forward = forward[forward != NOBODY]
        names = measured.calls_named(rows, host.end[rows] - host.start[rows])
        weights = np.ones(len(forward), int)
        places = measured.places_of_calls(forward, weights) if len(forward) else []
        return Symptom(
            micro(timeline.lost(lost)),
            len(rows),
            [name.rpartition(": ")[2] for name in names],
            places or measured.places_in_module(measured.module_of(forward, weights)),
        )


class DenseEmbedding(TraceRule):
    kind = "dense_embedding"
    part_of = ("optimizer", "backward", IDLE)
    summary = "An embedding's whole table gets a gradient and an update in each step"
    evidence = "its dense gradient, and about its part of the update, take {lost} a step"
    remedy = (
        "If a batch uses few of its rows, pass sparse=True to the embedding, with an optimizer "
        "that takes sparse gradients: SparseAdam, SGD or Adagrad."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        """A table whose gradient takes this much of backward is most of what the update touches."""
        rows, gradient = _cost(measured, _DENSE_EMBEDDING)
        lost_ns, phases = measured.timeline.lost(gradient), measured.phases
        if not len(rows) or 3 * lost_ns < phases["backward"].total:
            return None
        return Symptom(micro(lost_ns + phases["optimizer"].total), len(rows), [])
