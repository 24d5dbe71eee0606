"""Keeps a rank's run log: its steps and stack samples, summed by period."""

import heapq
import math
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stepscope import classify
from stepscope.classify import Activity, Origin
from stepscope.errors import StepscopeError
from stepscope.monitor.process import JobProcess
from stepscope.monitor.stacks.samples import ProcessSampler
from stepscope.monitor.stacks.source import Frames
from stepscope.monitor.watch.resources import Conditions, busiest
from stepscope.monitor.watch.steps import StepBuffer, Steps
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import cpu_use, processes
from stepscope.procfs.memory import free_bytes
from stepscope.protocol.shared_memory import Word
from stepscope.store import run_log
from stepscope.store.files import append, write_atomically
from stepscope.store.run_log import (
    BUCKETS_PER_E,
    ROOT,
    Header,
    InferenceLoop,
    Period,
    RunLog,
    SampleKind,
    Stack,
    Wait,
    quantile_us,
)
from stepscope.store.samples import ANOMALY_DETECTION, CpuUse, Frame, ThreadState
from stepscope.store.step_log import COLUMNS, PACED_COLUMNS, PROFILED, TIMES, are_long, are_timed
from stepscope.store.step_sources import DEVICE_COLUMNS

# Sums of stack samples by period, and how old periods are merged to bound their number.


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
        """Lists the nodes from this one up to the outermost call."""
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
        """Adds to a period the nodes and frames that no earlier call has given."""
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
        """Returns a new tree with just their nodes, and them with its numbers."""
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
    """Merges two periods, of which the second follows the first."""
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
    """Shrinks a period to a bounded size, with the same total time."""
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
    # Thin ones join the next, which moves a quantile by a few percent of the steps at most.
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


# Until this many steps are known, or this much time has passed, none can be called long.
_FEWEST_STEPS, _LONGEST_WAIT_S = 8, 30.0
_CONTEXT = 32
_MOST_KNOWN = 4096


class PeriodBuilder:
    """Joins new samples with the steps that they fell in, and sums both into a period."""

    def __init__(
        self, process: JobProcess, start: float, samples: ProcessSampler, steps: StepBuffer
    ) -> None:
        self._process, self._steps = process, steps
        self._start, self._unsummed, self._new_steps = start, samples.unsummed, steps.unsummed
        self._frames = samples.frames
        self._earlier_us = np.array(steps.recent_walls_us, np.int64)
        self._first_step = self._process.step
        # The wall times of the last long steps, and the last step that is known at all.
        self._long: dict[int, int] = {}
        self._known_up_to = -1
        # The functions and lines that are already counted in a step.
        self._counted: tuple[int | None, set[object]] = None, set()
        # The share of the last steps that went to waiting for data. Long steps count too, since
        # N workers deliver together, and so hold up only every Nth step.
        self.data_share = 0.0

    def build(self, tree: CallTree, *, last: bool) -> Period | None:
        """Builds the period from the end of the one before.

        None while it is too early to judge the steps.
        """
        known = len(self._earlier_us) + sum(map(len, list(self._new_steps)))
        now = time.time()
        if known < _FEWEST_STEPS and now - self._start < _LONGEST_WAIT_S and not last:
            return None
        period = Period(self._start, now, self._first_step)
        if batches := [self._new_steps.popleft() for _ in range(len(self._new_steps))]:
            self._add_steps(period, np.concatenate(batches))
        self._add_samples(period, tree, last=last)
        waiting_s = sum(sample.us for sample in list(self._unsummed)) / 1e6
        self._start = period.end = round(max(now - waiting_s, period.start + 0.001), 3)
        return period

    def _add_steps(self, period: Period, steps: Steps) -> None:
        period.first_step, period.steps = int(steps[0, 0]), len(steps)
        period.last_step_at = round(time.time() - (perf_counter() - self._process.ticked_at), 3)
        plain = steps[steps[:, PROFILED] == 0]
        long = self._are_long(plain)
        self._known_up_to = int(steps[-1, 0])
        self._first_step = self._known_up_to + 1
        buckets = np.rint(BUCKETS_PER_E * np.log(np.maximum(plain[:, 1], 1))).astype(int)
        period.histogram = dict(Counter(buckets.tolist()))
        period.long_steps, period.long_us = int(long.sum()), int(plain[long, 1].sum())
        period.ordinary_steps = len(plain) - period.long_steps
        if wall_us := int(plain[:, 1].sum()):
            self.data_share = int(plain[:, PACED_COLUMNS.index("data_us")].sum()) / wall_us
        ordinary = plain[~long]
        totals = dict(zip(PACED_COLUMNS, ordinary.sum(axis=0).tolist(), strict=True))
        period.ordinary_us = {name: totals[name] for name in TIMES}
        if len(timed := ordinary[are_timed(ordinary), len(COLUMNS) :]):
            sums = zip(DEVICE_COLUMNS[1:], timed.sum(axis=0).tolist(), strict=True)
            period.device_steps, period.device_us = len(timed), dict(sums)
        self._long = dict(plain[long, :2][-_MOST_KNOWN:].tolist())

    def _are_long(self, steps: Steps) -> NDArray[np.bool_]:
        # Where the count starts again, something else has become the step, with its own pace.
        restarts = np.flatnonzero(np.diff(steps[:, 0], prepend=self._known_up_to) <= 0)
        long = []
        for index, counted_alike in enumerate(np.split(steps[:, 1], restarts)):
            earlier = self._earlier_us[: 0 if index else None]
            walls = np.concatenate((earlier, counted_alike))
            long.append(are_long(walls)[len(earlier) :])
            self._earlier_us = walls[-_CONTEXT:]
        return np.concatenate(long)

    def _add_samples(self, period: Period, tree: CallTree, *, last: bool) -> None:
        usual_us = float(np.median(self._earlier_us)) if len(self._earlier_us) else None
        open_step, open_us = self._process.step, 1e6 * (perf_counter() - self._process.ticked_at)
        is_overdue = open_us > 1.5 * (usual_us or _LONGEST_WAIT_S * 1e6)
        if is_overdue and not self._steps.waits_for_the_device:
            self._long[open_step] = int(open_us)
        is_on_a_device = self._process.facts.device != "CPU"
        while self._unsummed:
            us, step, state, stack, holder, target = self._unsummed[0]
            is_known = step is None or step <= self._known_up_to or step in self._long
            if not is_known and not last and self._process.step >= (step or 0):
                break
            self._unsummed.popleft()
            node, kind = (
                tree.node(stack),
                SampleKind.START_UP if step is None else SampleKind.ORDINARY_STEP,
            )
            if step in self._long:
                kind = SampleKind.LONG_STEP
            if kind is not SampleKind.ORDINARY_STEP:
                self._count_calls(period, tree, node, step, us)
            elif stack and state in (ThreadState.NATIVE, ThreadState.BLOCKED) and is_on_a_device:
                line = self._frames.text(stack[-1])
                if classify.is_a_sync(line):
                    period.sync_us += us
            period.samples.append((node, int(kind), state, us))
            period.sample_count += 1
            if target is not None:
                period.waits.append(Wait(node, *target.unfollowed(), us))
            if holder is not None:
                period.samples.append(
                    (tree.node(holder), int(SampleKind.GIL_HOLDER), ThreadState.PYTHON, us)
                )

    def _count_calls(
        self, period: Period, tree: CallTree, leaf: int, step: int | None, us: int
    ) -> None:
        # A step that is shorter than its sample's slot also stands for those that it missed.
        if self._counted[0] != step:
            self._counted = step, set()
        weight = 1.0 if step is None else max(us / max(self._long[step], 1), 1)
        for node in tree.path(leaf):
            frame = tree.frame(node)
            for key, counts in ((function_of(frame), period.calls), (frame, period.line_calls)):
                if key not in self._counted[1]:
                    self._counted[1].add(key)
                    counts[node] = counts.get(node, 0) + weight


_MOST_PERIODS, _PERIODS_KEPT, _MOST_NEW_NODES = 600, 400, 100_000


class RunFile:
    """A rank's run log on disk: added to, and written anew when its old periods are merged."""

    def __init__(self, run: str, header: Header) -> None:
        self.run, self.header = run, header
        # Replaced when the file is written anew, so no open period may outlast a write.
        self.tree = CallTree()
        self._periods: list[Period] = []
        self._nodes_kept = 0
        # The file as we left it, its size, and the header that it has.
        self._written: tuple[Path, int, bytes] | None = None

    def resume(self, log: RunLog) -> None:
        """Goes on from what an earlier monitor has written."""
        nodes = {node: self.tree.node(stack) for node, stack in log.stacks.items()}
        self._periods = [renumbered(period, nodes) for period in log.periods]

    def add(self, period: Period) -> None:
        self._periods.append(compacted(period, self.tree))
        if len(self._periods) >= _MOST_PERIODS:
            self._periods, self._written = coarsened(self._periods, _PERIODS_KEPT, self.tree), None
        if len(self.tree) > self._nodes_kept + _MOST_NEW_NODES:
            self._written = None

    def write(self, home: Path) -> None:
        """Adds the last period, if the file is as we left it."""
        path = home / run_log.file_name(self.run, self.header.rank)
        written, self._written = self._written, None
        header = run_log.encode(self.header)
        if written is not None and (path, header) == (written[0], written[2]):
            line = run_log.encode(self.tree.with_definitions(self._periods[-1]))
            if (size := append(path, line)) == written[1] + len(line):
                self._written = path, size, header
                return
        self.tree, self._periods = self.tree.only_for(self._periods)
        self._nodes_kept = len(self.tree)
        lines = map(run_log.encode, map(self.tree.with_definitions, self._periods))
        write_atomically(path, content := b"".join([header, *lines]))
        self._written = path, len(content), header


_MOST_LOOPS, _MOST_STACKS = 16, 2000


class InferenceLoops:
    """Finds the user's loops that run the model with no gradient, by a stack and its source."""

    def __init__(self, frames: Frames, found: list[InferenceLoop]) -> None:
        # It adds to `found`.
        self._frames, self._found = frames, found
        self._seen: set[Stack] = set()

    def observe(self, stack: Stack) -> None:
        if classify.activity(stack) is not Activity.MODEL or len(self._seen) > _MOST_STACKS:
            return
        if (calls := classify.outside_the_model(stack)) in self._seen:
            return
        self._seen.add(calls)
        own = [f for f in calls if classify.origin(f) in (Origin.USER, Origin.PACKAGE)]
        outlines = [(frame, self._frames.outline(frame.file)) for frame in reversed(own)]
        in_a_block = any(outline.has_no_gradients(frame.line) for frame, outline in outlines)
        loops = [
            InferenceLoop(frame.file, frame.function, *loop)
            for frame, outline in (
                outlines if in_a_block or classify.has_no_gradients(calls) else []
            )
            for loop in outline.loops_around(frame.line)
        ]
        # The innermost that feeds back, as when tokens are drawn within a loop over prompts.
        for loop in sorted(loops, key=lambda loop: not loop.feeds_back)[:1]:
            if loop not in self._found and len(self._found) < _MOST_LOOPS:
                self._found.append(loop)


# A new period lasts this share of the run so far, within these bounds.
_SHARE_OF_THE_RUN, _SHORTEST_S, _LONGEST_S = 0.01, 1.5, 60.0
# A node with many ranks has longer ones, since its monitor writes them all.
_SHORTEST_FOR_A_RANK_S, _SUM_EVERY_S = 0.9, 10.0
# The workers are sampled only while training waits for them for this share of a step.
_SMALLEST_WAIT = 0.1


@lru_cache(1)
def _free_bytes(second: int) -> int | None:
    """Reads the free memory once for all the ranks whose periods end together."""
    return free_bytes()


class RunRecorder:
    """Keeps a rank's run log."""

    def __init__(self, process: JobProcess, samples: ProcessSampler, steps: StepBuffer) -> None:
        assert process.first_step is not None
        self._process, self._samples, self._first_step = process, samples, process.first_step
        identity, started = process.context.identity, process.hello.started
        sampled_from = round(samples.started or time.time(), 3)
        with suppress(OSError):
            started = min(processes.started(process.pid), started)
        cpu_use.add_to(self._first_step.settings, str(process.pid))
        # The job has named these modules itself, which is surer than to go by their files.
        samples.frames.modules |= {f.file: f.module for f in self._first_step.loop if f.module}
        self._header = Header(
            version=run_log.VERSION,
            rank=identity.rank,
            world_size=identity.world_size,
            host=identity.host,
            pid=identity.pid,
            program=process.hello.program,
            started=round(started, 3),
            sampled_from=sampled_from,
            first_step_at=round(self._first_step.time, 3),
            settings=self._first_step.settings,
            loop=self._first_step.loop,
            before_the_model=process.hello.before_the_model,
            batches_before_a_step=samples.batches_before_a_step,
        )
        self._builder = PeriodBuilder(process, sampled_from, samples, steps)
        self._loops = InferenceLoops(samples.frames, self._header.inference_loops)
        self.conditions = Conditions(process, samples, self._header)
        self._file = RunFile(process.context.run, self._header)
        self._open: Period | None = None
        self._summed_at = 0.0
        self._cpu = cpu_use.so_far(process.thread, process.pid)
        self._captures: set[str] = set()
        if process.hello.run is not None:
            self._resume()

    def _resume(self) -> None:
        context = self._process.context
        with suppress(KeyError, OSError, StepscopeError):
            log = run_log.read(run_log.paths(context.control)[context.run][self._header.rank])
            self._header.sampled_from = log.header.sampled_from
            self._header.inference_loops += log.header.inference_loops
            self._file.resume(log)
            self._new_captures()

    def flush(self, writer: ControlWriter, memory: dict[str, int], *, last: bool) -> None:
        """Adds the finished period to the log. With `last`, nothing is kept back."""
        now, ranks = time.time(), self._process.context.identity.local_size
        length_s = min(_SHARE_OF_THE_RUN * (now - self._header.started), _LONGEST_S)
        length_s = max(length_s, _SHORTEST_S, min(ranks * _SHORTEST_FOR_A_RANK_S, _SUM_EVERY_S))
        every_s = min(length_s, _SUM_EVERY_S) * (2 if self._process.is_one_of_many else 1)
        if not last and now - self._summed_at < every_s:
            return
        self._complete_header()
        for sample in list(self._samples.unsummed):
            self._loops.observe(sample.stack)
        if (new := self._builder.build(self._file.tree, last=last)) is None:
            return
        self._summed_at = now
        new.memory, new.captures = memory, self._new_captures()
        self._add_the_workers(new)
        period = self._open = new if self._open is None else merged(self._open, new)
        if last or period.end - period.start >= 0.8 * length_s:
            self._open, process = None, self._process
            cpu = cpu_use.so_far(process.thread, process.pid)
            if cpu.process >= self._cpu.process and process.gone_at is None:
                period.cpu, self._cpu = cpu_use.difference(self._cpu, cpu), cpu
            period.memory |= self._free_memory(memory)
            self.conditions.add_to(period)
            self._file.add(period)
            writer.write(run_log.FOLDER, self._file.write)

    def _add_the_workers(self, period: Period) -> None:
        samples, seen = self._samples, self._samples.of_workers
        if unsummed := [seen.popleft() for _ in range(len(seen))]:
            period.workers = max(len(samples.workers.living()), samples.most_workers)
            period.samples += [
                (self._file.tree.node(each.stack), int(SampleKind.WORKER), each.state, each.us)
                for each in unsummed
            ]
            period.waits += [
                Wait(self._file.tree.node(each.stack), *each.target.unfollowed(), each.us)
                for each in unsummed
                if each.target is not None
            ]
        samples.wants_workers = self._builder.data_share > _SMALLEST_WAIT

    def _complete_header(self) -> None:
        header, process, settings = self._header, self._process, self._first_step.settings
        header.caveat = self._samples.caveat or header.caveat
        if header.first_global_step is None:
            header.first_global_step = process.global_step(self._first_step.step)
        settings.dtypes = process.facts.dtypes or {}
        self.conditions.complete_header()
        if process.words[Word.DETECTS_ANOMALIES] and ANOMALY_DETECTION not in settings.debug_modes:
            settings.debug_modes.append(ANOMALY_DETECTION)

    def _free_memory(self, used: dict[str, int]) -> dict[str, int]:
        total = self._first_step.device_bytes
        free = {
            "host_free": _free_bytes(int(time.time())),
            "device_free": total and total - used.get("device", 0),
        }
        return {name: amount for name, amount in free.items() if amount is not None}

    def _new_captures(self) -> list[str]:
        outcomes = list(self._process.event_log.outcomes)
        saved = {os.path.dirname(o.trace) for o in outcomes if o.kind == "saved" and o.trace}
        new, self._captures = saved - self._captures, saved
        return sorted(new)
