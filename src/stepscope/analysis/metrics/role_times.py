"""How long each role of a job works and waits, in all and over one iteration."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from msgspec import Struct

from stepscope import classify
from stepscope.analysis.metrics import owners
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.model.profile import Loop, Sample, helpers_in
from stepscope.analysis.model.roles import RoleMember, Roles
from stepscope.store.role_log import RoleSample, WorkState
from stepscope.store.samples import ThreadState

_MOST_CELLS, _LOOKS_IN_A_CELL = 48, 3
_FEWEST_ITERATIONS, _ALIKE = 2, 1.5
# Looks that were taken in one step differ by this much in when it began, at most.
_SAME_STEP_S = 0.005


class RoleTime(Struct):
    name: str
    processes: int
    # These are the means of its processes, over the time that the role logs hold.
    working_s: float
    waiting_s: float
    # Summed over its devices. None for a role that has none.
    device_idle_s: float | None = None
    # Where most of its work is.
    where: list[classify.Place] = []


class RoleLanes(Struct):
    """All iterations of about the usual length, laid over one another."""

    iteration_us: float
    iterations: int
    # By role: for equal parts of the iteration, the share of its processes that work.
    working: dict[str, list[float | None]]


class WorkerCalls:
    """The loop of a worker is whatever it waits in."""

    def __init__(self, members: list[RoleMember]) -> None:
        looks = [look for member in members for look in member.looks if look.stack]
        self.loop = Loop(look.stack for look in looks if look.doing is WorkState.WAITING)
        self.helpers = helpers_in((look.stack for look in looks), self.loop)


def sample_of(look: RoleSample, process: int = 0) -> Sample:
    """Makes a sample of a role's sample, with the number of its process as its `step`."""
    return Sample(look.stack, ThreadState.UNKNOWN, classify.activity(look.stack), 0, process, 1)


def times(roles: Roles) -> list[RoleTime]:
    each_s = roles.seconds / (len(roles.moments) or 1)
    found = []
    for name, members in roles.by_role.items():
        seen = [[n for n, look in enumerate(each.at) if look] for each in members]
        pairs = [(each, its) for each, its in zip(members, seen, strict=True) if its]
        work = [[n for n in its if roles.is_at_work(each, n)] for each, its in pairs]
        working_s = each_s * fmean(list(map(len, work)) or [0])
        waiting_s = each_s * fmean([len(its) for _, its in pairs] or [0]) - working_s
        devices = sum(each.status.on_a_device for each in members)
        looks = (each.at[n] for (each, _), its in zip(pairs, work, strict=True) for n in its)
        samples = [sample_of(look) for look in looks if look and look.stack]
        places = owners.outer_owners(samples, WorkerCalls(members))
        found.append(
            RoleTime(
                name=name,
                processes=len(members),
                working_s=round(working_s, 3),
                waiting_s=round(waiting_s, 3),
                device_idle_s=round(devices * waiting_s, 3) if devices else None,
                where=places[0].where if places else [],
            )
        )
    return found


def iterations(roles: Roles) -> list[float]:
    """Gives their starts. One begins with each step in which the trainers wait."""
    return _starts([roles.moments[moment] for moment in roles.waits])


def _starts(looks: list[RoleSample]) -> list[float]:
    starts = sorted(look.step_began for look in looks if look.step_began)
    return starts[:1] + [later for start, later in pairwise(starts) if later - start > _SAME_STEP_S]


def _spans(roles: Roles) -> list[tuple[float, float]]:
    # Where ordinary steps wait, each is an iteration, though the looks may miss many of them.
    step_s, waiting = (roles.step_us or 0) / 1e6, [roles.moments[moment] for moment in roles.waits]
    into_s = [look.time - look.step_began for look in waiting if look.step_began]
    if step_s and median(into_s or [0]) <= step_s:
        return [(start, start + step_s) for start in _starts(roles.moments)]
    return list(pairwise(iterations(roles)))


def lanes(roles: Roles, findings: Sequence[Finding] = ()) -> RoleLanes | None:
    """Lays the roles out as lanes over one iteration.

    A process that a finding blames has a lane of its own.
    """
    spans = _spans(roles)
    usual_s = median([end - start for start, end in spans] or [0])
    spans = [(start, end) for start, end in spans if 1 / _ALIKE < (end - start) / usual_s < _ALIKE]
    starts, places = [start for start, _ in spans], dict[int, float]()
    for moment, look in enumerate(roles.moments):
        start, end = spans[index - 1] if (index := bisect_right(starts, look.time)) else (0, 0)
        if look.time < end:
            places[moment] = (look.time - start) / (end - start)
    count = min(len(places) // _LOOKS_IN_A_CELL, _MOST_CELLS)
    if len(spans) < _FEWEST_ITERATIONS or count < _LOOKS_IN_A_CELL:
        return None
    cells: list[list[int]] = [[] for _ in range(count)]
    for moment, place in places.items():
        cells[int(place * count)].append(moment)

    def share(members: list[RoleMember], moments: list[int]) -> float | None:
        seen = [roles.is_at_work(each, n) for each in members for n in moments if each.at[n]]
        return round(fmean(seen), 2) if seen else None

    blamed, groups = {each.process: each for each in findings}, dict[str, list[RoleMember]]()
    for name, members in roles.by_role.items():
        apart = [each for each in members if str(each) in blamed] if len(members) > 1 else []
        for member in apart:
            places_of_it = "".join(f", in {place}" for place in blamed[str(member)].where[:1])
            groups[f"{member}{places_of_it}"] = [member]
        if rest := [each for each in members if each not in apart]:
            groups[f"{name}, the others" if apart else name] = rest
    working = {name: [share(its, cell) for cell in cells] for name, its in groups.items()}
    return RoleLanes(round(1e6 * usual_s), len(spans), working)
