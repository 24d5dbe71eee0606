"""The processes of a job that hangs, grouped by where they stand."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.roles import Roles
from stepscope.analysis.model.standstill import RankState, Standstill
from stepscope.classify import Stack
from stepscope.store.ranks import named_ranks
from stepscope.store.role_log import Doing
from stepscope.store.samples import Frame

_MOST_GROUPS = 12


class WaitingGroup(Struct):
    who: str
    is_at_fault: bool
    doing: str
    place: str
    stack: list[str]


def of(evidence: Evidence, findings: Sequence[Finding]) -> list[WaitingGroup]:
    """Those at fault come first."""
    if not findings or (hang := findings[0]).kind != "hang":
        return []
    if hang.basis is Basis.ANOTHER_ROLE and evidence.roles:
        groups = _of_roles(evidence.roles, hang)
    elif evidence.standstills:
        groups = _of_ranks(evidence.standstills[0], set(hang.ranks))
    else:  # CANN's logs have no stacks.
        return []
    return sorted(groups, key=lambda group: not group.is_at_fault)[:_MOST_GROUPS]


def _of_ranks(standstill: Standstill, at_fault: set[int]) -> Iterable[WaitingGroup]:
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
                "stuck" if is_at_fault else "working" if look.doing is Doing.WORKING else "waiting"
            )
            alike[member.role, is_at_fault, doing, look.stack].append(member)
    for (role, is_at_fault, doing, stack), same in alike.items():
        who = str(same[0]) if len(same) == 1 else f"{role} ({len(same)} processes)"
        yield _group(who, is_at_fault, doing, stack)


def _group(who: str, is_at_fault: bool, doing: str, stack: Sequence[Frame]) -> WaitingGroup:
    frames = classify.without_ours(classify.with_modules(stack))
    place = "".join(map(str, classify.where(frames)[:1]))
    return WaitingGroup(who, is_at_fault, doing, place, [str(classify.place(f)) for f in frames])
