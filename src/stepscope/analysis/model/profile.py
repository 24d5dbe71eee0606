"""One rank's stack samples, sorted by what they were doing and weighed as time in a mean step."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity, Origin, Stack
from stepscope.store.samples import Frame, Period, Process, Samples, State

EVALUATES = re.compile(r"(^|[._])(eval|evaluate|evaluation|validate|validation|valid|val)($|_)")
_SAVES = re.compile(
    r"torch\.serialization:|torch\.distributed\.checkpoint|safetensors|.*save_pretrained$"
    r"|.*(save|dump|write)_(checkpoint|ckpt|model)"
)
# A step is long when it takes this many times the median, and several samples more.
_LONG = 1.5
_SEVERAL = 3
_MOSTLY = 0.85
Path = tuple[tuple[str, str], ...]


@dataclass(eq=False)
class Sample:
    stack: Stack
    state: State
    activity: Activity
    time_ns: int
    step: int
    # In the training thread: its part of a mean step. Elsewhere: the time that it stands for.
    us: float
    traced: bool = False

    @property
    def runs(self) -> bool:
        return self.state in (State.PYTHON, State.NATIVE)


def total_us(samples: Iterable[Sample]) -> float:
    return sum(sample.us for sample in samples)


def share_in(samples: Sequence[Sample], *states: State) -> float:
    return total_us(s for s in samples if s.state in states) / (total_us(samples) or 1)


def saves(stack: Stack) -> bool:
    return any(_SAVES.match(f"{f.module}:{f.function}") and "load" not in f.function for f in stack)


def threads_of(process: Process) -> Iterator[tuple[str, bool, list[Sample]]]:
    """The name of each, whether it is the main one, and its samples."""
    whole = [tuple(process.frames[index] for index in stack) for stack in process.stacks]
    activities = list(map(code.activity, whole))
    stacks = list(map(without_ours, whole))
    steps = process.step or [0] * len(process.time_ns)
    for thread in process.threads:
        rows = zip(thread.sample, thread.stack, map(State, thread.state), strict=True)
        samples = [
            Sample(
                stacks[n], state, activities[n], process.time_ns[i], steps[i], process.weight_us[i]
            )
            for i, n, state in rows
        ]
        yield thread.name, thread.main, samples


def without_ours(stack: Iterable[Frame]) -> Stack:
    return tuple(frame for frame in stack if code.package(frame) != "stepscope")


def _path(stack: Stack) -> Path:
    return tuple(map(code.function_of, stack))


class Loop:
    """The calls that contain the training itself."""

    def __init__(self, stacks: Iterable[Stack] = ()) -> None:
        self._paths: set[Path] = set()
        self.add(stacks)

    def add(self, stacks: Iterable[Stack]) -> None:
        for stack in set(stacks):
            path = _path(outside_the_model(stack))
            self._paths.update(path[:depth] for depth in range(1, len(path) + 1))

    def depth(self, stack: Stack) -> int:
        path = _path(stack)
        return next((n for n in range(len(path), 0, -1) if path[:n] in self._paths), 0)


class Profile:
    # What `Sample.us` and `step_us` are the time in.
    each = "a step"

    def __init__(self, stored: Samples) -> None:
        self.stored, self.settings = stored, stored.settings
        threads = list(threads_of(stored.job))
        self.other_threads = {name: samples for name, main, samples in threads if not main}
        self.workers = [
            s for worker in stored.workers for *_, all_ in threads_of(worker) for s in all_
        ]
        everything = [sample for _, main, samples in threads if main for sample in samples]
        self.samples: list[Sample] = []
        self.steps = 0
        for period in stored.periods:
            self._take_whole_steps(period, everything)
        self.samples = [s for s in self.samples if s.activity is not Activity.PROFILER]
        self.lone_collection_ns = self._leave_out_a_lone_collection()
        self._remove_the_profilers_cost()
        self._long_steps = self._find_long_steps()
        for sample in self.samples:
            sample.us /= self.steps
        self.step_us = total_us(self.samples)
        self.count = len(self.samples)
        self._loop = Loop([without_ours(stored.loop)])
        self._loop.add(s.stack for s in self.doing(Activity.BACKWARD, Activity.OPTIMIZER))
        self._mark_evaluation()
        self._loop.add(s.stack for s in self.doing(Activity.MODEL))
        self._mark_interruptions()
        self._mark_waits_for_requests()

    def doing(self, *activities: Activity) -> list[Sample]:
        return [sample for sample in self.samples if sample.activity in activities]

    @property
    def plain_period(self) -> Period:
        """The longest."""
        return max(self.stored.periods, key=lambda period: period.end_ns - period.start_ns)

    def loop_depth(self, stack: Stack) -> int:
        """How many of its frames are the training loop, which contains everything."""
        return self._loop.depth(stack)

    def pauses(self, samples: Sequence[Sample]) -> int:
        """In how many steps they lie, if those are long ones and few. Otherwise 0."""
        long = [sample for sample in samples if sample.step in self._long_steps]
        return len({s.step for s in long}) if total_us(long) >= _MOSTLY * total_us(samples) else 0

    @cached_property
    def others_by_time(self) -> dict[int, list[Sample]]:
        found = defaultdict(list)
        for samples in self.other_threads.values():
            for sample in samples:
                found[sample.time_ns].append(sample)
        return dict(found)

    def _take_whole_steps(self, period: Period, everything: list[Sample]) -> None:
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
                sample.traced = period.traced
            self.samples += kept
            self.steps += last - first + 1

    def _leave_out_a_lone_collection(self) -> int:
        """A full one is rare, and what a window allocates can set it off. Returns its length."""
        lengths = {(start, end): end - start for start, end in self.stored.collections_ns}
        start, end = max(lengths, key=lengths.__getitem__, default=(0, 0))
        rest = [sample for sample in self.samples if not start <= sample.time_ns < end]
        alike = sum(3 * length > end - start for length in lengths.values())
        if alike > 1 or len(self.samples) - len(rest) <= _SEVERAL:
            return 0
        self.samples = rest
        return end - start

    def _remove_the_profilers_cost(self) -> None:
        """It slows operators and little else. The plain steps show by how much."""
        means = []
        for traced in (True, False):
            ours = [s for s in self.samples if s.traced is traced]
            by_step = _by_step(s for s in ours if s.activity in code.COMPUTE)
            steps = [by_step[n] for n in range(ours[0].step, ours[-1].step + 1)] if ours else [0]
            means.append(median(steps) or sum(steps) / len(steps))
        if 0 < means[1] < means[0]:
            for sample in self.samples:
                if sample.traced and sample.activity in code.COMPUTE:
                    sample.us *= means[1] / means[0]

    def _find_long_steps(self) -> set[int]:
        """Not those that merely train more, as a longer batch or a second network does."""
        if not self.samples:
            return set()
        lengths, backward = _by_step(self.samples), _by_step(self.doing(Activity.BACKWARD))
        slack = _SEVERAL * median(sample.us for sample in self.samples)
        # Steps that are shorter than the period have no sample.
        empty = [0.0] * (self.steps - len(lengths))
        usual = median([*lengths.values(), *empty])
        usual_backward = median([*(backward[step] for step in lengths), *empty])
        return {
            step
            for step, length in lengths.items()
            if length > _LONG * usual + slack
            and backward[step] - usual_backward < (length - usual) / 5
        }

    def _mark_evaluation(self) -> None:
        """A call from the loop that runs the model, and is named so or comes only now and then."""
        by_call = defaultdict(list)
        for sample in self.samples:
            depth = self.loop_depth(sample.stack)
            by_call[sample.stack[:depth][-1:], _path(sample.stack[: depth + 1])].append(sample)
        for samples in by_call.values():
            model = [sample for sample in samples if sample.activity is Activity.MODEL]
            if model and (self.pauses(model) or all(map(self._named_evaluation, model))):
                for sample in samples:
                    if sample.activity is not Activity.COMPILATION and not saves(sample.stack):
                        sample.activity = Activity.EVALUATION

    def _named_evaluation(self, sample: Sample) -> bool:
        calls = outside_the_model(sample.stack)[self.loop_depth(sample.stack) :]
        return any(
            EVALUATES.search(frame.function) and code.origin(frame) is not Origin.RUNTIME
            for frame in calls
        )

    def _mark_waits_for_requests(self) -> None:
        """Where the step is a server's handler."""
        if not self.doing(Activity.BACKWARD, Activity.OPTIMIZER):
            for sample in self.doing(Activity.OTHER):
                if code.listens(sample.stack):
                    sample.activity = Activity.WAITING_FOR_REQUESTS

    def _mark_interruptions(self) -> None:
        collections = sorted(self.stored.collections_ns)
        starts = [start for start, _ in collections]
        for sample in self.samples:
            index = bisect_right(starts, sample.time_ns) - 1
            # Another thread's collection does not stop an operator.
            collects = index >= 0 and sample.time_ns < collections[index][1]
            if collects and sample.state is not State.NATIVE:
                sample.activity = Activity.GARBAGE_COLLECTION
            elif sample.state is State.WAITING_FOR_GIL:
                sample.activity = Activity.WAITING_FOR_GIL


def _by_step(samples: Iterable[Sample]) -> defaultdict[int, float]:
    lengths: defaultdict[int, float] = defaultdict(float)
    for sample in samples:
        lengths[sample.step] += sample.us
    return lengths


def up_to_the_model(sample: Sample) -> Sample:
    if sample.activity not in (Activity.MODEL, Activity.EVALUATION):
        return sample
    return replace(sample, stack=outside_the_model(sample.stack))


def outside_the_model(stack: Stack) -> Stack:
    """Up to the call of the model, of backward or of the optimizer."""
    depth = len(stack)
    while depth and code.activity(stack[:depth]) in code.COMPUTE:
        depth -= 1
    return stack[:depth]
