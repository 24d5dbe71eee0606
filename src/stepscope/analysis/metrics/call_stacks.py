"""The user's line behind an operator, where the trace has a stack for each, as Ascend's does."""

import re
from collections import Counter
from functools import lru_cache

import numpy as np

from stepscope import classify
from stepscope.analysis.model import nesting
from stepscope.analysis.model.nesting import NOBODY
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.timeline import Timeline
from stepscope.classify import Place
from stepscope.store.samples import Frame

_FRAME = re.compile(r'(?:\\r|\\n|\s)*([^;"]+)\((\d{1,9})\): ([^;"]+)')


def places_of(timeline: Timeline, calls: Array, weights: Array) -> list[Place]:
    """Finds the line with most of the weight. An operator in backward has its forward's line."""
    host, stacks = timeline.host, timeline.trace.call_stacks
    if not stacks:
        return []
    has_one = np.isin(host.start, list(stacks))
    nearest = np.append(nesting.nearest(timeline.parent, has_one), [NOBODY])
    found = np.where(nearest[calls] == NOBODY, nearest[_forward(timeline)[calls]], nearest[calls])
    totals = Counter[tuple[Place, ...]]()
    for row, weight in zip(found.tolist(), weights.tolist(), strict=True):
        if row != NOBODY and (places := _places(stacks[int(host.start[row])])):
            totals[places] += int(weight)
    places, weight = max(totals.items(), key=lambda item: item[1], default=((), 0))
    return list(places) if 3 * weight > weights.sum() else []


def _forward(timeline: Timeline) -> Array:
    """Gives each host event in backward the operator of which it is the derivative."""
    pairs, forward = timeline.trace.derivatives, np.full(len(timeline.host) + 1, NOBODY)
    nodes = timeline.event_at(pairs.backward_track, pairs.backward)
    forward[nodes] = timeline.event_at(pairs.forward_track, pairs.forward)
    forward[NOBODY] = NOBODY
    node = nesting.nearest(timeline.parent, forward[:-1] != NOBODY)
    return np.append(forward[node], [NOBODY])


@lru_cache(4096)
def _places(stack: bytes) -> tuple[Place, ...]:
    found = _FRAME.findall(stack.decode(errors="replace"))
    return tuple(
        classify.where([Frame(name, file, int(line), "") for file, line, name in found][::-1])
    )
