"""A rank's run log, with each sample given to a part of the wall time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from msgspec import structs

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.metrics.pause_finder import Pause, PauseFinder, only_waits
from stepscope.analysis.model.device_step import device_step
from stepscope.analysis.model.profile import (
    Loop,
    Sample,
    helpers_in,
    total_us,
)
from stepscope.analysis.model.run_parts import (
    COMPILATION,
    IDLE,
    OTHER_ROLES,
    PROFILING,
    STALLED,
    START_UP,
    TRAINING,
)
from stepscope.classify import Activity, Function, Stack
from stepscope.store.run_log import (
    COLLECTING,
    Key,
    Kind,
    Period,
    RunLog,
    quantile_us,
)
from stepscope.store.samples import State

# Of the long steps' time: what lies outside this is not put down to the chance of sampling.
_PLAUSIBLE = (0.5, 2.0)
# What long steps add counts as training, up to this share of the run.
LONG_STEPS_SHARE = 0.1


class RunTimeline:
    def __init__(
        self, log: RunLog, *, has_hung: bool = False, role_waits: frozenset[Stack] = frozenset()
    ) -> None:
        """`role_waits` has the stacks in which it waits for another role."""
        self.role_waits = role_waits
        end, log = log.periods[-1].end, _before_the_stall(log) if has_hung else log
        self.log, self.header, self.periods = log, log.header, log.periods
        self.device = device_step(log.periods)
        self.on_a_device = bool(log.header.settings and log.header.settings.device != "CPU")
        self.on_a_device |= self.device is not None
        self.lacks_the_device = self.on_a_device and self.device is None
        self.stalled_s = end - log.periods[-1].end
        totals: defaultdict[Key, float] = defaultdict(float)
        for period in log.periods:
            for node, kind, state, us in period.samples:
                totals[node, kind, state] += us
        # One for each key, with its time in the whole run.
        self.samples = {key: self._sample(key, us) for key, us in totals.items()}
        ordinary = self.of_kind(Kind.ORDINARY_STEP)
        self.loop = Loop([classify.without_ours(log.header.loop)])
        self.loop.add(
            s.stack
            for s in ordinary + self.of_kind(Kind.LONG_STEP)
            if s.activity in (Activity.BACKWARD, Activity.OPTIMIZER)
        )
        self.pauses = self._find_pauses()
        paused = {sample: pause.name for pause in self.pauses for sample in pause.samples}
        self.part = {
            key: IDLE
            if _is_idle(sample)
            else OTHER_ROLES
            if self._waits_for_a_role(sample)
            else paused.get(sample) or _part(key[1], sample.activity)
            for key, sample in self.samples.items()
            if key[1] <= Kind.LONG_STEP
        }
        self.loop.add(s.stack for s in ordinary if s.activity is Activity.MODEL and s not in paused)

    def _waits_for_a_role(self, sample: Sample) -> bool:
        is_in_a_step = bool(self.role_waits) and sample.step != Kind.START_UP
        return is_in_a_step and classify.in_its_own_process(sample.stack) in self.role_waits

    def of_kind(self, kind: Kind) -> list[Sample]:
        return [sample for key, sample in self.samples.items() if key[1] == kind]

    @cached_property
    def steps(self) -> int:
        return sum(period.steps for period in self.periods)

    @property
    def last_step_at(self) -> float:
        return max([self.header.first_step_at, *(p.last_step_at or 0 for p in self.periods)])

    def within(self, periods: Iterable[Period]) -> dict[Key, Sample]:
        """Gives the samples of those periods, with their time there."""
        totals: defaultdict[Key, float] = defaultdict(float)
        for period in periods:
            for node, kind, state, us in period.samples:
                totals[node, kind, state] += us
        return {key: replace(self.samples[key], us=us) for key, us in totals.items()}

    @cached_property
    def helpers(self) -> frozenset[Function]:
        return helpers_in((sample.stack for sample in self.samples.values()), self.loop)

    @cached_property
    def long_step_excess(self) -> list[tuple[list[Sample], float]]:
        """Gives the samples of each activity that makes steps long, and the seconds it adds."""
        count = sum(period.long_steps for period in self.periods)
        ordinary_steps = sum(period.ordinary_steps for period in self.periods)
        training = [s for key, s in self.samples.items() if self.part.get(key) == TRAINING]
        found, left_s = [], self.seconds_by_part[TRAINING]
        for samples in grouped(training, lambda sample: sample.activity).values():
            long = [sample for sample in samples if sample.step == Kind.LONG_STEP]
            if self.on_a_device:
                samples, long = self._without_waits(samples), self._without_waits(long)
            usual_us = (total_us(samples) - total_us(long)) / max(ordinary_steps, 1)
            lost_s = min((total_us(long) - count * usual_us) / 1e6, left_s)
            if count and lost_s >= LONG_STEPS_SHARE * sum(self.seconds_by_part.values()) > 0:
                found.append((long, lost_s))
                left_s -= lost_s
        return found

    @staticmethod
    def _without_waits(samples: list[Sample]) -> list[Sample]:
        by_stack = grouped(samples, lambda sample: sample.stack).values()
        return [sample for same in by_stack if not only_waits(same) for sample in same]

    @cached_property
    def seconds_by_part(self) -> dict[str, float]:
        """Long steps are timed exactly, so the samples only share out their time."""
        header, end = self.header, self.periods[-1].end
        exact_long_s = sum(period.long_us for period in self.periods) / 1e6
        exact_long_s += max(end - self.last_step_at, 0)
        sampled_s = {kind: total_us(self.of_kind(kind)) / 1e6 for kind in Kind}
        usual_us = quantile_us((period.histogram for period in self.periods), 0.5) or 0
        scale = exact_long_s / (sampled_s[Kind.LONG_STEP] or 1)
        is_exact = usual_us < 1e6 and _PLAUSIBLE[0] < scale < _PLAUSIBLE[1]
        seconds: defaultdict[str, float] = defaultdict(float)
        for key, part in self.part.items():
            factor = scale if is_exact and key[1] == Kind.LONG_STEP else 1
            seconds[part] += factor * self.samples[key].us / 1e6
        in_start_up = sum(
            self.samples[key].us / 1e6
            for key, part in self.part.items()
            if key[1] == Kind.START_UP and part != START_UP
        )
        seconds[START_UP] = max(header.first_step_at - header.started - in_start_up, 0)
        seconds[TRAINING] = 0
        seconds[TRAINING] = max(end - header.started - sum(seconds.values()), 0)
        whole = (end - header.started) / (sum(seconds.values()) or 1)
        stalled = {STALLED: self.stalled_s} if self.stalled_s else {}
        return {part: whole * each for part, each in seconds.items()} | stalled

    def count(self, pause: Pause) -> int:
        """Tells how often the pause came."""
        if pause.in_every_step:
            return self.steps + 1
        counts: defaultdict[object, float] = defaultdict(float)
        for period in self.periods:
            for node, count in (period.line_calls if pause.lines else period.calls).items():
                for frame in self.log.stacks[node][-1:]:
                    counts[frame if pause.lines else classify.function_of(frame)] += count
        function = pause.function and classify.function_of(pause.function)
        keys: list[object] = [*pause.lines] or [function]
        return max([1, *(round(counts[key]) for key in keys)])

    def _sample(self, key: Key, us: float) -> Sample:
        stack, state = self.log.stacks[key[0]], key[2]
        activity = classify.activity(stack)
        if activity is Activity.COMPILATION:
            state = State.PYTHON if state == COLLECTING else state
        elif state == COLLECTING:
            activity, state = Activity.GARBAGE_COLLECTION, State.PYTHON
        elif state == State.WAITING_FOR_GIL:
            activity = Activity.WAITING_FOR_GIL
        return Sample(classify.without_ours(stack), State(state), activity, 0, key[1], us)

    def _find_pauses(self) -> list[Pause]:
        beside = [
            sample
            for key, sample in self.samples.items()
            if key[1] <= Kind.LONG_STEP
            and sample.activity not in (Activity.COMPILATION, Activity.PROFILER)
            and not (self._waits_for_a_role(sample) or _is_idle(sample))
        ]
        training_us = total_us(
            s for s in beside if s.activity in (Activity.BACKWARD, Activity.OPTIMIZER)
        )
        if self.device is not None:  # There the samples lie wherever the host waits.
            training_us = max(training_us, self.steps * self.device.us("backward", "optimizer"))
        return PauseFinder(self.header, self.loop, self.on_a_device).find(beside, training_us)


def _before_the_stall(log: RunLog) -> RunLog:
    """Ends the log at its last step. The stall has the most of the last period's long samples."""
    stepping = [index for index, period in enumerate(log.periods) if period.last_step_at]
    *earlier, last = log.periods[: max(stepping, default=0) + 1]
    end = max(last.last_step_at or log.header.first_step_at, last.start)
    left_us, samples = int(1e6 * (last.end - end)), []
    for node, kind, state, us in sorted(last.samples, key=lambda sample: -sample[3]):
        taken_us = min(us, left_us) * (kind == Kind.LONG_STEP)
        left_us -= taken_us
        samples += [(node, kind, state, us - taken_us)] * (us > taken_us)
    return replace(log, periods=[*earlier, structs.replace(last, end=end, samples=samples)])


def _part(kind: int, activity: Activity) -> str:
    if activity is Activity.COMPILATION:
        return COMPILATION
    if kind == Kind.START_UP:
        return START_UP
    return PROFILING if activity is Activity.PROFILER else TRAINING


def _is_idle(sample: Sample) -> bool:
    return classify.is_idle(sample.stack) or classify.is_in_a_debugger(sample.stack)
