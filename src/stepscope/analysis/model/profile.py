"""One process's stack samples, in the one form that a window, a run and `attach` all fill."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from statistics import median

import numpy as np

from stepscope import classify
from stepscope.analysis.model.digest import TraceAtSamples
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.thresholds import STRETCHES
from stepscope.classify import Activity, Function, Origin, Purpose, Stack
from stepscope.store.samples import CpuUse, Frame, Process, SampledSteps, Samples, ThreadState
from stepscope.store.step_log import LONG

Path = tuple[Function, ...]
TRAINS = (Activity.BACKWARD, Activity.OPTIMIZER)


@dataclass(eq=False)
class Sample:
    """In a run, one stands for all that have its stack and its state."""

    stack: Stack
    state: ThreadState
    activity: Activity
    time_ns: int
    step: int
    # The time that it stands for.
    us: float
    traced: bool = False
    # It lies in a step that took far longer than those around it.
    is_long: bool = False
    # The share of its time that lies in each block.
    blocks: dict[int, float] = field(default_factory=dict)
    rank: int = 0
    # The watch saw DataLoader workers start meanwhile.
    waits_for_a_start: bool = False

    @property
    def runs(self) -> bool:
        return self.state in (ThreadState.PYTHON, ThreadState.NATIVE)

    def share_within(self, blocks: Iterable[int]) -> float:
        return sum(self.blocks.get(block, 0) for block in blocks)


@dataclass
class Block:
    """A stretch of whole steps."""

    first_step: int
    steps: float
    # An ordinary one, by the clock.
    step_us: float
    # Of the time for which the thread was ready to run: the share in which it had no core.
    no_core: float
    traced: bool = False


def no_core_share(cpu: CpuUse | None) -> float:
    """Returns the share of its ready time in which the thread had no core.

    A sample cannot tell running from waiting for a core, so the kernel's totals do.
    """
    waiting, running = (cpu.waiting or 0, cpu.running or 0) if cpu else (0, 0)
    return waiting / (waiting + running or 1)


def innermost_line(sample: Sample) -> Frame | None:
    return next((f for f in sample.stack[::-1] if classify.origin(f) is not Origin.RUNTIME), None)


def runs_the_model(samples: Iterable[Sample]) -> bool:
    return any(sample.activity is Activity.MODEL for sample in samples)


def total_us(samples: Iterable[Sample]) -> float:
    return sum(sample.us for sample in samples)


def share_in(samples: Sequence[Sample], *states: ThreadState) -> float:
    return total_us(s for s in samples if s.state in states) / (total_us(samples) or 1)


def main_state(samples: Sequence[Sample]) -> ThreadState:
    """Gives the state that has at least half of their time, or else UNKNOWN."""
    state = max(ThreadState, key=lambda state: share_in(samples, state))
    return state if share_in(samples, state) >= 0.5 else ThreadState.UNKNOWN


def may_be_in_an_operator(sample: Sample) -> bool:
    if sample.state not in (ThreadState.NATIVE, ThreadState.UNKNOWN) or not sample.stack:
        return False
    leaf = sample.stack[-1]
    own = (
        classify.origin(leaf) is not Origin.RUNTIME
        and classify.package(leaf) not in classify.NUMERIC_LIBRARIES
    )
    saves = Purpose.CHECKPOINT in classify.purposes(sample.stack)
    return (own or classify.package(leaf) == "torch") and not saves


def may_wait_for_the_device(samples: Sequence[Sample]) -> bool:
    """Tells whether the samples may be a wait for the device.

    Any operator may, and it spins as it waits. So it looks like one that computes.
    """
    waits = (s for s in samples if may_be_in_an_operator(s) and s.activity is not Activity.LOADER)
    return 2 * total_us(waits) > total_us(samples)


def threads_of(process: Process) -> Iterator[tuple[str, bool, list[Sample]]]:
    """Gives each thread's name, whether it is the main one, and its samples."""
    whole = [tuple(process.frames[index] for index in stack) for stack in process.stacks]
    activities = list(map(classify.activity, whole))
    stacks = list(map(classify.without_ours, whole))
    steps = process.step or [0] * len(process.time_ns)
    for thread in process.threads:
        rows = zip(thread.sample, thread.stack, map(ThreadState, thread.state), strict=True)
        samples = [
            Sample(
                stacks[n], state, activities[n], process.time_ns[i], steps[i], process.weight_us[i]
            )
            for i, n, state in rows
        ]
        yield thread.name, thread.main, samples


def _path(stack: Stack) -> Path:
    return tuple(map(classify.function_of, stack))


class Loop:
    """Knows the calls that contain the training itself, and so own only their own lines."""

    def __init__(self, stacks: Iterable[Stack] = ()) -> None:
        self._paths: set[Path] = set()
        self.add(stacks)

    def add(self, stacks: Iterable[Stack]) -> None:
        for stack in set(stacks):
            path = _path(classify.outside_the_model(stack))
            self._paths.update(path[:depth] for depth in range(1, len(path) + 1))

    def depth(self, stack: Stack) -> int:
        path = _path(stack)
        return next((n for n in range(len(path), 0, -1) if path[:n] in self._paths), 0)


def helpers_in(stacks: Iterable[Stack], loop: Loop) -> frozenset[Function]:
    """Finds the functions that several callers share. Their time is their callers'."""
    ways: defaultdict[Function, set[Path]] = defaultdict(set)
    for stack in set(stacks):
        callers: dict[Function, None] = {}
        for frame in stack[max(loop.depth(stack), classify.worker_depth(stack)) :]:
            if classify.origin(frame) in (Origin.RUNTIME, Origin.LIBRARY):
                # What a library calls back, such as a layer or a dataset, answers for itself.
                is_passed = classify.is_a_wrapper(frame) and "_call_impl" not in frame.function
                callers = callers if is_passed else {}
            elif not classify.is_anonymous(frame) and classify.function_of(frame) not in callers:
                ways[classify.function_of(frame)].add(tuple(callers))
                callers[classify.function_of(frame)] = None
    return frozenset(function for function, its in ways.items() if len(its) > 1)


class Profile:
    basis: Basis
    # Whose time it is, for the wording.
    subject = "Training"

    def __init__(self, stored: Samples, rank: int) -> None:
        self.stored, self.settings, self.rank = stored, stored.settings, rank
        self.loop = Loop([classify.without_ours(stored.loop)])
        self.samples: list[Sample] = []
        self.blocks: list[Block] = []
        self.other_threads: dict[str, list[Sample]] = {}
        self.workers = [s for each in stored.workers for *_, its in threads_of(each) for s in its]
        # How many samples were taken, and the share of the steps that were long.
        self.count, self.long_share = 0, 0.0
        self.trace: TraceAtSamples | None = None

    @cached_property
    def helpers(self) -> frozenset[Function]:
        threads = [self.samples, self.workers, *self.other_threads.values()]
        return helpers_in((sample.stack for thread in threads for sample in thread), self.loop)

    @property
    def steps(self) -> float:
        return sum(block.steps for block in self.blocks)

    @cached_property
    def us(self) -> float:
        return total_us(self.samples)

    @property
    def on_a_device(self) -> bool:
        return self.settings.device != "CPU" or self.traced_the_device

    @property
    def traced_the_device(self) -> bool:
        return self.trace is not None and self.trace.device_busy_us is not None

    @property
    def usable_cores(self) -> float:
        return min(self.settings.cores, self.settings.quota_cores or self.settings.cores)

    @property
    def has_too_many_threads(self) -> bool:
        threads = self.settings.torch_threads
        return threads > 1 and threads * self.settings.local_ranks > ceil(self.usable_cores)

    def doing(self, *activities: Activity) -> list[Sample]:
        return [sample for sample in self.samples if sample.activity in activities]

    def count_of(self, samples: Iterable[Sample]) -> float:
        return self.count * total_us(samples) / (self.us or 1)

    @property
    def plain_period(self) -> SampledSteps:
        """Gives the longest period that was sampled."""
        return max(self.stored.periods, key=lambda period: period.end_ns - period.start_ns)

    @cached_property
    def others_by_time(self) -> dict[int, list[Sample]]:
        found = defaultdict(list)
        for samples in self.other_threads.values():
            for sample in samples:
                found[sample.time_ns].append(sample)
        return dict(found)

    def _mark_waits_for_requests(self) -> None:
        """Applies where the step is a server's handler."""
        if not self.doing(*TRAINS):
            for sample in self.doing(Activity.OTHER):
                if classify.listens(sample.stack):
                    sample.activity = Activity.WAITING_FOR_REQUESTS

    def _mark_interruptions(self) -> None:
        collections = sorted(self.stored.collections_ns)
        starts = [start for start, _ in collections]
        for sample in self.samples:
            index = bisect_right(starts, sample.time_ns) - 1
            # Another thread's collection does not stop an operator.
            collects = index >= 0 and sample.time_ns < collections[index][1]
            if collects and sample.state is not ThreadState.NATIVE:
                sample.activity = Activity.GARBAGE_COLLECTION
            elif sample.state is ThreadState.WAITING_FOR_GIL:
                sample.activity = Activity.WAITING_FOR_GIL


# A long step also outlasts the usual ones by this many samples.
_SEVERAL = 3


class WindowProfile(Profile):
    """The stack samples of one rank's window, in blocks of whole steps."""

    basis = Basis.WINDOW_SAMPLES

    def __init__(self, stored: Samples, rank: int = 0) -> None:
        super().__init__(stored, rank)
        threads = list(threads_of(stored.job))
        self.other_threads = {name: samples for name, main, samples in threads if not main}
        everything = [sample for _, main, samples in threads if main for sample in samples]
        for period in stored.periods:
            self._take_whole_steps(period, everything)
        self.samples = [s for s in self.samples if s.activity is not Activity.PROFILER]
        self.lone_collection_ns = self._leave_out_a_lone_collection()
        self._remove_the_profilers_cost()
        self._time_the_blocks(self._find_long_steps())
        self._mark_interruptions()
        self._mark_waits_for_requests()

    def _take_whole_steps(self, period: SampledSteps, everything: list[Sample]) -> None:
        samples = [s for s in everything if period.start_ns <= s.time_ns <= period.end_ns]
        if not samples:
            return
        # The traced period begins and ends with a step. The other begins and ends in one.
        first, last = period.first_step + (not period.traced), samples[-1].step
        lengths = Counter(sample.step for sample in samples)
        usual = median(lengths.values())
        if lengths[first - 1] > 2 * usual + _SEVERAL:
            first -= 1
        if not period.traced and lengths[last] <= 2 * usual + _SEVERAL:
            last -= 1
        elif period.traced and last > first and period.steps is not None:
            cut_short = lengths[first + period.steps] <= 2 * usual + _SEVERAL
            last = first + period.steps - cut_short
        if last >= first and (kept := [s for s in samples if first <= s.step <= last]):
            for sample in kept:
                sample.traced, sample.rank = period.traced, self.rank
            self.samples += kept
            for steps in np.array_split(np.arange(first, last + 1), STRETCHES)[: last - first + 1]:
                for sample in (each for each in kept if steps[0] <= each.step <= steps[-1]):
                    sample.blocks = {len(self.blocks): 1}
                no_core = no_core_share(period.cpu)
                self.blocks.append(Block(int(steps[0]), len(steps), 0, no_core, period.traced))

    def _leave_out_a_lone_collection(self) -> int:
        """Leaves out a single full collection, which a window can itself set off.

        Returns that one's length.
        """
        lengths = {(start, end): end - start for start, end in self.stored.collections_ns}
        start, end = max(lengths, key=lengths.__getitem__, default=(0, 0))
        rest = [sample for sample in self.samples if not start <= sample.time_ns < end]
        alike = sum(3 * length > end - start for length in lengths.values())
        if alike > 1 or len(self.samples) - len(rest) <= _SEVERAL:
            return 0
        self.samples = rest
        return end - start

    def _remove_the_profilers_cost(self) -> None:
        # It slows operators and little else. The plain steps show by how much.
        means = []
        for traced in (True, False):
            ours = [s for s in self.samples if s.traced is traced]
            by_step = _by_step(s for s in ours if s.activity in classify.COMPUTE)
            steps = [by_step[n] for n in range(ours[0].step, ours[-1].step + 1)] if ours else [0]
            means.append(median(steps) or sum(steps) / len(steps))
        if 0 < means[1] < means[0]:
            for sample in self.samples:
                if sample.traced and sample.activity in classify.COMPUTE:
                    sample.us *= means[1] / means[0]

    def _time_the_blocks(self, long_steps: set[int]) -> None:
        lengths = _by_step(self.samples)
        for block in self.blocks:
            steps = range(block.first_step, block.first_step + int(block.steps))
            ordinary = [lengths[step] for step in steps if step not in long_steps]
            block.step_us = sum(ordinary) / (len(ordinary) or 1)
        for sample in self.samples:
            sample.is_long = sample.step in long_steps
        self.count, self.long_share = len(self.samples), len(long_steps) / (self.steps or 1)

    def _find_long_steps(self) -> set[int]:
        """Leaves out those that merely train more, as a longer batch or a second network does."""
        if not self.samples:
            return set()
        lengths, backward = _by_step(self.samples), _by_step(self.doing(Activity.BACKWARD))
        slack = _SEVERAL * median(sample.us for sample in self.samples)
        # Steps that are shorter than the period have no sample.
        empty = [0.0] * (int(self.steps) - len(lengths))
        usual = median([*lengths.values(), *empty])
        usual_backward = median([*(backward[step] for step in lengths), *empty])
        return {
            step
            for step, length in lengths.items()
            if length > LONG * usual + slack
            and backward[step] - usual_backward < (length - usual) / 5
        }


def _by_step(samples: Iterable[Sample]) -> defaultdict[int, float]:
    lengths: defaultdict[int, float] = defaultdict(float)
    for sample in samples:
        lengths[sample.step] += sample.us
    return lengths
