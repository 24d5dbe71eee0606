"""A trace with its steps and its call tree, which every part of the analysis builds on."""

import re
from functools import cached_property
from itertools import pairwise

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import UnfinishedStep, micro
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.trace import UNKNOWN, DeviceEvents, Events, Kind, Trace

# Which event was called from which, worked out on whole arrays.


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


def track_numbers(events: Events) -> list[slice]:
    edges = [0, *(np.flatnonzero(np.diff(events.track)) + 1).tolist(), len(events)]
    return [slice(first, last) for first, last in pairwise(edges) if last > first]


def find_parents(events: Events) -> Array:
    """Finds each event's caller: the nearest earlier one of its thread that lasts to its end."""
    parent = np.arange(-1, len(events) - 1, dtype=np.int32)
    for track in track_numbers(events):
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


def nearest_ancestor(parent: Array, wanted: Array) -> Array:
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
    return np.asarray(
        wanted & ((parent == NOBODY) | (nearest_ancestor(parent, wanted)[parent] == NOBODY))
    )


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


# An idle device begins a kernel, and answers a sync, far sooner than this.
_QUEUED_NS = 1_000_000


def _take_unfinished_step(trace: Trace) -> UnfinishedStep | None:
    """Removes the events of a step that was cut short, unless there is no other step."""
    is_step = trace.named(trace.host, vocabulary.STEP, Kind.RANGE)
    marks = trace.host.take(is_step)
    if not trace.ours.get("partial") or trace.ours.get("steps") != len(marks) - 1 or not len(marks):
        return None
    last = int(marks.start.argmax())
    began, length = marks.start[last], marks.end[last] - marks.start[last]
    inside = trace.host.take((trace.host.start >= began) & ~is_step)
    long = inside.take(inside.end - inside.start > length / 2)
    if len(marks) > 1:
        trace.host = trace.host.take(trace.host.start < began)
        trace.frames = trace.frames.take(trace.frames.start < began)
        trace.device = trace.device.take(trace.device.launch_or_start < began)
    return UnfinishedStep(
        step=int(trace.text(marks.name[last]).partition("#")[2]),
        duration_us=micro(length),
        mostly_in=trace.text(long.name[long.start.argmax()]) if len(long) else None,
    )


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self.unfinished = _take_unfinished_step(trace)
        self.trace, self.host, self.device = trace, trace.host, trace.device
        self.parent = find_parents(trace.host)
        self.is_operator = trace.of_kind(trace.host, Kind.OPERATOR)
        self.is_step = trace.named(trace.host, vocabulary.STEP, Kind.RANGE)
        numbers, start, end = zip(*self._find_steps(), strict=True)
        self.step_numbers: tuple[int | None, ...] = numbers
        # One span for each step, so they may touch.
        self.steps = Spans(np.array(start), np.minimum(end, [*start[1:], end[-1]]))
        self.in_steps = Spans.of(start, end)
        self.step_starts = Spans.of(self.steps.start, self.steps.start + 1)

    def _find_steps(self) -> list[tuple[int | None, int, int]]:
        trace, marks = self.trace, self.host.take(self.is_step)
        numbers = [int(trace.text(name).partition("#")[2]) for name in marks.name]
        found = [*zip(numbers, marks.start.tolist(), marks.end.tolist(), strict=True), *trace.steps]
        steps: list[tuple[int | None, int, int]] = [*sorted(found, key=lambda step: step[1])]
        # A profiler that is stopped just after `step()` leaves an empty last step.
        began = self.host.start[~self.is_step]
        empty = len(marks) > 1 and len(began) and not (began >= steps[-1][1]).any()
        if empty and steps[-1][2] - steps[-1][1] < (steps[0][2] - steps[0][1]) / 10:
            steps.pop()
        if steps:
            return steps
        whole = [events for events in (self.host, self.device) if len(events)]
        return [(None, min(e.start.min() for e in whole), max(e.end.max() for e in whole))]

    def ranges(self, pattern: re.Pattern[str]) -> Spans:
        return self.host.spans(self.trace.named(self.host, pattern, Kind.RANGE))

    def lost(self, spans: Spans) -> int:
        return (spans & self.in_true_steps).total

    @cached_property
    def true_steps(self) -> Spans:
        """Gives the steps on the device's timeline. Each ends when its last kernel has.

        Collectives do not count, since one may be posted a step ahead. The update waits for those
        that the step needs.
        """
        device = self.device.take(~self.trace.of_kind(self.device, Kind.COMMUNICATION))
        is_known = device.launch != UNKNOWN
        if not is_known.any() or self.step_numbers[0] is None:
            return self.steps
        # A kernel with no launch on record, and that runs before all others, is from before.
        is_earlier = ~is_known & (device.end <= device.start[is_known].min())
        launch = np.where(is_earlier, np.iinfo(np.int64).min, device.launch)[is_known | is_earlier]
        order = np.argsort(launch, kind="stable")
        ends = np.append([0], device.end[is_known | is_earlier][order])
        ends[0] = self.earlier_work.end.max(initial=self.steps.start[0])
        first = np.flatnonzero(is_known)[0]
        if device.start[first] - device.launch_end[first] > _QUEUED_NS:
            ends[0] = max(ends[0], device.start[first])
        done = np.maximum.accumulate(ends)

        def reached(moments: Array) -> Array:
            return np.maximum(moments, done[np.searchsorted(launch[order], moments)])

        return Spans(reached(self.steps.start), reached(self.steps.end))

    def is_from_before(self, kernels: DeviceEvents) -> Array:
        """Marks those that were launched before the recording, and so are in no step of it."""
        is_known = self.device.launch != UNKNOWN
        if self.trace.is_ascend or self.step_numbers[0] is None or not is_known.any():
            return np.zeros(len(kernels), bool)
        first = self.device.start[is_known].min()
        return np.asarray((kernels.launch == UNKNOWN) & (kernels.start < first))

    @cached_property
    def in_true_steps(self) -> Spans:
        return Spans.of(self.true_steps.start, self.true_steps.end)

    @cached_property
    def training_tracks(self) -> Array:
        """Finds the threads that step or run backward. With no such thread, all count."""
        drives = self.is_step | self.trace.named(self.host, vocabulary.OPTIMIZER_STEP)
        if not drives.any():
            return np.unique(self.host.track)
        drives |= self.is_autograd
        return np.flatnonzero(np.bincount(self.host.track[drives]))

    @cached_property
    def is_autograd(self) -> Array:
        found = self.trace.named(self.host, vocabulary.AUTOGRAD)
        if self.trace.named(self.host, re.compile("^autograd::engine")).any():
            return found
        return found | self.trace.named(self.host, vocabulary.BACKWARD_NODE, Kind.OPERATOR)

    def event_at(self, tracks: Array, moments: Array) -> Array:
        """Finds the innermost host event on each of these threads at that moment."""
        found = np.full(len(moments), NOBODY, np.int32)
        for track in np.unique(tracks[tracks != UNKNOWN]):
            ours = tracks == track
            found[ours] = running_at(self.host, self.parent, track, moments[ours])
        return found

    @cached_property
    def launcher(self) -> Array:
        """Finds the innermost host event around the launch of each device event."""
        return self.event_at(self.device.caller, self.device.launch)

    @cached_property
    def earlier_work(self) -> Spans:
        """Finds the time in which the device still ran what was launched before the recording.

        Those kernels are not recorded. They show in a first kernel that has to queue, and in a
        sync that has to wait before any kernel has run.
        """
        device, host = self.device, self.host
        if not len(device):
            return Spans.of()
        syncs = host.take(self.trace.named(host, vocabulary.SYNC, Kind.RUNTIME))
        waits = (syncs.end - syncs.start > _QUEUED_NS) & (syncs.end < device.start[0])
        ends = syncs.end[waits].tolist()[:1]
        if device.launch[0] != UNKNOWN and device.start[0] - device.launch_end[0] > _QUEUED_NS:
            ends.append(device.start[0])
        return Spans.of(self.steps.start[:1], [max(ends, default=0)])

    @cached_property
    def on_training_track(self) -> Array:
        return np.isin(self.host.track, self.training_tracks)

    @cached_property
    def is_outer_call(self) -> Array:
        """Marks the operators that the program, or autograd, called itself."""
        is_call = self.is_operator & ~self.trace.named(self.host, vocabulary.AUTOGRAD)
        return outermost(self.parent, is_call)

    @cached_property
    def outer_call(self) -> Array:
        return nearest_ancestor(self.parent, self.is_outer_call)
