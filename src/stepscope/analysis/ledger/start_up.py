"""Divides the time before the first step by the user's lines."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.metrics.run_timeline import RunProfile
from stepscope.classify import Activity, Origin, Place, Purpose, Stack
from stepscope.classify.frames import interface_name
from stepscope.store.job_facts import BeforeTheModel, Seen, StartUp
from stepscope.store.run_log import SampleKind
from stepscope.store.samples import ThreadState

IMPORTS, DATA, BATCHES, COMPILATION = "imports", "data", "batches", "compilation"
RENDEZVOUS, INITIAL_WEIGHTS, THE_MODEL = "the rendezvous", "initial weights", "the model's passes"
BEFORE_THE_MODEL, NOT_SAMPLED, OTHER = "before the first model", "not sampled", "work"
_BY_ACTIVITY = {
    Activity.COMPILATION: COMPILATION,
    Activity.LOADER: BATCHES,
    **dict.fromkeys(classify.COMPUTE, THE_MODEL),
}
_BY_CALL = {
    RENDEZVOUS: r"torch\.distributed\.(distributed_c10d|rendezvous|utils:_verify_param)",
    "a checkpoint": r"(torch\.serialization|safetensors.*|torch\.distributed\.checkpoint.*):.*load"
    r"|.*(load_state_dict|from_pretrained|load_from_checkpoint)$",
    INITIAL_WEIGHTS: r"torch\.nn\.init:",
}


class StartUpPart(Struct):
    what: str
    seconds: float
    # The innermost of the user's lines comes first.
    where: list[Place] = []
    # What that line is in most of the time, if it is not the user's.
    inside: str = ""
    # For most of it, the thread was asleep.
    waits: bool = False

    @property
    def name(self) -> str:
        at = ", which is made in" if self.what == BEFORE_THE_MODEL else " in"
        return self.what + "".join(f"{at} {place}" for place in self.where[:1])


def divided(
    samples: Iterable[Seen], early: BeforeTheModel | None, started: float, end: float
) -> list[StartUpPart]:
    """Divides the start-up into parts.

    The parts add up to that time, and the largest comes first.
    """
    whole_s, parts = max(end - started, 0), _of_the_samples(samples)
    if early is not None:
        imports = [StartUpPart(IMPORTS, s, [classify.place(frame)]) for frame, s in early.imports]
        rest_s = early.time - started - sum(each.seconds for each in imports)
        where = classify.where(early.stack)
        parts += [*imports, StartUpPart(BEFORE_THE_MODEL, max(rest_s, 0), where)]
    factor = min(whole_s / (sum(each.seconds for each in parts) or 1), 1)
    kept, small = [], defaultdict[str, float](float)
    for part in parts:
        part.seconds *= factor
        if part.seconds >= thresholds.SMALLEST_ROW * whole_s:
            kept.append(part)
        else:
            small[part.what if part.what in (IMPORTS, COMPILATION) else OTHER] += part.seconds
    small[NOT_SAMPLED] = whole_s - sum(each.seconds for each in parts)
    kept += (StartUpPart(what, seconds) for what, seconds in small.items() if seconds > 1e-4)
    return sorted(kept, key=lambda part: -part.seconds)


def _of_the_samples(samples: Iterable[Seen]) -> list[StartUpPart]:
    alike, evaluating = defaultdict(list), set()
    for stack, sleeps, seconds in samples:
        if stack:
            what, where = _what(stack), classify.where(_outside_of_its_work(stack))
            function = where[0].function if where else ""
            # A function's lines are one piece of work, where a script's are not.
            key = where[0] if function in ("<module>", "main") else function
            if classify.activity(stack) is Activity.MODEL:
                evaluating.add(function)
            alike[what, key].append((seconds, stack, where, sleeps))
    found = []
    for (what, _), its in alike.items():
        _, stack, where, _ = max(its, key=lambda each: each[0])
        seconds = sum(each[0] for each in its)
        waits = 2 * sum(each[0] for each in its if each[3]) > seconds
        # A loop that also runs the model makes use of its batches, as an evaluation does.
        what = THE_MODEL if what == BATCHES and where and where[0].function in evaluating else what
        inside = _callee(_below_the_user(stack)[:: -1 if waits else 1])
        found.append(
            StartUpPart(
                "a wait" if waits and what == OTHER else what, seconds, where, inside, waits
            )
        )
    return found


def _outside_of_its_work(stack: Stack) -> Stack:
    """Batches count for the line that draws them, and passes for the line that calls the model."""
    ends = range(1, len(stack) + 1)
    return stack[: next((n for n in ends if classify.activity(stack[:n]) in _BY_ACTIVITY), None)]


def _below_the_user(stack: Stack) -> Stack:
    own = [n for n, frame in enumerate(stack) if classify.origin(frame) is Origin.USER]
    return stack[own[-1] + 1 :] if own else stack


def _callee(calls: Stack) -> str:
    public = (frame for frame in calls if not classify.is_a_wrapper(frame))
    return next((f"{classify.place(f).function} of {classify.package(f)}" for f in public), "")


def _what(stack: Stack) -> str:
    below, what = _below_the_user(stack), _BY_ACTIVITY.get(classify.activity(stack))
    if what in (None, THE_MODEL) and any("importlib" in frame.file for frame in below):
        return IMPORTS
    if what is not None:
        return what
    for name in map(interface_name, below):
        if what := next((n for n, calls in _BY_CALL.items() if re.match(calls, name)), None):
            return what
    return DATA if Purpose.DATA in classify.purposes(stack) else OTHER


class Start(Struct):
    """One rank's time before its first step, or until now."""

    rank: int
    parts: list[StartUpPart]
    batches: int
    # Of the process.
    age_s: float
    # The parts are of a few seconds only.
    is_a_glimpse: bool = False

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    @property
    def waits_for_ranks_s(self) -> float:
        return sum(part.seconds for part in self.parts if part.what == RENDEZVOUS)


def so_far(found: StartUp) -> Start:
    samples = [(classify.with_modules(stack), sleeps, s) for stack, sleeps, s in found.stacks]
    began = found.time - sum(s for *_, s in samples) if found.is_a_glimpse else found.started
    parts = divided(samples, found.before_the_model, began, found.time)
    return Start(found.rank, parts, found.batches, found.time - found.started, found.is_a_glimpse)


def of_a_run(profile: RunProfile) -> Start:
    header = profile.timeline.header
    early = profile.of_kind(SampleKind.START_UP)
    samples = ((each.stack, each.state is ThreadState.BLOCKED, each.us / 1e6) for each in early)
    parts = divided(samples, header.before_the_model, header.started, header.first_step_at)
    age_s = header.first_step_at - header.started
    return Start(header.rank, parts, header.batches_before_a_step, age_s)
