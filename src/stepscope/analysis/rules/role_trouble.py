"""In a job with several roles, finds the process that died or hangs, behind those that wait."""

import re
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.model.incidents import Ending
from stepscope.analysis.model.roles import RoleMember, Roles
from stepscope.analysis.rules import endings, hang
from stepscope.analysis.rules.rule import Rule
from stepscope.classify import Origin, Stack
from stepscope.classify.whole_job import went_on_after
from stepscope.store.role_log import WorkState
from stepscope.store.status import GONE
from stepscope.util.wording import clock, duration

# What a process raises when another has gone.
_LOST_ANOTHER = re.compile(
    r"Actor(Died|Unavailable)Error|RayActorError|WorkerCrashedError|ProcessExitedException|EOFError"
    r"|BrokenP|Connection\w*Error|RemoteDisconnected|URLError|EngineDeadError"
)
# It is noticed this much later, at most, that a process has died than that another has crashed.
_AT_ONCE_S = 1.0
_BRIEF_S = 10.0
# A place is a process's usual one if it spent this share of its time there before the stall.
_USUAL, _FEWEST_LOOKS = 0.03, 5
_MESSAGES = ("asyncio", "multiprocessing", "ray", "selectors", "socket", "torch", "zmq")
_FOR_A_HANG = (
    "Look at why that process stays there: a tool, a sandbox or a server that does not answer, a "
    "lock, or a loop. Give such calls a time-out, so that one sample cannot hold up the job."
)


class RoleTrouble(Rule):
    kinds = ("hang", "crash", "killed", "out_of_memory")
    needs = ("roles",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if (roles := evidence.roles) is None or evidence.about != "run":
            return
        job = [member.status for member in roles.members]
        failed = [each for each in roles.members if each.status.health in ("crashed", "killed")]
        did_without = went_on_after(job)
        survived = [each for each in failed if did_without(each.status)]
        for member in survived[-1:]:
            found = _about_an_ending(member)
            # A child for one sample may fail as a matter of course.
            is_brief = member.status.last_seen - (member.status.watched_from or 0) < _BRIEF_S
            found = found.with_more("The job went on without it.")
            yield replace(found, urgency=Urgency.WAS_SURVIVED, is_a_note=is_brief)
        first = _first_to_fail([each for each in failed if not did_without(each.status)])
        stuck = _about_a_hang(roles, evidence, first)
        if stuck is not None:
            yield stuck
        elif first is not None and first not in roles.trainers:
            yield _about_an_ending(first).with_more(_what_followed(roles, first))

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        members = evidence.roles.members if evidence.roles else []
        job = [member.status for member in members]
        ended = [m for m in members if m.status.health == "ended"]
        last_step_at = max((status.last_step_at or 0 for status in job), default=0)
        ended = [member for member in ended if member.status.last_seen < last_step_at - _BRIEF_S]
        if ended:
            yield (
                f"{len(ended)} of the job's workers ended with no exit handler, and the job went "
                f"on. The last was {ended[-1]}, at {clock(ended[-1].status.last_seen)}."
            )


def _first_to_fail(failed: list[RoleMember]) -> RoleMember | None:
    """Gives None where all were ended together, as by a scheduler."""

    def order(member: RoleMember) -> float:
        ending, crash = Ending(member.status), member.status.crash
        follows = (crash and _LOST_ANOTHER.search(crash.kind)) or ending.only_followed
        follows = follows or member.status.signal == signal.SIGTERM
        return member.status.last_seen + (_AT_ONCE_S if follows else 0.0)

    if not failed:
        return None
    first, *later = sorted(failed, key=order)
    if first.fatal or any(each.status.crash for each in failed):
        return first
    trainers = [each.status for each in later if each.status.step]
    is_with_them = any(each.last_seen - first.status.last_seen < _AT_ONCE_S for each in trainers)
    return None if is_with_them else first


def _about_an_ending(member: RoleMember) -> Finding:
    ending = Ending(member.status, member.fatal)
    if member.looks:
        ending.status = replace(ending.status, stack=list(member.looks[-1].stack))
    found = endings.about([ending], f"A process of {member}", [], {})
    ranks = found.ranks if member.status.world_size > 1 else []
    return replace(found, ranks=ranks, basis=Basis.ANOTHER_ROLE)


def _what_followed(roles: Roles, first: RoleMember) -> str:
    fates = {"stalled": "stands still", "crashed": "crashed", "killed": "was ended"}
    said = dict.fromkeys(
        f"{member.role} {fates[member.status.health]}"
        for member in roles.members
        if member is not first and member.status.health in fates
    )
    alike = [
        status
        for status in (member.status for member in roles.members if member is not first)
        if status.health == first.status.health == "killed"
        if status.signal == first.status.signal
        if abs(status.last_seen - first.status.last_seen) < _AT_ONCE_S
    ]
    if alike:
        return f"It may not have been the first: {len(alike)} more ended so in the same second."
    return f"All else only followed from that: {', '.join(said)}." if said else ""


def _about_a_hang(roles: Roles, evidence: Evidence, failed: RoleMember | None) -> Finding | None:
    """Applies where the trainers only wait, and stood still before anything ended."""
    if not roles.trainers or not any(each.looks for each in roles.trainers):
        return None
    lead = max(roles.trainers, key=lambda member: member.status.last_step_at or 0).status
    since = lead.last_step_at or lead.watched_from or 0
    until = failed.status.last_seen if failed else max(m.status.updated for m in roles.members)
    has_hung = until - since > (lead.stalled_after_s or 0) if failed else evidence.standstills
    places = {member: _standing(member, since, until) for member in roles.members}
    if not has_hung or any(places[each][0] is WorkState.WORKING for each in roles.trainers):
        return None
    others = [each for each in roles.members if each not in roles.trainers and places[each][1]]
    suspects = sorted(others, key=lambda member: _suspicion(member, *places[member], since))
    frozen = [member for member in others if member.status.is_suspended]
    culprit = next(iter([*frozen, *suspects[::-1]]), None)
    if culprit is not None and not (frozen or _suspicion(culprit, *places[culprit], since)):
        culprit = None
    # Elsewhere, and in a collective, a trainer may itself be at fault. The rule for ranks tells.
    wait_as_usual = all(
        stack and stack in roles.stacks_of_the_wait and classify.package(stack[-1]) != "torch"
        for _, stack in map(places.__getitem__, roles.trainers)
    )
    if culprit is None and (failed or not wait_as_usual):
        return None
    waiting = Counter(
        f"{member.role} waits{classify.at(place)}"
        for member, (doing, place) in places.items()
        if member is not culprit and doing is not WorkState.WORKING and place
    )
    is_over = all(member.status.state in GONE for member in roles.trainers)
    after = f"after step {lead.step}" if lead.step else "before its first step"
    heading = f"The job {'stood' if is_over else 'has stood'} still for {duration(until - since)}"
    places_of_waits = "; ".join(list(waiting)[: hang.MOST_GROUPS])
    found = Finding(
        kind="hang",
        summary=f"{heading}, {after}: the trainers wait for another role, but no process stands "
        "out, so this is inconclusive",
        evidence=f"All seem to wait: {places_of_waits}.",
        remedy="Run `stepscope stacks DIR --all-threads`. A coroutine that awaits "
        "something has no stack, and a process that is not watched cannot be named.",
        basis=Basis.ANOTHER_ROLE,
        urgency=Urgency.HAS_STOPPED_THE_JOB,
        share_of=None,
    )
    if culprit is None:
        return found
    stack, how = places[culprit][1], "suspended" if frozen else "stuck"
    return replace(
        found,
        summary=f"{heading}, {after}: {culprit} is {how}{classify.at(stack)}",
        evidence=f"The others only wait: {places_of_waits}.",
        remedy=_FOR_A_HANG,
        ranks=[culprit.status.rank] if culprit.status.world_size > 1 else [],
        where=classify.where(stack),
        process=str(culprit),
    )


def _own_calls(stack: Stack) -> Stack:
    own = tuple(frame for frame in stack if classify.origin(frame) is Origin.USER)
    return own or stack


def _standing(member: RoleMember, since: float, until: float) -> tuple[WorkState, Stack]:
    """Gives what it mostly did in the later half of the stall."""
    before_the_end = list(takewhile(lambda look: look.time <= until, member.looks))
    looks = [look for look in before_the_end if look.time > (since + until) / 2]
    looks = [look for look in looks if look.stack] or looks
    counts = Counter((look.doing, look.stack) for look in looks)
    return counts.most_common(1)[0][0] if counts else (WorkState.WAITING, ())


def _suspicion(member: RoleMember, doing: WorkState, stack: Stack, since: float) -> int:
    """Gives 0 for a process that waits for work as it always has, or that goes on as before."""
    earlier = [look for look in member.looks if look.time < since and look.stack]
    later = [look for look in member.looks if look.time > since and look.stack]
    later = later[len(later) // 2 :]
    place = _own_calls(stack)
    share_before = sum(_own_calls(each.stack) == place for each in earlier) / (len(earlier) or 1)
    functions = [classify.function_of(frame) for frame in place]
    stays = sum([*map(classify.function_of, _own_calls(each.stack))] == functions for each in later)
    if stays < 0.8 * len(later):
        return 0
    if doing is WorkState.WORKING:
        return 4 if share_before < 0.9 else 0
    if doing is WorkState.CALLING:
        return 3 if share_before < _USUAL else 2
    if share_before >= _USUAL or len(earlier) < _FEWEST_LOOKS:
        return 0
    # It may wait for another process in a place that is rare, but hardly in the midst of its work.
    work = [_own_calls(each.stack) for each in earlier if each.doing is WorkState.WORKING]
    is_within_its_work = len(place) > 1 and any(each[:1] == place[:1] for each in work)
    waits_for_a_message = classify.package(stack[-1]) in _MESSAGES
    is_a_worker = not member.status.kin.starts_workers
    return int(is_a_worker and (is_within_its_work or not waits_for_a_message))
