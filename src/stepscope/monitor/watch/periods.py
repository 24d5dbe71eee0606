"""Sums of stack samples by period, and how old periods are merged to bound their number."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from stepscope.monitor.watch.neighbours import busiest
from stepscope.store.conditions import Wait
from stepscope.store.run_log import ROOT, Period, Stack, quantile_us
from stepscope.store.samples import CpuUse, Frame

K = TypeVar("K")
N = TypeVar("N", int, float)
# Of a period: a lighter stack gives its time to its caller.
_LIGHTEST = 0.002
_MOST_BUCKETS, _MOST_WAITS, _MOST_OPTIMIZERS = 64, 8, 16
# Periods whose paces differ by a tenth count as this many times longer, and so stay apart.
_ANOTHER_PACE = 30


class CallTree:
    """Numbers stacks. A node's number is higher than its parent's."""

    def __init__(self) -> None:
        self._frames: list[Frame] = []
        self._frame_numbers: dict[Frame, int] = {}
        self._numbers: dict[tuple[int, Frame], int] = {}
        # Each node's parent and frame.
        self._nodes = [(ROOT, -1)]
        self._defined_nodes, self._defined_frames = {ROOT}, set[int]()

    def __len__(self) -> int:
        return len(self._nodes)

    def parent(self, node: int) -> int:
        return self._nodes[node][0]

    def node(self, stack: Stack) -> int:
        node, numbers = ROOT, self._numbers
        for frame in stack:
            node = numbers.get((node, frame)) or self._add(node, frame)
        return node

    def path(self, node: int) -> list[int]:
        """From it up to the outermost call."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parent(node)
        return nodes

    def frame(self, node: int) -> Frame:
        return self._frames[self._nodes[node][1]]

    def _add(self, parent: int, frame: Frame) -> int:
        number = self._frame_numbers.setdefault(frame, len(self._frames))
        if number == len(self._frames):
            self._frames.append(frame)
        self._nodes.append((parent, number))
        return self._numbers.setdefault((parent, frame), len(self._nodes) - 1)

    def with_definitions(self, period: Period) -> Period:
        """Of the nodes and frames that no earlier call has given."""
        nodes = {}
        for node in period.nodes_in_use:
            while node not in self._defined_nodes:
                self._defined_nodes.add(node)
                nodes[node] = self._nodes[node]
                node = self.parent(node)
        new = {number for _, number in nodes.values()} - self._defined_frames
        self._defined_frames |= new
        return replace(period, nodes=nodes, frames={number: self._frames[number] for number in new})

    def only_for(self, periods: list[Period]) -> tuple["CallTree", list[Period]]:
        """A new tree with just their nodes, and them with its numbers."""
        used = {ROOT}
        for period in periods:
            for node in period.nodes_in_use:
                while node not in used:
                    used.add(node)
                    node = self.parent(node)
        tree, new = CallTree(), {ROOT: ROOT}
        for node in sorted(used)[1:]:
            new[node] = tree._add(new[self.parent(node)], self.frame(node))
        return tree, [renumbered(period, new) for period in periods]


def renumbered(period: Period, new: dict[int, int]) -> Period:
    return replace(
        period,
        samples=[(new[node], kind, state, us) for node, kind, state, us in period.samples],
        calls={new[node]: count for node, count in period.calls.items()},
        line_calls={new[node]: count for node, count in period.line_calls.items()},
        waits=[replace(wait, node=new[wait.node]) for wait in period.waits],
    )


def merged(first: Period, second: Period) -> Period:
    """The second follows the first."""
    memory = first.memory | second.memory
    return Period(
        start=first.start,
        end=second.end,
        first_step=first.first_step if first.steps else second.first_step,
        steps=first.steps + second.steps,
        last_step_at=second.last_step_at or first.last_step_at,
        histogram=_added(first.histogram, second.histogram),
        long_steps=first.long_steps + second.long_steps,
        long_us=first.long_us + second.long_us,
        ordinary_steps=first.ordinary_steps + second.ordinary_steps,
        ordinary_us=_added(first.ordinary_us, second.ordinary_us),
        device_steps=first.device_steps + second.device_steps,
        device_us=_added(first.device_us, second.device_us),
        sync_us=first.sync_us + second.sync_us,
        samples=first.samples + second.samples,
        sample_count=first.sample_count + second.sample_count,
        calls=_added(first.calls, second.calls),
        line_calls=_added(first.line_calls, second.line_calls),
        cpu=_added_cpu(first.cpu, second.cpu),
        memory={name: min(used, first.memory.get(name, used)) for name, used in memory.items()},
        workers=max(first.workers, second.workers),
        captures=first.captures + second.captures,
        waits=first.waits + second.waits,
        gauges=first.gauges | second.gauges,
        work=second.work or first.work,
        health=second.health or first.health,
        counts=_added(first.counts, second.counts),
        new_optimizers=(first.new_optimizers + second.new_optimizers)[-_MOST_OPTIMIZERS:],
        neighbours=busiest(_added(first.neighbours, second.neighbours)),
    )


def _added(first: dict[K, N], second: dict[K, N]) -> dict[K, N]:
    return first | {key: value + first.get(key, 0) for key, value in second.items()}


def _added_cpu(first: CpuUse | None, second: CpuUse | None) -> CpuUse | None:
    if first is None or second is None:
        return first or second
    pairs = zip(astuple(first), astuple(second), strict=True)
    process, *rest = (None if None in pair else round(sum(pair), 4) for pair in pairs)
    return CpuUse(process or 0, *rest)


def compacted(period: Period, tree: CallTree) -> Period:
    """With a bounded size, and the same total time."""
    weights: Counter[tuple[int, int, int]] = Counter()
    totals: Counter[int] = Counter()
    for node, kind, state, us in period.samples:
        weights[node, kind, state] += us
        totals[kind] += us
    length_us = (period.end - period.start) * 1e6
    deepest_first = [(-node, kind, state) for node, kind, state in weights]
    heapq.heapify(deepest_first)
    while deepest_first:
        node, kind, state = heapq.heappop(deepest_first)
        # What is rare, such as a checkpoint among ordinary steps, is kept in more detail.
        lightest = _LIGHTEST * min(length_us, 10 * totals[kind])
        if -node != ROOT and weights[-node, kind, state] < lightest:
            caller = tree.parent(-node)
            if (caller, kind, state) not in weights:
                heapq.heappush(deepest_first, (-caller, kind, state))
            weights[caller, kind, state] += weights.pop((-node, kind, state))
    frames = _frames(tree, (node for node, _, _ in weights)) if period.calls else set()
    kept = set(map(function_of, frames))
    return replace(
        period,
        samples=[(*key, us) for key, us in weights.items()],
        calls={
            node: round(count, 2)
            for node, count in period.calls.items()
            if function_of(tree.frame(node)) in kept
        },
        line_calls={
            n: round(c, 2) for n, c in period.line_calls.items() if tree.frame(n) in frames
        },
        histogram=_with_fewer_buckets(period.histogram),
        waits=_longest(period.waits),
    )


def _longest(waits: list[Wait]) -> list[Wait]:
    summed: dict[object, Wait] = {}
    for wait in waits:
        earlier = summed.get(key := (wait.node, wait.kind, wait.target), replace(wait, us=0))
        summed[key] = replace(wait, detail=wait.detail or earlier.detail, us=earlier.us + wait.us)
    return sorted(summed.values(), key=lambda wait: -wait.us)[:_MOST_WAITS]


def function_of(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _frames(tree: CallTree, nodes: Iterable[int]) -> set[Frame]:
    seen = {ROOT}
    for node in nodes:
        while node not in seen:
            seen.add(node)
            node = tree.parent(node)
    return {tree.frame(node) for node in seen - {ROOT}}


def _with_fewer_buckets(histogram: dict[int, int]) -> dict[int, int]:
    """Thin ones join the next, which moves a quantile by a few percent of the steps at most."""
    if len(histogram) <= _MOST_BUCKETS:
        return histogram
    least, fewer, held = sum(histogram.values()) / _MOST_BUCKETS, {}, list[int]()
    for bucket in sorted(histogram):
        held.append(bucket)
        count = sum(histogram[each] for each in held)
        if count >= least or bucket == max(histogram):
            fewer[round(sum(each * histogram[each] for each in held) / count)], held = count, []
    return fewer


def coarsened(periods: list[Period], count: int, tree: CallTree) -> list[Period]:
    """Merges neighbours until that many are left, first those that are shortest for their age."""
    now = periods[-1].end
    while (surplus := len(periods) - count) > 0:
        paces = [quantile_us([period.histogram], 0.5) for period in periods]
        costs = [
            (second.end - first.start) / (now - first.start) * _difference(*pace)
            for (first, second), pace in zip(pairwise(periods), pairwise(paces), strict=True)
        ]
        chosen: set[int] = set()
        for index in sorted(range(len(costs)), key=costs.__getitem__)[:surplus]:
            if index - 1 not in chosen and index + 1 not in chosen:
                chosen.add(index)
        periods = [
            compacted(merged(period, periods[index + 1]), tree) if index in chosen else period
            for index, period in enumerate(periods)
            if index - 1 not in chosen
        ]
    return periods


def _difference(first_us: float | None, second_us: float | None) -> float:
    if not first_us or not second_us:
        return 1
    return 1 + _ANOTHER_PACE * min(abs(math.log(first_us / second_us)) / 0.1, 3) ** 2
