"""Finds the calls from a training loop that do something else than train.

Such a call may run the model and draw batches, as an evaluation does, and all of that is then the
call's. Three facts show one: a library's own function for it, a loop in which the model runs with
no gradient, or a line that only long steps reach.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.profile import TRAINS, Profile, Sample, total_us
from stepscope.classify import Activity, Origin, Purpose, Stack
from stepscope.store.run_log import InferenceLoop
from stepscope.store.samples import Frame

_NEARBY_LINES = 4
_OF_LIBRARIES = (Purpose.EVALUATION, Purpose.GENERATION, Purpose.REWARD, Purpose.WEIGHT_TRANSFER)
# No step's lines are as unlikely to be long as a quiet run makes it seem.
_LEAST_CHANCE = 0.05


@dataclass(eq=False)
class Call:
    # The function, or the line of the loop in which it is written.
    frame: Frame
    is_inline: bool
    purpose: Purpose | None
    samples: list[Sample] = field(default_factory=list)

    @property
    def name(self) -> str:
        place = classify.place(self.frame)
        if self.is_inline:
            return str(place)
        if classify.origin(self.frame) is Origin.RUNTIME:
            return f"{classify.package(self.frame)}.{place.function}"
        return place.function


def lies_in_long_steps(long_us: float, whole_us: float, profile: Profile) -> bool:
    """Tells whether most of some time does, and chance is unlikely to have put it there."""
    chance = min(max(1.5 * profile.long_share, _LEAST_CHANCE), 0.5)
    count = profile.count * (2 * long_us - whole_us) / (profile.us or 1)
    return long_us >= thresholds.PAUSE * whole_us and chance**count < thresholds.FALSE_ALARMS


def beside_training(profile: Profile, loops: Sequence[InferenceLoop]) -> list[Call]:
    """`profile.loop` holds only the calls that lead to backward and the update."""
    trains = {frame for sample in profile.doing(*TRAINS) for frame in sample.stack}
    trains.update(profile.stored.loop)
    loops = [each for each in loops if not any(map(each.holds, trains))]
    in_the_loop, pausing = set(map(classify.function_of, trains)), _pausing_lines(profile)
    found: dict[object, Call] = {}
    for stack, samples in grouped(profile.samples, lambda sample: sample.stack).items():
        calls, depth = classify.outside_the_model(stack), profile.loop.depth(stack)
        call = _of_a_library(calls, depth) or _in_a_loop(calls, loops, in_the_loop)
        ends = (end for end in range(1, len(calls) + 1) if calls[:end] in pausing)
        if call is None and (end := next(ends, None)) is not None:
            call = _below(calls, end, depth)
        if call is not None:
            key = call.frame if call.is_inline else classify.function_of(call.frame)
            found.setdefault(key, call).samples += samples
    return [_as_the_users(call) for call in _joined(list(found.values()))]


def _pausing_lines(profile: Profile) -> set[Stack]:
    """Finds the beginnings of stacks that only long steps have, and that never train."""
    long_us: defaultdict[Stack, float] = defaultdict(float)
    whole_us: defaultdict[Stack, float] = defaultdict(float)
    trains = [classify.without_ours(profile.stored.loop)]
    trains += {sample.stack for sample in profile.doing(*TRAINS)}
    # A host's step is long wherever it waits for a device or a rank that has fallen behind.
    waits = Activity.WAITING_FOR_THE_DEVICE, Activity.COMMUNICATION
    working = (sample for sample in profile.samples if sample.activity not in waits)
    by_calls = grouped(working, lambda sample: classify.outside_the_model(sample.stack))
    for calls, samples in by_calls.items():
        its_us, its_long_us = total_us(samples), total_us(s for s in samples if s.is_long)
        for end in range(1, len(calls) + 1):
            whole_us[calls[:end]] += its_us
            long_us[calls[:end]] += its_long_us
    found = {
        each for each, us in long_us.items() if lies_in_long_steps(us, whole_us[each], profile)
    }
    return found - {stack[:end] for stack in trains for end in range(len(stack) + 1)}


def _of_a_library(calls: Stack, depth: int) -> Call | None:
    for index, frame in enumerate(calls[depth:], depth):
        if (purpose := classify.purpose(frame)) in _OF_LIBRARIES:
            own = [each for each in calls[depth:index] if classify.origin(each) is Origin.USER]
            return Call(own[-1] if own else frame, False, purpose)
    return None


def _in_a_loop(
    calls: Stack, loops: Sequence[InferenceLoop], in_the_loop: set[classify.Function]
) -> Call | None:
    for loop in sorted(loops, key=lambda each: not each.feeds_back):
        for frame in calls:
            if classify.function_of(frame) == (loop.file, loop.function):
                is_inline = classify.function_of(frame) in in_the_loop
                if loop.holds(frame) or not is_inline:
                    frame = frame._replace(line=loop.first_line) if is_inline else frame
                    return Call(frame, is_inline, Purpose.GENERATION if loop.feeds_back else None)
    return None


def _below(calls: Stack, end: int, depth: int) -> Call | None:
    """Names a pause by the first function below its line that is the user's, or that saves."""
    below = [each for each in calls[end:] if not classify.is_anonymous(each)]
    if classify.activity(calls) is Activity.LOADER:
        below = [f for f in below if classify.activity(calls[: calls.index(f)]) is Activity.OTHER]
        below = [each for each in below if classify.purpose(each) is not Purpose.DATA]
    for frame in below:
        is_users = classify.origin(frame) in (Origin.USER, Origin.PACKAGE)
        is_named = not frame.function.endswith(("<lambda>", "wrapper"))
        if (is_users and is_named) or classify.purpose(frame) is Purpose.CHECKPOINT:
            return Call(frame, False, None)
    lines = [each for each in calls[:end] if classify.origin(each) is not Origin.RUNTIME]
    return Call(lines[-1], lines[-1] in calls[:depth], None) if lines else None


def _joined(calls: list[Call]) -> list[Call]:
    """Neighbouring lines of the loop are one block of code."""
    kept, last = [call for call in calls if not call.is_inline], None
    for call in sorted((c for c in calls if c.is_inline), key=lambda c: c.frame[1:3]):
        is_near = last is not None and last[:2] == call.frame[:2]
        if last and is_near and call.frame.line - last.line <= _NEARBY_LINES and not call.purpose:
            kept[-1].samples += call.samples
        else:
            kept.append(call)
        last = call.frame
    return kept


def _as_the_users(call: Call) -> Call:
    """A framework's call is named by the user's function with most of it, such as a hook."""
    if classify.origin(call.frame) is not Origin.LIBRARY:
        return call

    def outermost(sample: Sample) -> Frame | None:
        calls = classify.outside_the_model(sample.stack)
        names = list(map(classify.function_of, calls))
        start = (
            names.index(own) if (own := classify.function_of(call.frame)) in names else len(calls)
        )
        users = (each for each in calls[start:] if classify.origin(each) is Origin.USER)
        return next((each for each in users if classify.purpose(each) is None), None)

    parts = grouped(call.samples, lambda each: (own := outermost(each)) and own[:2])
    largest = max(parts.values(), key=total_us)
    if 2 * total_us(largest) > total_us(call.samples) and (frame := outermost(largest[0])):
        return Call(frame, False, call.purpose, call.samples)
    return call
