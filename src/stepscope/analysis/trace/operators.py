"""Operators, ranges and kernels by self and total time."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stepscope import classify
from stepscope.analysis.model import flops, vocabulary
from stepscope.analysis.model.digest import (
    Compute,
    Memory,
    MemoryHolder,
    Operator,
    OperatorPart,
    by_size,
    micro,
)
from stepscope.analysis.model.flops import CallCost
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import (
    NOBODY,
    Timeline,
    find_parents,
    nearest_ancestor,
    outermost,
    running_at,
    track_numbers,
)
from stepscope.analysis.model.trace import Allocations, Events, Kind
from stepscope.analysis.trace.phases import Phases
from stepscope.classify import Place
from stepscope.store.samples import Frame
from stepscope.util.wording import cut_in_the_middle

# The FLOPs of matrix products, convolutions and attention, and the time that each took.


@dataclass(frozen=True)
class CallsOfOneShape:
    """Sums up the calls of one operator that have the same inputs."""

    name: str
    shapes: str
    cost: CallCost
    count: int
    # Of its kernels, or with no device its own.
    ns: float
    kernel: str

    @property
    def flops_per_ns(self) -> float:
        return self.cost.flops * self.count / self.ns if self.ns else 0


class Arithmetic:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        trace, host = timeline.trace, timeline.host
        self.groups: list[CallsOfOneShape] = []
        # The host events that are counted, and the FLOPs of each.
        self.rows, self.flops = np.zeros(0, int), np.zeros(0)
        if not trace.inputs:
            return
        counted = np.isin(host.shape, list(trace.inputs)) & timeline.is_operator
        above = np.append(nearest_ancestor(timeline.parent, counted), [NOBODY])[timeline.parent]
        # Under autocast an operator calls itself again, with the types that it really runs in.
        counted[above[counted & (above != NOBODY) & (host.name[above] == host.name)]] = False
        rows = np.flatnonzero(outermost(timeline.parent, counted))
        rows = rows[timeline.in_steps.holds(host.start[rows])]
        if trace.device_id is not None:  # The others ran on another of the file's devices.
            call = np.append(
                nearest_ancestor(timeline.parent, np.isin(np.arange(len(host)), rows)), [NOBODY]
            )
            rows = rows[np.isin(rows, call[timeline.launcher])]
        keys = host.name[rows].astype(np.int64) * len(trace.shapes) + host.shape[rows]
        keys, group_of = np.unique(keys, return_inverse=True)
        times, kernels = self._times(rows, group_of, len(keys))
        each = np.zeros(len(keys))
        for index, (key, count) in enumerate(
            zip(keys.tolist(), np.bincount(group_of), strict=True)
        ):
            name, shape = divmod(key, len(trace.shapes))
            if (cost := flops.cost(trace.text(name), trace.inputs[shape])) is not None:
                each[index], shapes = cost.flops, trace.shapes[shape]
                calls = CallsOfOneShape(
                    trace.text(name), shapes, cost, int(count), times[index], kernels[index]
                )
                self.groups.append(calls)
        self.rows, self.flops = rows, each[group_of]

    def _times(self, rows: Array, group_of: Array, size: int) -> tuple[list[float], list[str]]:
        """Gives the time of each group of calls, and the name of its longest kernel."""
        timeline, names = self._timeline, [""] * size
        host, device = timeline.host, timeline.device
        if not len(device):
            return np.bincount(group_of, (host.end - host.start)[rows], size).tolist(), names
        group = np.full(len(host) + 1, NOBODY, np.int32)
        group[rows] = group_of
        owner = np.append(nearest_ancestor(timeline.parent, group[:-1] != NOBODY), [NOBODY])
        of_kernel = group[owner[timeline.launcher]]
        ours = (of_kernel != NOBODY) & timeline.trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
        of_kernel, length = of_kernel[ours], (device.end - device.start)[ours]
        longest, order = np.full(size, NOBODY), np.argsort(length)
        longest[of_kernel[order]] = device.name[ours][order]
        names = ["" if name == NOBODY else timeline.trace.text(name) for name in longest]
        return np.bincount(of_kernel, length, size).tolist(), names

    def summed_up(self) -> Compute | None:
        if not self.groups:
            return None
        timeline = self._timeline
        host, device = timeline.host, timeline.device
        if len(device):
            ours = timeline.in_steps.holds(device.launch)
            works = ours & timeline.trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
            whole_ns = (device.end - device.start)[works].sum()
        else:
            whole_ns = (host.end - host.start)[timeline.is_outer_call].sum()
        return Compute(
            flops=float(self.flops.sum()),
            bytes=float(sum(calls.cost.bytes * calls.count for calls in self.groups)),
            counted_us=micro(sum(calls.ns for calls in self.groups)),
            whole_us=micro(whole_ns),
        )


_CALL_STACK_FRAME = re.compile(r'(?:\\r|\\n|\s)*([^;"]+)\((\d{1,9})\): ([^;"]+)')


def places_in_call_stacks(timeline: Timeline, calls: Array, weights: Array) -> list[Place]:
    """Finds the user's line behind operators, where the trace has a stack for each, as Ascend's
    does.

    It takes the line with most weight, if that is over a third.
    """
    host, stacks = timeline.host, timeline.trace.call_stacks
    if not stacks:
        return []
    has_one = np.isin(host.start, list(stacks))
    nearest = np.append(nearest_ancestor(timeline.parent, has_one), [NOBODY])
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
    node = nearest_ancestor(timeline.parent, forward[:-1] != NOBODY)
    return np.append(forward[node], [NOBODY])


@lru_cache(4096)
def _places(stack: bytes) -> tuple[Place, ...]:
    found = _CALL_STACK_FRAME.findall(stack.decode(errors="replace"))
    return tuple(
        classify.where([Frame(name, file, int(line), "") for file, line, name in found][::-1])
    )


# torch writes a file's path from the entry of sys.path that holds it.
_PLUMBING = sys.stdlib_module_names | {"stepscope", "torch", "torch_npu", "wrapt"}
_FRAME = re.compile(r"(?:.*(?:site|dist)-packages/|.*/lib/python[\d.]+/)?/?([^/.]*).*\.py\(\d+\): ")


class SourceLines:
    """The user's function behind an operator, in a trace with stacks."""

    def __init__(self, timeline: Timeline) -> None:
        trace = timeline.trace
        is_users = np.array([k is Kind.FRAME and _is_users(text) for text, k in trace.names], bool)
        self._host = timeline.host
        self._frames = trace.frames.take(is_users[trace.frames.name])
        self._parent = find_parents(self._frames)

    def __bool__(self) -> bool:
        return len(self._frames) > 0

    def of(self, rows: Array) -> Array:
        """Names the innermost frame of the user's around each of these host events."""
        names = np.full(len(rows), NOBODY, np.int32)
        tracks = self._host.track[rows]
        for track in track_numbers(self._frames):
            thread = self._frames.track[track.start]
            ours = tracks == thread
            moments = self._host.start[rows[ours]]
            found = running_at(self._frames, self._parent, thread, moments)
            names[ours] = np.where(found == NOBODY, NOBODY, self._frames.name[found])
        return names


def _is_users(frame: str) -> bool:
    match = _FRAME.match(frame)
    return match is not None and match[1] not in _PLUMBING


MOST_OPERATORS = 200
_MOST_PARTS, _LONGEST_PART = 3, 300
_MOST_STEPS = 100


def on_host(timeline: Timeline, lines: SourceLines, arithmetic: Arithmetic) -> list[Operator]:
    host, parent = timeline.host, timeline.parent
    length = host.end - host.start
    own = length - np.bincount(parent + 1, length, len(host) + 1)[1:]
    np.maximum(own, 0, out=own)
    # As in torch's key_averages(), an only child of the same name is the same call.
    only = np.bincount(parent + 1, minlength=len(host) + 1).astype(np.int32)[parent + 1] == 1
    repeats = only & (parent != NOBODY) & (host.name[parent] == host.name)
    length[repeats] = 0
    # Modules have a table of their own.
    left_out = timeline.is_step | timeline.trace.named(host, vocabulary.MODULE)
    tally = _Tally(timeline, host, own, ~repeats, excluded=np.unique(host.name[left_out]))
    operators = tally.operators(length, host.start, lines.of if lines else None)
    by_name = {operator.name: operator for operator in operators if operator.kind == "operator"}
    for calls in arithmetic.groups:
        if (operator := by_name.get(calls.name)) is not None:
            operator.flops += calls.cost.flops * calls.count
            operator.bytes += calls.cost.bytes * calls.count
            operator.counted_us = round(operator.counted_us + calls.ns / 1000, 3)
    return operators


def on_device(timeline: Timeline, lines: SourceLines) -> list[Operator]:
    """Sums the kernels up by name.

    A kernel has the shapes and the source line of the operator that launched it.
    """
    device, host = timeline.device, timeline.host
    launcher = timeline.launcher
    if len(device):
        launcher = np.append(nearest_ancestor(timeline.parent, timeline.is_operator), [NOBODY])[
            launcher
        ]
    shapeless = (device.shape == 0) & (launcher != NOBODY)
    device.shape[shapeless] = host.shape[launcher[shapeless]]

    def sources(rows: Array) -> Array:
        return np.where(launcher[rows] == NOBODY, NOBODY, lines.of(launcher[rows]))

    counts = ~timeline.is_from_before(device)
    length, moments = (device.end - device.start) * counts, device.launch_or_start
    tally = _Tally(timeline, device, length, counts, excluded=[])
    return tally.operators(length, moments, sources if lines and len(host) else None)


class _Tally:
    def __init__(
        self,
        timeline: Timeline,
        events: Events,
        own: Array,
        counts: Array,
        excluded: Sequence[int] | Array,
    ) -> None:
        self._timeline, self._trace = timeline, timeline.trace
        self._events, self._own, self._counts, self._excluded = events, own, counts, excluded

    def operators(
        self, length: Array, moments: Array, sources: Callable[[Array], Array] | None
    ) -> list[Operator]:
        trace, name, size = self._trace, self._events.name, len(self._trace.names)
        count = np.bincount(name[self._counts], minlength=size)
        count[np.asarray(self._excluded, int)] = 0
        own, total = (np.bincount(name, weights, size) for weights in (self._own, length))
        called = np.flatnonzero(count)
        top = np.union1d(*(called[np.argsort(-t[called])[:MOST_OPERATORS]] for t in (own, total)))
        top = top[np.argsort(-own[top], kind="stable")]
        # One sort groups the events of every name.
        place = np.full(size, len(top), np.int16)
        place[top] = np.arange(len(top))
        order = np.argsort(place[name], kind="stable")
        edges = np.append([0], np.cumsum(np.bincount(name, minlength=size)[top]))
        steps = self._timeline.steps
        steps = Spans(steps.start[:_MOST_STEPS], steps.end[:_MOST_STEPS])
        operators = []
        for index, number in enumerate(top.tolist()):
            rows = order[edges[index] : edges[index + 1]]
            by_step = np.bincount(
                steps.index_of(moments[rows]) + 1, self._own[rows], len(steps) + 1
            )
            operators.append(
                Operator(
                    name=trace.text(number),
                    kind=trace.names[number][1].name.lower(),
                    count=int(count[number]),
                    self_us=micro(own[number]),
                    total_us=micro(total[number]),
                    self_by_step_us=[micro(time) for time in by_step[1:].tolist()],
                    shapes=self._shapes(rows),
                    sources=[] if sources is None else self._sources(rows, sources(rows)),
                )
            )
        return operators

    def _shapes(self, rows: Array) -> list[OperatorPart]:
        keys = self._events.shape[rows]

        def text(key: int) -> str:
            return cut_in_the_middle(self._trace.shapes[key], _LONGEST_PART)

        costliest = self._parts(rows, keys, keys > 0, text)
        if len(costliest) < _MOST_PARTS:
            return costliest
        called = np.unique(keys[self._counts[rows] & (keys > 0)]).tolist()
        largest = max(called, key=lambda key: by_size(text(key)))
        if any(part.name == text(largest) for part in costliest):
            return costliest
        return costliest + self._parts(rows, keys, keys == largest, text)

    def _sources(self, rows: Array, frames: Array) -> list[OperatorPart]:
        return self._parts(rows, frames, frames != NOBODY, self._trace.text)

    def _parts(
        self, rows: Array, keys: Array, known: Array, text: Callable[[int], str]
    ) -> list[OperatorPart]:
        rows, keys = rows[known], keys[known]
        if not len(rows):
            return []
        own, count = np.bincount(keys, self._own[rows]), np.bincount(keys, self._counts[rows])
        used = np.flatnonzero(count)
        top = used[np.argsort(-own[used], kind="stable")[:_MOST_PARTS]].tolist()
        return [
            OperatorPart(
                cut_in_the_middle(text(key), _LONGEST_PART), int(count[key]), micro(own[key])
            )
            for key in top
        ]


# Peak memory, and the operators whose allocations were alive at that moment.


_MOST_HOLDERS = 10


def peaks(timeline: Timeline, host: Phases) -> list[Memory]:
    """Lists the peak of each device, with the accelerators first."""
    allocations = timeline.trace.allocations
    return [
        _peak(timeline, host, _on(allocations, device), device)
        for device in reversed(np.unique(allocations.device).tolist())
    ]


def peak_by_step(timeline: Timeline) -> list[int | None]:
    allocations = timeline.trace.allocations
    highest = np.full(len(timeline.steps) + 1, -1)
    if len(allocations):
        ours = _on(allocations, allocations.device.max())
        np.maximum.at(highest, timeline.steps.index_of(ours.time), ours.total)
    return [None if peak < 0 else peak for peak in highest[:-1].tolist()]


def _on(allocations: Allocations, device: int) -> Allocations:
    # Where the trace gives no totals, they are counted from the lowest point of the window.
    own = allocations.take(allocations.device == device)
    if own.total.max() <= 0:
        level = np.cumsum(own.size)
        own.total = level - min(level.min(), 0)
    return own


def _peak(timeline: Timeline, host: Phases, events: Allocations, device: int) -> Memory:
    top = int(events.total.argmax())
    backwards = events.take(slice(top, None, -1))
    latest = backwards.take(np.unique(backwards.address, return_index=True)[1])
    alive = latest.take(latest.size > 0)
    holders: Counter[str] = Counter()
    calls = _calls_at(timeline, alive.time)
    for phase, spans in host.items():
        ours = spans.holds(alive.time)
        for name, size in zip(calls[ours].tolist(), alive.size[ours].tolist(), strict=True):
            call = "no operator" if name == NOBODY else timeline.trace.text(name)
            holders[f"{call} ({phase.replace('_', ' ')})"] += size
    peak = max(int(events.total[top]), holders.total())
    holders["allocated before the first step"] = peak - holders.total()
    step = timeline.steps.index_of(events.time[top : top + 1])[0]
    return Memory(
        device="cpu" if device < 0 else f"device {device}",
        peak_bytes=peak,
        step=None if step < 0 else timeline.step_numbers[step],
        holders=[MemoryHolder(*held) for held in (+holders).most_common(_MOST_HOLDERS)],
    )


def _calls_at(timeline: Timeline, moments: Array) -> Array:
    names = np.full(len(moments), NOBODY)
    for track in timeline.training_tracks:
        running = running_at(timeline.host, timeline.parent, track, moments)
        call = np.where(running == NOBODY, NOBODY, timeline.outer_call[running])
        names[call != NOBODY] = timeline.host.name[call[call != NOBODY]]
    return names
