"""Finds the calls from a training loop that pause it, such as evaluation or generation."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.profile import (
    Loop,
    Sample,
    may_wait_for_the_device,
    runs_the_model_again,
    total_us,
)
from stepscope.analysis.model.run_parts import COMPILATION, PROFILING, STALLED, START_UP, TRAINING
from stepscope.classify import Activity, Origin, Purpose, Stack
from stepscope.store.run_log import (
    Header,
    InferenceLoop,
    Kind,
)
from stepscope.store.samples import Frame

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
_PAUSES = (Purpose.CHECKPOINT, Purpose.EVALUATION, Purpose.GENERATION)
_OF_REINFORCEMENT_LEARNING = (Purpose.GENERATION, Purpose.REWARD, Purpose.WEIGHT_TRANSFER)
_UPDATES = (Activity.BACKWARD, Activity.OPTIMIZER)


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


class _Phase(NamedTuple):
    purpose: Purpose | None
    # Tells it from other phases with that purpose.
    identity: object
    frame: Frame


@dataclass
class PauseFinder:
    header: Header
    loop: Loop
    on_a_device: bool

    def find(self, beside: list[Sample], training_us: float) -> list[Pause]:
        """A sample's `step` is its Kind here. `training_us` is of backward and the optimizer."""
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
            if self.on_a_device and not is_known and only_waits(stepping):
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
        stacks = {sample.stack for sample in samples}
        phases = {stack: phase for stack in stacks if (phase := self._phase(stack, loops))}
        in_a_phase = [sample for sample in samples if sample.stack in phases]
        found = []
        for same in grouped(in_a_phase, lambda sample: phases[sample.stack][:2]).values():
            if not (stepping := [sample for sample in same if sample.step != Kind.START_UP]):
                continue
            purpose, _, function = phases[max(stepping, key=lambda sample: sample.us).stack]
            long_us = total_us(s for s in stepping if s.step == Kind.LONG_STEP)
            every_step = 2 * long_us < total_us(stepping)
            if purpose is None and not (every_step and total_us(stepping) > training_us):
                continue
            inline = self._is_in_the_loop(function)
            if purpose is Purpose.REWARD:
                function = _the_users_part(function, stepping)
            name = str(classify.place(function)) if inline else _name(None, function)
            lines = [function] * inline
            found.append(Pause(name, function, function, same, every_step, lines, purpose))
        return found

    def _phase(self, stack: Stack, loops: list[InferenceLoop]) -> _Phase | None:
        calls = classify.outside_the_model(stack)
        if Purpose.EVALUATION in classify.purposes(calls[self.loop.depth(stack) :]):
            return None
        for depth, frame in enumerate(calls):
            if (purpose := classify.purpose(frame)) in _OF_REINFORCEMENT_LEARNING:
                own = [
                    f
                    for f in calls[self.loop.depth(stack) : depth]
                    if classify.origin(f) is Origin.USER
                ]
                frame = own[-1] if own and purpose is Purpose.GENERATION else frame
                return _Phase(purpose, classify.function_of(frame), frame)
        for loop in sorted(loops, key=lambda each: not each.feeds_back):
            for frame in calls:
                is_its = classify.function_of(frame) == (loop.file, loop.function)
                if loop.holds(frame) or (is_its and not self._is_in_the_loop(frame)):
                    return _Phase(Purpose.GENERATION if loop.feeds_back else None, loop, frame)
        return None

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


def only_waits(samples: list[Sample]) -> bool:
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
