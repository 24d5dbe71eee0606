"""A job's processes as a report lists them: where each spent its time, or where each hangs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import Accounts
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.flame import from_samples
from stepscope.analysis.metrics.timed_profile import TimedProfile, state_if_still
from stepscope.analysis.model.digest import Flame
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.incidents import RankState, StalledRanks
from stepscope.analysis.model.profile import main_state, may_wait_for_the_device, share_in, total_us
from stepscope.analysis.model.roles import Roles
from stepscope.analysis.thresholds import FEWEST_SAMPLES
from stepscope.classify import Activity, Stack
from stepscope.store.role_log import WorkState
from stepscope.store.samples import Frame, ThreadState
from stepscope.util.wording import named_ranks

# Where processes that were sampled by the clock spent their time.


_MOST_PLACES = 30
_DOING = {
    ThreadState.PYTHON: "holding the GIL",
    ThreadState.NATIVE: "computing in native code",
    ThreadState.BLOCKED: "blocked",
}


class SampledPlace(Struct):
    name: str
    share: float
    doing: str
    # It computes outside any module, as both a loss and a metric do.
    unclear: bool


class SampledProcess(Struct):
    rank: int
    pid: int
    seconds: float
    count: int
    can_be_judged: bool
    places: list[SampledPlace]
    flame: Flame
    # Where it stood, if the job did not move.
    stack: list[str] = []
    on_a_device: bool = False


def caveats(profile: TimedProfile) -> Iterator[str]:
    idle_us = total_us(profile.idle)
    if (idle := idle_us / (idle_us + profile.us or 1)) > 0.05:
        stacks = owners.grouped(profile.idle, lambda sample: sample.stack).values()
        at = classify.at(max(stacks, key=total_us)[0].stack)
        yield f"It waits for work {idle:.0%} of the time{at}. The shares leave that out."
    if profile.count and not profile.doing(Activity.MODEL) and (still := state_if_still(profile)):
        yield f"It stayed{classify.at(still.frames)}. It is stuck there, or needs longer."
    elif profile.stored.outside and not profile.trains:
        yield "No backward pass or optimizer step was seen in these seconds."
    if share_in(profile.samples, ThreadState.UNKNOWN) > 0.1:
        yield "The samples do not tell if a thread runs or is blocked, so causes may be missed."
    if profile.settings.device != "CPU":
        yield "The samples are the host's. Any line that calls torch may only wait for the device."


def summed_up(profile: TimedProfile, accounts: Accounts, *, hangs: bool) -> SampledProcess:
    still = state_if_still(profile) if hangs else None
    found = []
    for account in accounts.all:
        kind = "" if account.owner or account.call else account.name
        for owner in owners.outer_owners(account.by_rank.get(profile.rank, ()), accounts):
            words = ", ".join(filter(None, [kind, _DOING.get(main_state(owner.samples))]))
            unclear = not kind and may_wait_for_the_device(owner.samples)
            share = round(owner.us / profile.us, 4)
            if share >= 0.01:
                found.append(SampledPlace(owner.name, share, words, unclear))
    return SampledProcess(
        rank=profile.rank,
        pid=profile.stored.job.pid,
        seconds=round(profile.seconds, 3),
        count=profile.count,
        can_be_judged=profile.count >= FEWEST_SAMPLES,
        places=sorted(found, key=lambda place: -place.share)[:_MOST_PLACES],
        flame=from_samples(profile, "At work"),
        stack=[f"{f.function} ({f.file}:{f.line})" for f in (still.frames if still else ())],
        on_a_device=profile.settings.device != "CPU",
    )


# The processes of a job that hangs, grouped by where they stand.


_MOST_GROUPS = 12


class WaitingGroup(Struct):
    who: str
    is_at_fault: bool
    doing: str
    place: str
    stack: list[str]


def waiting_groups(evidence: Evidence, findings: Sequence[Finding]) -> list[WaitingGroup]:
    """Groups the processes of a job that hangs by where they stand. Those at fault come first."""
    if not findings or (hang := findings[0]).kind != "hang":
        return []
    if hang.basis is Basis.ANOTHER_ROLE and evidence.roles:
        groups = _of_roles(evidence.roles, hang)
    elif evidence.standstills:
        groups = _of_ranks(evidence.standstills[0], set(hang.ranks))
    else:  # CANN's logs have no stacks.
        return []
    return sorted(groups, key=lambda group: not group.is_at_fault)[:_MOST_GROUPS]


def _of_ranks(standstill: StalledRanks, at_fault: set[int]) -> Iterable[WaitingGroup]:
    alike = defaultdict(list)
    for rank in sorted({*standstill.ranks, *at_fault}):
        state = standstill.ranks.get(rank)
        doing, stack = _doing(state, is_at_fault=rank in at_fault)
        alike[rank in at_fault, doing, stack].append(rank)
    for (is_at_fault, doing, stack), ranks in sorted(alike.items(), key=lambda item: -len(item[1])):
        yield _group(named_ranks(ranks), is_at_fault, doing, stack)


def _doing(state: RankState | None, *, is_at_fault: bool) -> tuple[str, Stack]:
    if state is None:
        return "left no record", ()
    if state.has_finished:
        return "finished", ()
    operation = next(iter(state.record.unfinished), None) if state.record else None
    stack = tuple(state.frames or (operation.frames if operation else ()))
    if operation is not None and not (is_at_fault and state.frames):
        return f"in {operation if operation.group else operation.name}", stack
    return "frozen" if state.frozen else "stuck" if is_at_fault else "waiting", stack


def _of_roles(roles: Roles, hang: Finding) -> Iterable[WaitingGroup]:
    alike = defaultdict(list)
    for member in roles.members:
        for look in member.looks[-1:]:
            is_at_fault = str(member) == hang.process
            doing = (
                "stuck"
                if is_at_fault
                else "working"
                if look.doing is WorkState.WORKING
                else "waiting"
            )
            alike[member.role, is_at_fault, doing, look.stack].append(member)
    for (role, is_at_fault, doing, stack), same in alike.items():
        who = str(same[0]) if len(same) == 1 else f"{role} ({len(same)} processes)"
        yield _group(who, is_at_fault, doing, stack)


def _group(who: str, is_at_fault: bool, doing: str, stack: Sequence[Frame]) -> WaitingGroup:
    frames = classify.without_ours(classify.with_modules(stack))
    place = "".join(map(str, classify.where(frames)[:1]))
    return WaitingGroup(who, is_at_fault, doing, place, [str(classify.place(f)) for f in frames])
