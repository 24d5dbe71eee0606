"""Sorts the samples of all ranks into accounts. Each sample is in exactly one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.metrics import owners, workers
from stepscope.analysis.metrics.owners import Owner, grouped
from stepscope.analysis.model.profile import (
    TRAINS,
    Loop,
    Profile,
    Sample,
    helpers_in,
    innermost_line,
    runs_the_model,
    share_in,
    total_us,
)
from stepscope.classify import Activity, Function, Origin, Purpose, Stack
from stepscope.store.run_log import InferenceLoop
from stepscope.store.samples import Frame, ThreadState

# Finds the calls from a training loop that do something else than train.
#
# Such a call may run the model and draw batches, as an evaluation does, and all of that is then the
# call's. Three facts show one: a library's own function for it, a loop in which the model runs with
# no gradient, or a line that only long steps reach.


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


def calls_beside_training(profile: Profile, loops: Sequence[InferenceLoop]) -> list[Call]:
    """Finds the loop's calls that do something else than train.

    `profile.loop` holds only the calls that lead to backward and the update.
    """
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
    calls_found = _joined(list(found.values()))
    return [_as_the_users(c) for c in calls_found if not _feeds_training(c.samples, profile)]


def _feeds_training(samples: Sequence[Sample], profile: Profile) -> bool:
    """Tells a wait for batches that keeps coming, and with which no model runs.

    Every step draws a batch. But slow workers deliver theirs together, so only some steps wait.
    """
    loading_us = total_us(sample for sample in samples if sample.activity is Activity.LOADER)
    only_loads = 2 * loading_us > total_us(samples) and not runs_the_model(samples)
    return only_loads and profile.long_share >= thresholds.KEEPS_COMING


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
    # Neighbouring lines of the loop are one block of code.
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
    # A framework's call is named by the user's function with most of it, such as a hook.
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


UNKNOWN, SMALL_THINGS, LONG_STEPS = "unknown", "small_things", "long_steps"
NO_CORE = "waiting_for_a_core"
FOR_ROLES, FOR_THE_DEVICE = "waiting_for_other_roles", "waiting_for_the_device"
# The kind of each activity that is one account, whatever its stacks, and whether that is a cost.
_WHOLES = {
    Activity.MODEL: ("forward", False),
    Activity.BACKWARD: ("backward", False),
    Activity.OPTIMIZER: ("optimizer", False),
    Activity.COMMUNICATION: ("communication", False),
    Activity.LOADER: ("data_loading", True),
    Activity.COMPILATION: ("recompilation", True),
    Activity.GARBAGE_COLLECTION: ("garbage_collection", True),
    Activity.WAITING_FOR_GIL: ("gil_contention", True),
    Activity.ANOMALY_DETECTION: ("anomaly_detection", False),
    Activity.WAITING_FOR_REQUESTS: ("waiting_for_requests", False),
    Activity.WAITING_FOR_THE_DEVICE: (FOR_THE_DEVICE, False),
    Activity.WAITING_FOR_ROLES: (FOR_ROLES, False),
    Activity.WAITING_FOR_A_CORE: (NO_CORE, False),
}
_ANYWHERE = (Activity.PROFILER, Activity.COMPILATION, Activity.WAITING_FOR_ROLES)
# A tiny operator spends about half of its time with the GIL, and a real one next to none.
_PURE, _FEWEST_ON_A_LINE = 0.87, 5


@dataclass(eq=False)
class Account:
    # For a cost, the kind of its finding, unless an adviser knows better.
    kind: str
    samples: list[Sample]
    is_a_cost: bool = False
    owner: Owner | None = None
    call: Call | None = None
    # False for what comes between the steps now and then, and so is no share of each.
    in_steps: bool = True
    by_rank: dict[int, list[Sample]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if self.call is not None:
            return self.call.name
        words = self.kind.replace("_", " ").replace("recompilation", "compilation")
        return words if self.owner is None else self.owner.name

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}" if self.owner or self.call else self.kind

    @cached_property
    def phase(self) -> str:
        if self.kind in ("data_loading", "worker_startup"):
            return "data_loading"
        if self.kind == "recomputation":
            return "backward"
        largest = max(grouped(self.samples, lambda each: each.activity).values(), key=total_us)
        phase = "other" if self.call else largest[0].activity.phase
        return "other" if phase == "garbage_collection" else phase


class Accounts:
    """Like ranks run like code, so their samples are shared out together."""

    def __init__(self, profiles: Sequence[Profile], loops: Sequence[InferenceLoop] = ()) -> None:
        self.profiles = {profile.rank: profile for profile in profiles}
        self.loop, self.all = Loop(), list[Account]()
        beside: dict[object, Call] = {}
        for profile in profiles:
            profile.loop.add(sample.stack for sample in profile.doing(*TRAINS))
            for call in calls_beside_training(profile, loops):
                if (same := beside.setdefault((call.name, call.purpose), call)) is not call:
                    same.samples += call.samples
        for call in beside.values():
            call.samples = _its_own(call.samples)
        taken = {sample for call in beside.values() for sample in call.samples}
        rest = [sample for each in profiles for sample in each.samples if sample not in taken]
        training = [each.stack for each in rest if each.activity in (*TRAINS, Activity.MODEL)]
        for loop in (self.loop, *(profile.loop for profile in profiles)):
            loop.add([*training, *(classify.without_ours(p.stored.loop) for p in profiles)])
        found = [self._of_a_call(call) for call in beside.values() if call.samples]
        self.all = [each for each in [*found, *self._of_the_rest(rest)] if each.samples]
        for account in self.all:
            account.by_rank = grouped(account.samples, lambda sample: sample.rank)
            account.in_steps &= not (account.is_a_cost and self._comes_now_and_then(account))
        self._set_stalls_apart()

    @cached_property
    def helpers(self) -> frozenset[Function]:
        stacks = (sample.stack for each in self.profiles.values() for sample in each.samples)
        return helpers_in(stacks, self.loop)

    def of_kind(self, *kinds: str) -> list[Account]:
        return [account for account in self.all if account.kind in kinds]

    def _is_small(self, samples: Sequence[Sample], share: float = thresholds.SMALLEST_ROW) -> bool:
        # It is judged on the rank that has most of it.
        return all(
            total_us(its) < share * self.profiles[rank].us
            for rank, its in grouped(samples, lambda sample: sample.rank).items()
        )

    def _comes_now_and_then(self, account: Account) -> bool:
        rank, samples = max(account.by_rank.items(), key=lambda pair: total_us(pair[1]))
        profile, long_us = self.profiles[rank], total_us(s for s in samples if s.is_long)
        has_steps = not profile.stored.without_steps
        if account.kind == "data_loading" and _feeds_training(samples, profile):
            return False
        if account.call and account.call.purpose is Purpose.EVALUATION:
            # It is known to come between steps. After the last, or in a window, none is long.
            return has_steps and 3 * long_us > total_us(samples)
        return has_steps and lies_in_long_steps(long_us, total_us(samples), profile)

    def _of_a_call(self, call: Call) -> Account:
        owner = owners.outer_owners(call.samples, self)[0]
        whole = Owner(call.samples, [call.frame])
        is_rare = 2 * total_us(s for s in call.samples if s.is_long) > total_us(call.samples)
        saves = Purpose.CHECKPOINT in (whole.purpose, classify.purpose(call.frame))
        own_us = total_us(s for s in owner.samples if s.activity is Activity.OTHER)
        # An evaluation is ordinary as far as it runs the model. A slow metric is a cost like any.
        is_a_metric = call.purpose and owner.is_users and 2 * own_us > whole.us
        if call.purpose not in (None, Purpose.EVALUATION) or is_a_metric:
            kind = "user_code"
        elif call.purpose or (runs_the_model(call.samples) and is_rare and not saves):
            kind = "evaluation"
        elif 2 * total_us(s for s in call.samples if s.activity is Activity.LOADER) > whole.us:
            kind = "data_loading"
        else:
            kind = "checkpoint" if saves else _kind_of(whole)
        return Account(kind, call.samples, True, owner, call)

    def _of_the_rest(self, samples: list[Sample]) -> Iterator[Account]:
        yield Account(UNKNOWN, [sample for sample in samples if not sample.stack])
        idle = grouped((s for s in samples if s.stack), _is_idle)
        yield Account("idle", idle.get(True, []), in_steps=False)
        by_activity = grouped(idle.get(False, ()), lambda sample: sample.activity)
        yield Account("profiling", by_activity.pop(Activity.PROFILER, []), in_steps=False)
        yield from self._in_the_loop(by_activity.pop(Activity.OTHER, []))
        passes = [sample for each in classify.COMPUTE for sample in by_activity.pop(each, ())]
        apart = list(self._in_the_model(passes))
        taken = {sample for account in apart for sample in account.samples}
        by_activity |= grouped((s for s in passes if s not in taken), lambda each: each.activity)
        beside_the_dataset = list(self._in_the_loader(by_activity.get(Activity.LOADER, [])))
        yield from (*apart, *beside_the_dataset)
        taken = {sample for account in beside_the_dataset for sample in account.samples}
        for activity, same in by_activity.items():
            kind, is_a_cost = _WHOLES[activity]
            yield Account(kind, [sample for sample in same if sample not in taken], is_a_cost)

    def _in_the_loop(self, samples: list[Sample]) -> Iterator[Account]:
        small = []
        for owner in owners.owners(samples, self):
            if self._is_small(owner.samples):
                small += owner.samples
            else:
                yield Account(_kind_of(owner), owner.samples, True, owner)
        yield Account(SMALL_THINGS, small, is_a_cost=True)

    def _in_the_loader(self, samples: list[Sample]) -> Iterator[Account]:
        # A dataset, a sampler and a collate function are mended one by one, so each has a row.
        parts = [
            workers.split(self.profiles[rank], its)
            for rank, its in grouped(samples, lambda sample: sample.rank).items()
        ]
        yield Account("worker_startup", [s for each in parts for s in each[0]], is_a_cost=True)
        makers = grouped((s for each in parts for s in each[2]), workers.called_by_the_loader)
        makers.pop(None, None)
        for its in sorted(makers.values(), key=total_us)[:-1]:
            if not self._is_small(its, thresholds.COST):
                yield Account("data_loading", its, True, owners.outer_owners(its, self)[0])

    def _in_the_model(self, samples: list[Sample]) -> Iterator[Account]:
        """Gives what is not its arithmetic. Whatever a hook does is beside that, operators too."""
        training = {sample.stack for sample in samples if sample.activity in TRAINS}
        loop = Loop(training) if training else None
        parts = grouped(samples, lambda sample: _part_of_the_model(sample, loop))
        yield Account("recomputation", parts.get("recomputation", []))
        # It may be an evaluation or a teacher, so it has a row and is no cost.
        for owner in owners.outer_owners(parts.get("no gradients", []), self):
            if not self._is_small(owner.samples):
                yield Account("forward_without_gradients", owner.samples, owner=owner)
        for owner in owners.owners(parts.get("hook", []), self, _hook_depth):
            if not self._is_small(owner.samples):
                yield Account("hook", owner.samples, True, owner)
        for owner in owners.innermost_owners(parts.get("pass", []), self):
            pieces = [owner.samples]
            if not _is_pure(owner.samples):
                lines = grouped(owner.samples, innermost_line).values()
                pieces = [each for each in lines if _is_pure(each) and self._are_several(each)]
            wasted = [sample for each in pieces for sample in each if _is_no_arithmetic(sample)]
            if not self._is_small(wasted):
                yield Account(
                    "python_in_model", wasted, True, owners.innermost_owners(wasted, self)[0]
                )

    def _are_several(self, samples: Sequence[Sample]) -> bool:
        return (
            sum(self.profiles[each.rank].count_of([each]) for each in samples) >= _FEWEST_ON_A_LINE
        )

    def _set_stalls_apart(self) -> None:
        # A rare step that dwarfs its neighbours would otherwise count as a share of each.
        stalled = set[Sample]()
        # A rank's wait in another's pause is told by that pause.
        accounts = [
            a for a in self.all if a.in_steps and a.kind not in (FOR_ROLES, "communication")
        ]
        for rank, profile in self.profiles.items():
            long = [s for each in accounts for s in each.by_rank.get(rank, ()) if s.is_long]
            blocks = _stalled_blocks(profile, long)
            stalled.update(s for s in long if s.share_within(blocks) > 0.5)
        apart = [Account(LONG_STEPS, [], is_a_cost=True, in_steps=False)]
        for account in accounts if stalled else ():
            its = [sample for sample in account.samples if sample in stalled]
            account.samples = [sample for sample in account.samples if sample not in stalled]
            if account.is_a_cost and account.kind != SMALL_THINGS:
                apart.append(replace(account, samples=its, in_steps=False))
            else:
                apart[0].samples += its
        self.all = [account for account in (*self.all, *apart) if account.samples]
        for account in self.all:
            account.by_rank = grouped(account.samples, lambda sample: sample.rank)


def _stalled_blocks(profile: Profile, long: list[Sample]) -> list[int]:
    if profile.stored.without_steps:
        return []
    long_us = [0.0] * len(profile.blocks)
    for sample in long:
        for block, share in sample.blocks.items():
            long_us[block] += share * sample.us
    usual_us = max(
        sorted(block.step_us for block in profile.blocks)[len(long_us) // 2 :][:1], default=0
    )
    found = [
        index
        for index, block in enumerate(profile.blocks)
        if long_us[index]
        > (thresholds.STALL - 1) * (block.step_us or usual_us) * max(block.steps, 1)
    ]
    stalled_steps = sum(profile.blocks[index].steps for index in found)
    return found if 4 * stalled_steps < profile.steps else []


def _kind_of(owner: Owner) -> str:
    return "user_code" if owner.purpose is None else owner.purpose.value


def _its_own(samples: list[Sample]) -> list[Sample]:
    # Unless a call runs the model, the kernels that it waits for are training's.
    others = _ANYWHERE if runs_the_model(samples) else (*_ANYWHERE, Activity.WAITING_FOR_THE_DEVICE)
    return [sample for sample in samples if sample.activity not in others and not _is_idle(sample)]


def _is_idle(sample: Sample) -> bool:
    is_unused = classify.is_idle(sample.stack) or classify.is_in_a_debugger(sample.stack)
    return is_unused and sample.activity not in _ANYWHERE


def _hook_depth(stack: classify.Stack) -> int:
    return classify.hook_depth(stack) or 0


def _part_of_the_model(sample: Sample, loop: Loop | None) -> str:
    if classify.recomputes(sample.stack):
        return "recomputation"
    if classify.hook_depth(sample.stack):
        return "hook"
    if sample.activity is Activity.OPTIMIZER:
        return "update"
    if loop is None or sample.activity is not Activity.MODEL:
        return "pass"
    # An optimizer that calls a closure has such a decorator too, but that is part of the loop.
    calls = classify.outside_the_model(sample.stack)[loop.depth(sample.stack) :]
    return "no gradients" if classify.has_no_gradients(calls) else "pass"


def _is_pure(samples: Sequence[Sample]) -> bool:
    # Only a trace tells Python that calls tiny operators from Python that computes.
    return total_us(filter(_is_no_arithmetic, samples)) >= _PURE * total_us(samples) or (
        share_in(samples, ThreadState.BLOCKED) > share_in(samples, ThreadState.PYTHON)
    )


def _is_no_arithmetic(sample: Sample) -> bool:
    leaf = sample.stack[-1]
    if classify.activity(sample.stack) not in classify.COMPUTE:
        return False  # Other evidence has shown this line to be the model's.
    if classify.package(leaf) in ("torch", "torch_npu"):
        return False  # It may wait there for its own threads, for a device or for other ranks.
    is_foreign = classify.package(leaf) in classify.NUMERIC_LIBRARIES
    is_foreign |= classify.origin(leaf) is Origin.RUNTIME and not classify.is_generated(leaf)
    return is_foreign or sample.state in (ThreadState.PYTHON, ThreadState.BLOCKED)
