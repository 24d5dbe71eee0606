"""Which event was called from which, worked out on whole arrays."""

from itertools import pairwise

import numpy as np

from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import Events

NOBODY = -1
# Starts and lengths are rounded apart, so a child may seem to outlast its parent by this much.
_ROUNDING_NS = 1000


def in_call_order(track: Array, start: Array, end: Array) -> Array:
    """Orders events by thread and then by time, with a caller before what it calls."""
    order = np.lexsort((start, track))
    ties = np.flatnonzero(np.diff(start[order]) == 0)
    if len(ties):
        places = np.union1d(ties, ties + 1)
        tied = order[places]
        order[places] = tied[np.lexsort((-end[tied], start[tied], track[tied]))]
    return order


def tracks(events: Events) -> list[slice]:
    edges = [0, *(np.flatnonzero(np.diff(events.track)) + 1).tolist(), len(events)]
    return [slice(first, last) for first, last in pairwise(edges) if last > first]


def parents(events: Events) -> Array:
    """Finds each event's caller: the nearest earlier one of its thread that lasts to its end."""
    parent = np.arange(-1, len(events) - 1, dtype=np.int32)
    for track in tracks(events):
        parent[track.start] = NOBODY
    # In blocks, which keeps the work in the cache and the memory small.
    for first in range(0, len(events), 1 << 16):
        block = slice(first, first + (1 << 16))
        length = events.end[block] - events.start[block]
        needed = events.end[block] - np.minimum(length // 2, _ROUNDING_NS) + (length == 0)
        searching = np.arange(first, first + len(needed))
        while len(searching):
            candidate = parent[searching]
            too_short = (events.end[candidate] < needed) & (candidate != NOBODY)
            searching, needed = searching[too_short], needed[too_short]
            parent[searching] = parent[candidate[too_short]]
    return parent


def nearest(parent: Array, wanted: Array) -> Array:
    """Gives each event itself if it is wanted, or else its nearest ancestor that is."""
    if not wanted.any():
        return np.full(len(parent), NOBODY, np.int32)
    found = np.where(wanted, np.arange(len(parent), dtype=np.int32), parent)
    searching = np.flatnonzero((found != NOBODY) & ~wanted[found])
    while len(searching):
        above = found[searching] = found[found[searching]]
        searching = searching[(above != NOBODY) & ~wanted[above]]
    return found


def outermost(parent: Array, wanted: Array) -> Array:
    """Marks the events that are wanted and have no wanted ancestor."""
    return np.asarray(wanted & ((parent == NOBODY) | (nearest(parent, wanted)[parent] == NOBODY)))


def running_at(events: Events, parent: Array, track: int, moments: Array) -> Array:
    """Finds the innermost event of the thread at each moment."""
    first, last = np.searchsorted(events.track, [track, track + 1])
    found: Array = np.searchsorted(events.start[first:last], moments, "right") + first - 1
    found[found < first] = NOBODY
    searching = np.flatnonzero(found != NOBODY)
    while len(searching):
        searching = searching[events.end[found[searching]] < moments[searching]]
        found[searching] = parent[found[searching]]
        searching = searching[found[searching] != NOBODY]
    return found
