"""A rank's run log, and its samples as a profile with a block for each period."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import pairwise
from math import sqrt

from msgspec import structs

from stepscope import classify
from stepscope.analysis.model.digest import device_step
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.model.profile import Block, Profile, Sample, no_core_share, total_us
from stepscope.classify import Activity, Stack
from stepscope.store import samples as stored
from stepscope.store.run_log import COLLECTING, Header, Key, Period, RunLog, SampleKind
from stepscope.store.samples import CpuUse, Frame, Loader, Process, Samples, Settings, ThreadState
from stepscope.store.step_log import LONG

_UNKNOWN_SETTINGS = Settings("CPU", 1, 1, None, 1, {}, [], [])
_IN_STEPS = (SampleKind.ORDINARY_STEP, SampleKind.LONG_STEP)
_CLOCKS = {Activity.LOADER: "data_us", Activity.BACKWARD: "backward_us"}
# In standard errors. Beyond that, a clock has timed something else than the stacks show.
_PLAUSIBLE = 3


class RunTimeline:
    def __init__(self, log: RunLog, *, has_hung: bool = False) -> None:
        end, log = log.periods[-1].end, _before_the_stall(log) if has_hung else log
        log = replace(log, periods=_with_hindsight(log.periods))
        self.log, self.header, self.periods = log, log.header, log.periods
        self.device = device_step(log.periods)
        self.on_a_device = bool(log.header.settings and log.header.settings.device != "CPU")
        self.on_a_device |= self.device is not None
        self.lacks_the_device = self.on_a_device and self.device is None
        self.stalled_s = end - log.periods[-1].end

    @cached_property
    def profile(self) -> "RunProfile":
        return RunProfile(self)

    @cached_property
    def steps(self) -> int:
        return sum(period.steps for period in self.periods)

    @property
    def last_step_at(self) -> float:
        return max([self.header.first_step_at, *(p.last_step_at or 0 for p in self.periods)])

    def within(self, first_step: float, end_step: float) -> list[int]:
        """Picks the periods that lie within those steps, or else those that overlap them."""

        def share(period: Period) -> float:
            end = min(period.first_step + period.steps, end_step)
            if not period.steps:
                return first_step < period.first_step < end_step
            return (end - max(period.first_step, first_step)) / period.steps

        shares = list(map(share, self.periods))
        if any(each == 1 and p.steps for each, p in zip(shares, self.periods, strict=True)):
            return [index for index, each in enumerate(shares) if each == 1]
        return [index for index, each in enumerate(shares) if each > 0]

    def periods_of(self, first_step: float, end_step: float) -> list[Period]:
        return [self.periods[index] for index in self.within(first_step, end_step)]


class RunProfile(Profile):
    basis = Basis.RUN_SAMPLES

    def __init__(self, timeline: RunTimeline) -> None:
        periods, header = timeline.periods, timeline.header
        super().__init__(_facts(periods, header), header.rank)
        self.timeline, self.blocks = timeline, list(map(_block, periods))
        if timeline.on_a_device and self.settings.device == "CPU":
            self.settings = replace(self.settings, device="device")
        by_block: defaultdict[Key, defaultdict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        for index, period in enumerate(periods):
            for node, kind, state, us in period.samples:
                by_block[node, kind, state][index] += us
        stacks, by_weight = (
            timeline.log.stacks,
            sorted(by_block, key=lambda k: sum(by_block[k].values())),
        )
        in_steps = [stacks[key[0]] for key in by_weight if key[1] in _IN_STEPS]
        whole = _rejoined(in_steps, header.loop)
        self.by_key = {
            key: self._sample(key, whole.get(stacks[key[0]], stacks[key[0]]), times)
            for key, times in by_block.items()
        }
        self._mark_waits_for_a_start()
        ordinary, long = self.of_kind(SampleKind.ORDINARY_STEP), self.of_kind(SampleKind.LONG_STEP)
        self.samples = ordinary + long
        sampled_us = total_us(self.samples + self.of_kind(SampleKind.START_UP))
        each_us = sampled_us / (sum(period.sample_count for period in periods) or 1)
        self.count = round(total_us(self.samples) / (each_us or 1))
        self.long_share = sum(period.long_steps for period in periods) / (self.steps or 1)
        self._fit_to_the_clocks(ordinary, long, each_us)
        self.workers = self.of_kind(SampleKind.WORKER)
        # The workers were sampled for only a part of the time, and stand for all of it.
        count = sum(each.num_workers for each in self.stored.loaders)
        _scale(self.workers, count * self.plain_period.end_ns / 1000)
        self.other_threads = {"that holds it": self.of_kind(SampleKind.GIL_HOLDER)}
        self._mark_waits_for_requests()

    def of_kind(self, kind: SampleKind) -> list[Sample]:
        return [sample for key, sample in self.by_key.items() if key[1] == kind]

    def _mark_waits_for_a_start(self) -> None:
        # They share their stack with other waits for a batch, and lie in the long steps first.
        left_us = defaultdict[int, float](float)
        for wait in (wait for period in self.timeline.periods for wait in period.waits):
            left_us[wait.node] += wait.us if wait.kind == "workers" else 0
        for kind in (
            (SampleKind.START_UP, SampleKind.LONG_STEP, SampleKind.ORDINARY_STEP)
            if any(left_us.values())
            else ()
        ):
            for (node, its_kind, state), sample in self.by_key.items():
                if its_kind == kind and state == ThreadState.BLOCKED:
                    sample.waits_for_a_start = 2 * left_us[node] > sample.us
                    left_us[node] -= sample.us

    def _sample(self, key: Key, stack: Stack, times: dict[int, float]) -> Sample:
        activity, state, us = classify.activity(stack), key[2], sum(times.values())
        if activity is Activity.COMPILATION:
            state = ThreadState.PYTHON if state == COLLECTING else state
        elif state == COLLECTING:
            activity, state = Activity.GARBAGE_COLLECTION, ThreadState.PYTHON
        elif state == ThreadState.WAITING_FOR_GIL:
            activity = Activity.WAITING_FOR_GIL
        sample = Sample(classify.without_ours(stack), ThreadState(state), activity, 0, 0, us)
        sample.is_long, sample.rank = key[1] == SampleKind.LONG_STEP, self.rank
        sample.blocks = {block: time / (us or 1) for block, time in times.items()}
        return sample

    def _fit_to_the_clocks(
        self, ordinary: list[Sample], long: list[Sample], each_us: float
    ) -> None:
        # The watch has timed the long steps and some phases exactly. Samples only divide those.
        periods, whole_us = self.timeline.periods, total_us(self.samples)

        def fit(samples: list[Sample], clock_us: float, rest: list[Sample]) -> None:
            sampled_us, both_us = total_us(samples), total_us(samples + rest)
            error_us = sqrt(max(clock_us, sampled_us) * each_us)
            is_plausible = abs(clock_us - sampled_us) < _PLAUSIBLE * error_us
            if is_plausible and sampled_us and 0 < clock_us < both_us:
                _scale(samples, clock_us)
                _scale(rest, both_us - clock_us)

        unfinished_us = 1e6 * max(periods[-1].end - self.timeline.last_step_at, 0)
        is_overdue = unfinished_us > 2 * max(block.step_us for block in self.blocks)
        long_us = sum(period.long_us for period in periods) + (unfinished_us if is_overdue else 0)
        fit(long, min(long_us, whole_us), ordinary)
        # On a device, the wall times are the device's and the phases are the host's.
        wall_us = sum(period.ordinary_us.get("wall_us", 0) for period in periods)
        rest, ordinary_us = ordinary, total_us(ordinary)
        for activity, name in _CLOCKS.items() if wall_us and not self.on_a_device else ():
            own = [each for each in rest if classify.activity(each.stack) is activity]
            rest = [each for each in rest if classify.activity(each.stack) is not activity]
            share = sum(period.ordinary_us.get(name, 0) for period in periods) / wall_us
            fit(own, share * ordinary_us, rest)


def _with_hindsight(periods: list[Period]) -> list[Period]:
    # The watch takes the first steps of a slower pace for long ones, as it cannot see ahead.
    paces = [(index, _block(p).step_us) for index, p in enumerate(periods) if p.ordinary_steps]
    found = list(periods)
    for (first, before_us), (end, after_us) in pairwise(paces):
        for index in range(first, end) if after_us > LONG * before_us else ():
            if 0 < periods[index].long_us < LONG * after_us * periods[index].long_steps:
                found[index] = _as_ordinary(periods[index])
    return found


def _as_ordinary(period: Period) -> Period:
    long, ordinary = int(SampleKind.LONG_STEP), int(SampleKind.ORDINARY_STEP)
    wall_us = period.ordinary_us.get("wall_us", 0)
    factor = 1 + period.long_us / (wall_us or 1)
    return structs.replace(
        period,
        long_steps=0,
        long_us=0,
        ordinary_steps=period.ordinary_steps + period.long_steps,
        ordinary_us={name: round(factor * us) for name, us in period.ordinary_us.items()}
        | {"wall_us": wall_us + period.long_us},
        samples=[
            (n, ordinary if kind == long else kind, *rest) for n, kind, *rest in period.samples
        ],
    )


def _rejoined(stacks: Sequence[Stack], loop: Sequence[Frame]) -> dict[Stack, Stack]:
    """Gives its usual callers to a generator that was read as it yielded, and so had none.

    The stacks with the most time come last.
    """
    roots = {classify.function_of(stack[0]) for stack in stacks if stack}
    roots -= set(map(classify.function_of, loop[:1]))
    callers = {
        function: stack[:depth]
        for stack in (stacks if roots else ())
        for depth, frame in enumerate(stack)
        if depth and (function := classify.function_of(frame)) in roots
    }
    return {
        stack: callers[root] + stack
        for stack in stacks
        if stack and (root := classify.function_of(stack[0])) in callers
    }


def _scale(samples: list[Sample], us: float) -> None:
    factor = us / (total_us(samples) or 1)
    for sample in samples:
        sample.us *= factor


def _block(period: Period) -> Block:
    step_us = period.ordinary_us.get("wall_us", 0) / (period.ordinary_steps or 1)
    return Block(period.first_step, period.steps, step_us, no_core_share(period.cpu))


def cpu_use_in(periods: Sequence[Period]) -> CpuUse:
    used = [period.cpu for period in periods if period.cpu]
    process, *rest = (
        None if None in (each := [getattr(cpu, name) for cpu in used]) else sum(each)
        for name in (field.name for field in fields(CpuUse))
    )
    return CpuUse(process or 0, *rest)


def _facts(periods: Sequence[Period], header: Header) -> Samples:
    length_ns = max(int(1e9 * sum(period.end - period.start for period in periods)), 1)
    workers = max((period.workers for period in periods), default=0)
    return Samples(
        version=stored.VERSION,
        job=Process(0),
        loop=header.loop,
        periods=[stored.SampledSteps(False, 0, length_ns, 0, None, cpu_use_in(periods))],
        collections_ns=[],
        workers=[],
        loaders=[Loader("", workers, None, True, False)] if workers else [],
        settings=header.settings or _UNKNOWN_SETTINGS,
    )


def _before_the_stall(log: RunLog) -> RunLog:
    """Ends the log at its last step. The stall has the most of the last period's long samples."""
    stepping = [index for index, period in enumerate(log.periods) if period.last_step_at]
    *earlier, last = log.periods[: max(stepping, default=0) + 1]
    end = max(last.last_step_at or log.header.first_step_at, last.start)
    left_us, samples = int(1e6 * (last.end - end)), []
    for node, kind, state, us in sorted(last.samples, key=lambda sample: -sample[3]):
        taken_us = min(us, left_us) if kind == SampleKind.LONG_STEP else 0
        left_us -= taken_us
        if us > taken_us:
            samples.append((node, kind, state, us - taken_us))
    return replace(log, periods=[*earlier, structs.replace(last, end=end, samples=samples)])
