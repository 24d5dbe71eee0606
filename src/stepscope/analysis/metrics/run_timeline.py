"""A rank's run log, with each sample given to a part of the wall time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.device_step import device_step
from stepscope.analysis.model.profile import (
    Loop,
    Sample,
    helpers_in,
    may_wait_for_the_device,
    runs_the_model_again,
    total_us,
)
from stepscope.classify import Activity, Function, Origin, Purpose, Stack
from stepscope.store.run_log import (
    COLLECTING,
    InferenceLoop,
    Key,
    Kind,
    Period,
    RunLog,
    quantile_us,
)
from stepscope.store.samples import Frame, State

START_UP, COMPILATION, TRAINING, PROFILING = "start-up", "compilation", "training", "profiling"
STALLED, OTHER_ROLES = "stalled", "waiting for other roles"
_NEARBY_LINES = 4
_SHORTEST_SITE_US = 400_000
# A function sets steps apart when this much of its time lies in long steps.
_MOSTLY = 0.75
# Forward takes about half as long as backward. A call that takes this many times as long is more.
_BEYOND_FORWARD = 8
_NOT_A_PAUSE = (
    Activity.LOADER,
    Activity.BACKWARD,
    Activity.OPTIMIZER,
    Activity.GARBAGE_COLLECTION,
    Activity.WAITING_FOR_GIL,
)
# Of the long steps' time: what lies outside this is not put down to the chance of sampling.
_PLAUSIBLE = (0.5, 2.0)
_PAUSES = (Purpose.CHECKPOINT, Purpose.EVALUATION, Purpose.GENERATION)
_OF_REINFORCEMENT_LEARNING = (Purpose.GENERATION, Purpose.REWARD, Purpose.WEIGHT_TRANSFER)
_UPDATES = (Activity.BACKWARD, Activity.OPTIMIZER)
# What long steps add counts as training, up to this share of the run.
LONG_STEPS_SHARE = 0.1


@dataclass
class Pause:
    name: str
    # The call from the loop, and the function that it calls, if that is Python.
    caller: Frame | None
    function: Frame | None
    samples: list[Sample] = field(default_factory=list)
    in_every_step: bool = False
    # Of one that is known by its lines, and not by a function.
    lines: list[Frame] = field(default_factory=list)
    # Generation, reward or weight transfer, where that is known.
    purpose: Purpose | None = None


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
            key: OTHER_ROLES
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
        return [sample for same in by_stack if not _only_waits(same) for sample in same]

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
        """A sample's `step` is its Kind here."""
        beside = [
            sample
            for key, sample in self.samples.items()
            if key[1] <= Kind.LONG_STEP
            and sample.activity not in (Activity.COMPILATION, Activity.PROFILER)
            and not self._waits_for_a_role(sample)
        ]
        training_us = total_us(
            s for s in beside if s.activity in (Activity.BACKWARD, Activity.OPTIMIZER)
        )
        if self.device is not None:  # There the samples lie wherever the host waits.
            training_us = max(training_us, self.steps * self.device.us("backward", "optimizer"))
        in_the_model = [
            s for s in beside if s.activity is Activity.MODEL and s.step != Kind.START_UP
        ]
        found = self._phases_beside_training(beside, training_us)
        taken = {sample for pause in found for sample in pause.samples}
        generates = any(pause.purpose is Purpose.GENERATION for pause in found)
        beside = [sample for sample in beside if sample not in taken]
        sites = _sites_that_never_train(beside)
        calls = {stack: self._call(stack, sites) for stack in {sample.stack for sample in beside}}
        by_call = grouped(beside, lambda sample: _identity(*calls[sample.stack]))
        for samples in by_call.values():
            if not (stepping := [s for s in samples if s.step != Kind.START_UP]):
                continue
            caller, function = calls[max(stepping, key=lambda sample: sample.us).stack]
            runs_the_model = any(sample.activity is Activity.MODEL for sample in stepping)
            is_known = runs_the_model or (function is not None and _tells(function))
            if self.on_a_device and not is_known and _only_waits(stepping):
                continue
            every_step = _comes_in_every_step(stepping, function, training_us, in_the_model)
            if every_step is None and generates and _is_a_call_of_the_users(stepping, function):
                every_step = True
            if every_step is not None:
                by_line = function is None or self._is_in_the_loop(function)
                function = function and _the_users_part(function, stepping)
                pause = Pause(_name(caller, function), caller, function, stepping, every_step)
                pause.samples = stepping if function is None else samples
                pause.lines = [caller] if caller and by_line else []
                found.append(pause)
        return sorted(_joined(found), key=lambda pause: -total_us(pause.samples))

    def _phases_beside_training(self, samples: list[Sample], training_us: float) -> list[Pause]:
        """These are told by what the code does, and so alike in every step and in one of many."""
        trains = {frame for s in samples if s.activity in _UPDATES for frame in s.stack}
        trains.update(self.header.loop)
        loops = [each for each in self.header.inference_loops if not any(map(each.holds, trains))]
        phases = {s: self._phase(s, loops) for s in {sample.stack for sample in samples}}
        found = []
        for key, same in grouped(
            samples, lambda s: phases[s.stack] and phases[s.stack][:2]
        ).items():
            stepping = [sample for sample in same if sample.step != Kind.START_UP]
            if not key or not stepping:
                continue
            purpose, _, function = phases[max(stepping, key=lambda sample: sample.us).stack]
            every_step = 2 * total_us(s for s in stepping if s.step == Kind.LONG_STEP) < total_us(
                stepping
            )
            if purpose is None and not (every_step and total_us(stepping) > training_us):
                continue
            inline = self._is_in_the_loop(function)
            if purpose is Purpose.REWARD:
                function = _the_users_part(function, stepping)
            name = str(classify.place(function)) if inline else _name(None, function)
            lines = [function] * inline
            found.append(Pause(name, function, function, same, every_step, lines, purpose))
        return found

    def _phase(self, stack: Stack, loops: list[InferenceLoop]) -> Any:
        """Gives its purpose, what tells it from others, and its frame. Or else nothing."""
        calls = classify.outside_the_model(stack)
        if Purpose.EVALUATION in classify.purposes(calls[self.loop.depth(stack) :]):
            return ()
        for depth, frame in enumerate(calls):
            if (purpose := classify.purpose(frame)) in _OF_REINFORCEMENT_LEARNING:
                own = [
                    f
                    for f in calls[self.loop.depth(stack) : depth]
                    if classify.origin(f) is Origin.USER
                ]
                frame = own[-1] if own and purpose is Purpose.GENERATION else frame
                return purpose, classify.function_of(frame), frame
        for loop in sorted(loops, key=lambda each: not each.feeds_back):
            for frame in calls:
                is_its = classify.function_of(frame) == (loop.file, loop.function)
                if loop.holds(frame) or (is_its and not self._is_in_the_loop(frame)):
                    return Purpose.GENERATION if loop.feeds_back else None, loop, frame
        return ()

    def _is_in_the_loop(self, function: Frame) -> bool:
        return classify.function_of(function) in map(classify.function_of, self.header.loop)

    def _call(self, stack: Stack, sites: set[Stack]) -> tuple[Frame | None, Frame | None]:
        """Gives the loop's own line, and the outermost function below it with a telling name."""
        depth, outside = self.loop.depth(stack), classify.outside_the_model(stack)
        for length in range(1, depth):
            # The loop's own function, called from a line from which it only evaluates.
            if stack[:length] in sites and classify.origin(stack[length]) is Origin.USER:
                return stack[length - 1], stack[length]
        own = [frame for frame in stack[:depth] if classify.origin(frame) is not Origin.RUNTIME]
        below = [
            frame
            for frame in outside[depth:]
            if not classify.is_anonymous(frame) and not _only_wraps(frame)
        ]
        if classify.activity(stack) is Activity.LOADER and below and _is_torchs_loader(below[0]):
            below = []
        users = [frame for frame in below if classify.origin(frame) is Origin.USER]
        users = [frame for frame in users if not _iterates(frame)]
        # A framework may evaluate and save from one function, and call the user's code far below.
        telling = [frame for frame in below if _tells(frame)]
        first = [frame for frame in below if frame in users or frame in telling][:1]
        public = [f for f in below if not f.function.rpartition(".")[2].startswith("_")]
        return next(reversed(own), None), next(iter(first or public or below), None)


def _is_a_call_of_the_users(samples: list[Sample], function: Frame | None) -> bool:
    """Beside generation, such a call scores the samples or passes the weights on."""
    is_users = function is not None and classify.origin(function) is Origin.USER
    return is_users and not any(s.activity in (*classify.COMPUTE, Activity.LOADER) for s in samples)


def _only_waits(samples: list[Sample]) -> bool:
    """The host waits for a device in any operator, and in backward for the thread that does."""
    return may_wait_for_the_device(samples) or samples[0].activity is Activity.BACKWARD


def _iterates(frame: Frame) -> bool:
    return classify.purpose(frame) is Purpose.DATA


def _only_wraps(frame: Frame) -> bool:
    is_users = classify.origin(frame) is Origin.USER and not frame.function.endswith(".wrapper")
    is_users &= not frame.function.endswith("<lambda>")
    return (classify.is_a_wrapper(frame) and not is_users) or classify.package(
        frame
    ) == "contextlib"


def _is_torchs_loader(frame: Frame) -> bool:
    return frame.module.startswith("torch.utils.data")


def _tells(frame: Frame) -> bool:
    """Tells a library's own function for a pause."""
    return classify.origin(frame) is not Origin.RUNTIME and classify.purpose(frame) in _PAUSES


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


def _identity(caller: Frame | None, function: Frame | None) -> object:
    return caller if function is None else classify.function_of(function)


def _sites_that_never_train(samples: list[Sample]) -> set[Stack]:
    """Finds the beginnings of stacks that only long steps have, and that never train."""
    long_us: defaultdict[Stack, float] = defaultdict(float)
    trains = set[Stack]()
    for sample in samples:
        if sample.step != Kind.START_UP:
            updates = sample.activity in (Activity.BACKWARD, Activity.OPTIMIZER)
            for length in range(1, len(classify.outside_the_model(sample.stack))):
                long_us[sample.stack[:length]] += sample.us
                if updates or sample.step == Kind.ORDINARY_STEP:
                    trains.add(sample.stack[:length])
    return {site for site, us in long_us.items() if us > _SHORTEST_SITE_US} - trains


def _comes_in_every_step(
    samples: list[Sample], function: Frame | None, training_us: float, in_the_model: list[Sample]
) -> bool | None:
    """Judges one call from the loop, and gives None if it is no pause."""
    whole_us, named = total_us(samples), function is not None and _tells(function)
    in_long_steps = total_us(s for s in samples if s.step == Kind.LONG_STEP) / (whole_us or 1)
    others_us = total_us(s for s in samples if s.activity in _NOT_A_PAUSE)
    model_us = total_us(s for s in samples if s.activity is Activity.MODEL)
    if all(Purpose.CHECKPOINT in classify.purposes(sample.stack) for sample in samples):
        return in_long_steps < 1 - _MOSTLY
    if others_us > _MOSTLY * whole_us and not model_us and not named:
        return None
    if in_long_steps >= (0.5 if named else _MOSTLY):
        return False
    if function is None or whole_us < _BEYOND_FORWARD * training_us:
        return None
    model = [sample for sample in samples if sample.activity is Activity.MODEL]
    if not model:
        return None
    is_a_pause = (
        all(classify.has_no_gradients(sample.stack) for sample in samples)
        or any(Purpose.GENERATION in classify.purposes(sample.stack) for sample in model)
        or runs_the_model_again(model, in_the_model)
        # Beside the model it does more, and it is not the only call that runs one.
        or (model_us < whole_us / 2 and len(model) < len(in_the_model))
    )
    return True if is_a_pause else None


def _the_users_part(function: Frame, samples: list[Sample]) -> Frame:
    """Finds the user's function with most of a framework's pause, such as `validation_step`."""

    def outermost(sample: Sample) -> Frame | None:
        stack = classify.outside_the_model(sample.stack)
        names = list(map(classify.function_of, stack))
        below = (
            stack[names.index(classify.function_of(function)) :]
            if classify.function_of(function) in names
            else ()
        )
        own = (f for f in below if classify.origin(f) is Origin.USER and not _iterates(f))
        return next(own, None)

    parts = grouped(
        samples, lambda sample: (own := outermost(sample)) and classify.function_of(own)
    )
    largest = max(parts.values(), key=total_us)
    return (2 * total_us(largest) > total_us(samples) and outermost(largest[0])) or function


def _joined(pauses: list[Pause]) -> list[Pause]:
    """Joins pauses of one name, and neighbouring lines of the loop, which are one block of code."""
    kept: dict[str, Pause] = {}
    last: Pause | None = None
    for pause in sorted(
        pauses, key=lambda p: (p.caller.file, p.caller.line) if p.caller else ("", 0)
    ):
        into = kept.get(pause.name)
        if pause.function is None and pause.lines:
            near = last is not None and pause.lines[0].line - last.lines[-1].line <= _NEARBY_LINES
            same = last is not None and classify.function_of(last.lines[0]) == classify.function_of(
                pause.lines[0]
            )
            into = last if near and same else None
            last = into or pause
        if into is None:
            kept[pause.name] = pause
        else:
            into.samples += pause.samples
            into.lines += pause.lines
    return list(kept.values())


def _name(caller: Frame | None, function: Frame | None) -> str:
    if function is None:
        return "unknown code" if caller is None else str(classify.place(caller))
    name = classify.place(function).function
    is_ours = name in (START_UP, COMPILATION, TRAINING, PROFILING, STALLED)
    if classify.origin(function) is Origin.RUNTIME or is_ours:
        return f"{classify.package(function)}.{name}"
    return name


def _part(kind: int, activity: Activity) -> str:
    if activity is Activity.COMPILATION:
        return COMPILATION
    if kind == Kind.START_UP:
        return START_UP
    return PROFILING if activity is Activity.PROFILER else TRAINING
