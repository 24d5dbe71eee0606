"""Follows the trainers' wait to the role, the process and the function that work meanwhile."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as copy
from math import comb, inf
from statistics import fmean

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.advisers.beside_training import FOR_TEXT, FOR_THE_MODEL, generates_text
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import FOR_ROLES, UNKNOWN
from stepscope.analysis.ledger.table import PASSES, Ledger
from stepscope.analysis.metrics import owners, role_times
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model import incidents
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.model.profile import runs_the_model
from stepscope.analysis.model.roles import RoleMember, Roles
from stepscope.analysis.rules.rule import Explanation, Rule
from stepscope.classify import Place
from stepscope.store.role_log import WorkState
from stepscope.store.run_log import Wait
from stepscope.util.wording import duration, duration_us

FEWEST_MOMENTS = 20
# Its work ends this many times later than if it were spread evenly.
_LATER = 1.3
# One worker is slow when it is the last this often, and chance is this unlikely to do that.
_MOSTLY, _CHANCE = 0.8, 0.04
_FEWEST_ITERATIONS, _ALWAYS = 5, 0.9
_FOR_ONE_WORKER = (
    "Look at what sets that worker apart: its share of the prompts, its device, its host, or a "
    "service that only it calls. Let the workers take their work from one queue, so that a slow "
    "one gets less."
)
_FOR_A_TAIL = (
    "No worker is at fault. Ask for more samples than a step needs and take the first that finish, "
    "carry unfinished ones into the next step, cap their length, or let generation run a step "
    "ahead of training."
)
_FOR_TURNS = "Give all of them their work first, and only then wait for their results."
_FOR_OTHER_WORK = (
    "Start that work on each sample as soon as it is ready, so that it overlaps generation or "
    "training. Give that role more processes, or make the function faster."
)


@dataclass
class _Source:
    """One role's part of the wait: who of it worked, at each of those moments."""

    name: str
    members: list[RoleMember]
    working: dict[int, list[RoleMember]]
    # It works whether the trainers wait or not.
    is_always_at_work: bool


class RoleWaits(Rule):
    kinds = ("straggler", "moving_imbalance", "user_code")
    needs = ("roles",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        roles = evidence.roles
        if roles is not None and roles.trainers and len(roles.moments) >= FEWEST_MOMENTS:
            roles = copy(roles, step_us=ledger.step_us or None)
            for source in _sources(roles):
                yield from _about(roles, source)

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        if (roles := evidence.roles) is None:
            return
        if len(roles.moments) < FEWEST_MOMENTS:
            yield "The roles have been sampled too briefly to tell who waits for whom."
        elif unseen := [name for name, its in roles.by_role.items() if not any(its[0].at)]:
            yield f"There are no samples of {', '.join(unseen)}, so a wait cannot be traced there."
        if any(member.status.on_a_device for member in roles.members):
            yield (
                "The roles' times are their hosts'. A host that waits for its device counts as "
                "working, even where the device waits in a collective for another role."
            )


def _sources(roles: Roles) -> Iterator[_Source]:
    # A role whose work begins and ends with the wait has the first claim on it.
    waits = set(roles.waits)
    others = [moment for moment in range(len(roles.moments)) if moment not in waits]
    found = []
    for name, members in roles.by_role.items():
        if members := [member for member in members if member not in roles.trainers]:
            working = {
                moment: busy
                for moment in range(len(roles.moments))
                if (busy := [member for member in members if roles.is_at_work(member, moment)])
            }
            during = len(waits & working.keys()) / (len(waits) or 1)
            besides = fmean([moment in working for moment in others] or [0])
            is_always = len(working) > _ALWAYS * len(roles.moments) and besides > 0.5
            load = sum(map(len, working.values())) / len(members) / len(roles.moments)
            order = is_always, -(load if is_always else during - besides)
            found.append((order, name, members, working))
    for (is_always, _), name, members, working in sorted(found, key=lambda each: each[0]):
        its = {moment: busy for moment, busy in working.items() if moment in waits}
        waits -= its.keys()
        yield _Source(name, members, its, is_always)


def _about(roles: Roles, source: _Source) -> Iterator[Finding]:
    total, working = len(roles.moments), source.working
    members = [each for each in source.members if any(each.at[moment] for moment in working)]
    even = sum(map(len, working.values())) / (len(members) or 1)
    left = len(working)
    uneven = _about_uneven_work(roles, source, members, even) if len(members) > 1 else None
    urgency = Urgency.SLOWS_THE_JOB
    if uneven is not None and uneven.share >= thresholds.UNEVEN_ROLE:
        urgency = Urgency.CAN_WAIT  # The rest is that role's ordinary work.
        left -= round(uneven.share * total)
        yield uneven
    if left >= thresholds.WHOLE_ROLE * total:
        yield replace(_about_the_role(roles, source, members, left / total), urgency=urgency)


def _about_uneven_work(
    roles: Roles, source: _Source, members: list[RoleMember], even: float
) -> Finding | None:
    starts, total = role_times.iterations(roles), len(roles.moments)
    by_iteration: defaultdict[int, Counter[RoleMember]] = defaultdict(Counter)
    for moment, busy in source.working.items():
        by_iteration[bisect_right(starts, roles.moments[moment].time)].update(busy)
    leading = (counts.most_common(2) for counts in by_iteration.values())
    lasts = Counter(top[0][0] for top in leading if len(top) == 1 or top[0][1] > top[1][1])
    if (count := lasts.total()) < _FEWEST_ITERATIONS:
        return None
    last, times = lasts.most_common(1)[0]
    counts = Counter(member for busy in source.working.values() for member in busy)
    usual = fmean(counts[member] for member in members if member is not last)
    chance = len(members) * _at_least(times, count, 1 / len(members))
    if times >= _MOSTLY * count and chance < _CHANCE and counts[last] >= _LATER * usual:
        alone = sum(busy == [last] for busy in source.working.values())
        gain = min(alone, counts[last] - usual)
        owner = _owner(source, members, last)
        finding = _finding(
            roles,
            "straggler",
            gain / total,
            owner,
            f"{_who_waits(roles)} for one slow worker, {last}, in {owner.name}",
            f"It was the last to finish in {times} of {count} iterations. While the trainers wait, "
            f"it works for {_in_a_step(roles, counts[last] / total)}, and the others of "
            f"its role for {_in_a_step(roles, usual / total)}.",
            _FOR_ONE_WORKER,
            [last.status.rank] if last.status.world_size > 1 else [],
        )
        return replace(finding, process=str(last))
    if len(source.working) < _LATER * even or times >= _MOSTLY * count:
        return None
    owner, share = _owner(source, members, None), (len(source.working) - even) / total
    together = sum(len(busy) > 1 for busy in source.working.values()) / len(source.working)
    return _finding(
        roles,
        "moving_imbalance",
        share,
        owner,
        f"{_who_waits(roles)} for a long tail that moves among the {len(members)} processes of "
        f"{source.name}, in {owner.name}",
        f"In {count} iterations, {len(lasts)} different ones were the last to finish, and none "
        f"more than {times} times. The wait takes {_in_a_step(roles, len(source.working) / total)}"
        f", and would take {_in_a_step(roles, even / total)} if their work were even.",
        _FOR_A_TAIL if together > 0.03 else f"They are hardly ever at work together. {_FOR_TURNS}",
    )


def _about_the_role(
    roles: Roles, source: _Source, members: list[RoleMember], share: float
) -> Finding:
    owner = _owner(source, members, None)
    who = str(members[0]) if len(members) == 1 else f"the {len(members)} processes of {source.name}"
    runs_a_model = runs_the_model(owner.samples)
    looks = (each.at[moment] for moment, busy in source.working.items() for each in busy)
    with_a_stack = sum(bool(look and look.stack) for look in looks)
    there = f", {owner.us / with_a_stack:.0%} of it there" if with_a_stack else ""
    calls = any(each.is_doing(n, WorkState.CALLING) for n in source.working for each in members)
    return _finding(
        roles,
        "user_code",
        share,
        owner,
        f"{_who_waits(roles)} for {who}, in {owner.name}",
        f"That role works for {_in_a_step(roles, len(source.working) / len(roles.moments))} while "
        f"no trainer does{there}{owner.inside}."
        + (" A part of that is a wait for a server or a program that is not seen." if calls else "")
        + (
            " It works all the time, so it is named only as the busiest role."
            if source.is_always_at_work
            else ""
        ),
        FOR_TEXT
        if generates_text(owner.samples)
        else FOR_THE_MODEL
        if runs_a_model
        else _FOR_OTHER_WORK,
    )


def _owner(source: _Source, members: list[RoleMember], slow: RoleMember | None) -> Owner:
    """Finds the function with the most time, or in which the slow worker exceeds the others."""
    samples = [
        role_times.sample_of(look, member is slow)
        for moment, busy in source.working.items()
        for member in busy
        if (look := member.at[moment]) and look.stack
    ]

    def excess(owner: Owner) -> float:
        own = sum(sample.step for sample in owner.samples)
        return own - (owner.us - own) / (len(members) - 1) if slow else owner.us

    calls = role_times.WorkerCalls(members)
    found = owners.outer_owners(samples, calls)
    is_read = slow is None or any(sample.step for sample in samples)
    return max(found, key=excess) if found and is_read else Owner([], [], [])


def _finding(
    roles: Roles,
    kind: str,
    share: float,
    owner: Owner,
    summary: str,
    evidence: str,
    remedy: str,
    ranks: Sequence[int] = (),
) -> Finding:
    idle = [
        f"{each.name} {each.waiting_s / (each.working_s + each.waiting_s):.0%}"
        for each in role_times.times(roles)
        if each.device_idle_s
    ]
    devices = f" Devices stand idle for this share of the time: {', '.join(idle)}." if idle else ""
    return Finding(
        kind=kind,
        claim="regression" if kind == "straggler" else "cost",
        summary=summary,
        evidence=f"{evidence}{devices} This rests on {len(roles.moments)} samples of every "
        "process, "
        f"in {duration(roles.seconds)}.",
        remedy=remedy,
        share=round(share, 4),
        ranks=list(ranks),
        where=owner.where,
        call_path=owner.call_path,
        basis=Basis.ROLES,
        part_of=(
            FOR_ROLES,
            "user_code",
            "data_loading",
            "communication",
            "other",
            UNKNOWN,
            *PASSES,
        ),
        row=f"{kind} {summary}",
    )


def _who_waits(roles: Roles) -> str:
    return f"Training ({roles.trainers[0].role}) waits"


def _in_a_step(roles: Roles, share: float) -> str:
    if roles.step_us is None:
        return f"{share:.0%} of the time"
    return f"{duration_us(share * roles.step_us)} a step"


def _at_least(times: int, count: int, chance: float) -> float:
    """Gives the tail of the binomial distribution. A hundred tries settle it."""
    times, count = (times * 100 // count, 100) if count > 100 else (times, count)
    hits = range(times, count + 1)
    return sum(comb(count, n) * chance**n * (1 - chance) ** (count - n) for n in hits)


# Of the function's time.
_SMALLEST_SHARE = 0.35


class Blocked(Explanation):
    """What a function that is slow because it waits is waiting for: storage, a peer or a lock."""

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        if not finding.where or finding.share_of is None or evidence.run is None:
            return finding
        if finding.kind in ("worker_startup", "start_up"):
            return finding
        changes, is_past = evidence.run.summary.changes, finding.basis is Basis.PAST
        since = changes[-1].step if changes and finding.share_of == "step" and not is_past else 0
        for timeline in evidence.timelines:
            if timeline.header.rank in finding.ranks and (
                found := _longest_wait(timeline, since, finding.where[0])
            ):
                wait, share = found
                target = wait.kind, wait.target, wait.detail
                return finding.with_more(
                    f"For {share:.0%} of its time, it waits for "
                    f"{incidents.describe_awaited(target)}.",
                    f"{incidents.awaited_remedy(target)} {finding.remedy}",
                    because=incidents.awaited_in_brief(target),
                )
        return finding


def _longest_wait(timeline: RunTimeline, since: int, place: Place) -> tuple[Wait, float] | None:
    periods, stacks = timeline.periods_of(since, inf), timeline.log.stacks
    if not any(period.waits for period in periods):
        return None
    frames = {frame for stack in stacks.values() for frame in stack}
    function = place.file, place.function
    its = {f for f in frames if ((p := classify.place(f)).file, p.function) == function}
    nodes = {node for node, stack in stacks.items() if not its.isdisjoint(stack)}
    alike = defaultdict(list)
    for wait in (wait for period in periods for wait in period.waits if wait.node in nodes):
        alike[wait.kind, wait.target].append(wait)
    waits = max(alike.values(), key=lambda same: sum(wait.us for wait in same), default=[])
    whole_us = sum(us for period in periods for node, _, _, us in period.samples if node in nodes)
    share = min(sum(wait.us for wait in waits) / (whole_us or inf), 1)
    if share < _SMALLEST_SHARE:
        return None
    return next((wait for wait in reversed(waits) if wait.detail), waits[-1]), share
