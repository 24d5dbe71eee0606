"""Runs the recorded calls again, with other amounts of work between them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from stepscope.analysis.model.calls import BATCHED, RECEIVE, SEND, Column
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import Numbering
from stepscope.analysis.ranks.matching import JobCalls, Matches, groups_of

# From this size on, a collective's members are worth handling as arrays.
_LARGE = 16
# A call that starts this soon after another has ended was queued behind it.
_QUEUED_NS = 20_000
# Of a step: the shortest wait that is looked for; and of a wait, what counts as the same moment.
_UNRECORDED_SHARE, _AT_ONCE_SHARE = 0.02, 0.003


@dataclass
class OwnWork:
    """Holds the ranks' own work, in nanoseconds."""

    # By call: the work since the start of the call before, and that which runs beside it.
    before: Array
    beside: Array
    # By member: after its last call has started.
    after: Array

    def copy(self) -> "OwnWork":
        return OwnWork(self.before.copy(), self.beside.copy(), self.after.copy())


def recorded_work(calls: JobCalls, matches: Matches) -> OwnWork:
    at_start = calls.column(Column.WORK_AT_START).astype(float)
    before = np.diff(at_start, prepend=0)
    before[calls.bounds[:-1]] = at_start[calls.bounds[:-1]]
    after = (
        np.array([exchange.work_ns for exchange in calls.exchanges])
        - at_start[calls.bounds[1:] - 1]
    )
    before -= np.minimum(unrecorded_waits(calls, matches), before)
    return OwnWork(before, calls.column(Column.WORK_AT_END) - at_start, after)


def unrecorded_waits(calls: JobCalls, matches: Matches) -> Array:
    """Gives the idle time before each call that is no work, but a wait for something untraced.

    It shows as several ranks going on at the same moment, after they had stopped at different ones.
    """
    idle, waits = calls.column(Column.IDLE_BEFORE), np.zeros(len(calls))
    least = _UNRECORDED_SHARE * 1000 * calls.digests[0].mean_us()
    collectives = ~calls.named(SEND, RECEIVE, BATCHED)
    if not (suspects := np.flatnonzero(collectives & (idle > least))).size:
        return waits
    rows = np.flatnonzero(collectives)
    rows = rows[np.argsort(calls.start[rows], kind="stable")]
    at_once = _AT_ONCE_SHARE * idle
    reach = np.array([[-1], [1]]) * at_once[suspects]
    firsts, lasts = np.searchsorted(calls.start[rows], calls.start[suspects] + reach).tolist()
    for row, first, last in zip(suspects.tolist(), firsts, lasts, strict=True):
        others = rows[first:last]
        # Not those that go on because this very call has let them.
        freed = (matches.of_call[others - 1] == matches.of_call[row]) & (matches.of_call[row] >= 0)
        others = others[(calls.member[others] != calls.member[row]) & ~freed]
        if np.abs(idle[others] - idle[row]).max(initial=0) > at_once[row]:
            waits[row] = idle[row]
    return waits


class Replay:
    """A collective ends when its last member has come and the data has moved. A rank that needs
    its result falls behind by its wait, and stays so."""

    def __init__(self, calls: JobCalls, matches: Matches) -> None:
        self._calls, count = calls, len(calls)
        # A call with no match is one by itself, and takes as long as it did.
        alone = np.flatnonzero(matches.of_call < 0)
        self.match = matches.of_call.copy()
        self.match[alone] = len(matches.size) + np.arange(len(alone))
        self.transfer = np.append(matches.transfer, (calls.end - calls.start)[alone]).astype(float)
        moment = np.append(np.maximum(matches.first_end, matches.last_start), calls.end[alone])[
            self.match
        ]
        self._order = np.lexsort((self.match, moment))
        self._bounds = np.append(
            np.flatnonzero(np.diff(self.match[self._order], prepend=-1)), count
        )
        self._blocks = calls.column(Column.BLOCKS) > 0
        # For each call: the last of its rank's that had ended when it began. A member's own start
        # stands in where there is none, at the index `count + member`.
        self._earlier, self._queued = np.zeros(count, np.int64), np.zeros(count, bool)
        for member in range(len(calls.ranks)):
            rows = calls.rows_of(member)
            by_end = np.argsort(moment[rows], kind="stable")
            ended = np.searchsorted(moment[rows][by_end], calls.start[rows] + _QUEUED_NS, "right")
            ended = np.minimum(ended, np.searchsorted(moment[rows][by_end], moment[rows]))
            earlier = by_end[ended - 1] + rows.start
            self._earlier[rows] = np.where(ended > 0, earlier, count + member)
            self._queued[rows] = (ended > 0) & (calls.start[rows] - calls.end[earlier] < _QUEUED_NS)
        began = np.array([exchange.span_ns[0] - calls.epoch_ns for exchange in calls.exchanges])
        self._began = (began - calls.offsets).astype(float)

    def length_ns(self, work: OwnWork, transfer: Array | None = None) -> float:
        """Gives the length of the whole window, on a mean rank."""
        calls, count = self._calls, len(self._calls)
        transfer = self.transfer if transfer is None else transfer
        so_far = np.cumsum(work.before)
        starts = so_far - np.append([0], so_far)[calls.bounds[:-1]][calls.member]
        whole = starts[calls.bounds[1:] - 1] + work.after
        needed = np.where(
            self._blocks, np.minimum(starts + work.beside, whole[calls.member]), np.inf
        )
        # How far each rank's time is ahead of its work: now, and as each call had ended.
        behind, behind_at = self._began.copy(), np.append(np.zeros(count), self._began)
        done = np.full(count + len(behind), -np.inf)
        queued_behind = np.where(self._queued, self._earlier, count)
        order, bounds, member, earlier = (
            self._order,
            self._bounds.tolist(),
            calls.member,
            self._earlier,
        )
        views = [
            np.ascontiguousarray(each).data
            for each in (
                order,
                member,
                earlier,
                queued_behind,
                starts,
                needed,
                behind,
                behind_at,
                done,
            )
        ]
        took = transfer[self.match[order[self._bounds[:-1]]]].tolist()
        for first, last, moving in zip(bounds, bounds[1:], took, strict=False):
            if last - first < _LARGE:
                _small(first, last, moving, *views)
                continue
            rows = order[first:last]
            members = member[rows]
            end = (
                np.maximum(starts[rows] + behind_at[earlier[rows]], done[queued_behind[rows]]).max()
                + moving
            )
            behind[members] = behind_at[rows] = np.maximum(behind[members], end - needed[rows])
            done[rows] = end
        return float(np.mean(whole + behind - self._began))


def _small(first: int, last: int, moving: float, *views: Any) -> None:
    order, member, earlier, queued_behind, starts, needed, behind, behind_at, done = views
    rows = order[first:last]
    end = moving + max(max(starts[r] + behind_at[earlier[r]], done[queued_behind[r]]) for r in rows)
    for row in rows:
        behind[member[row]] = behind_at[row] = max(behind[member[row]], end - needed[row])
        done[row] = end


class Balance:
    """Compares ranks that make the same calls, and so have one role, such as a pipeline stage."""

    def __init__(self, calls: JobCalls, matches: Matches) -> None:
        self._calls, self.work = calls, recorded_work(calls, matches)
        self._direct = calls.named(SEND, RECEIVE, BATCHED)
        self.is_a_pipeline = bool(calls.named(SEND, RECEIVE).any())
        patterns, slots, self._count = Numbering(), dict[int, int](), 0
        # Calls that have one place in steps of one pattern share a slot.
        self._slot = np.zeros(len(calls), np.int64)
        self._in_the_pipeline = np.zeros(len(calls), bool)
        # By member and step: its work.
        self.by_step: list[dict[int, float]] = []
        roles, stages = defaultdict(list), self._stages(matches)
        for member in range(len(calls.ranks)):
            rows, own, work = calls.rows_of(member), [], {}
            for part in groups_of(calls.step[rows]):
                part = part + rows.start
                pattern = patterns[stages[member], self._pattern(part)]
                if pattern not in slots:
                    slots[pattern], self._count = self._count, self._count + len(part)
                self._slot[part] = slots[pattern] + np.arange(len(part))
                direct = np.flatnonzero(self._direct[part])
                self._in_the_pipeline[part[: direct[-1] + 2 if len(direct) else 0]] = True
                if (step := int(calls.step[part[0]])) >= 0 or len(part) == rows.stop - rows.start:
                    own.append(pattern)
                    work[step] = float(self.work.before[part].sum())
            self.by_step.append(work)
            roles[stages[member], max(own, key=own.count, default=-1)].append(member)
        # The first call's work lacks the end of the step before, so it is only like other firsts.
        firsts = calls.bounds[:-1]
        self._slot[firsts] += self._count
        self.roles: list[list[int]] = [roles[key] for key in sorted(roles, key=itemgetter(0))]

    def _stages(self, matches: Matches) -> list[int]:
        # A stage's first message in a step comes from the stage before it.
        calls, receives, earlier = self._calls, self._calls.named(RECEIVE), {}
        sends = np.flatnonzero(calls.named(SEND) & (matches.of_call >= 0))
        sender = dict(
            zip(matches.of_call[sends].tolist(), calls.member[sends].tolist(), strict=True)
        )
        for member in range(len(calls.ranks) if self.is_a_pipeline else 0):
            rows = calls.rows_of(member)
            for first in (
                rows.start + np.flatnonzero(self._direct[rows] & (calls.step[rows] >= 0))[:1]
            ):
                if receives[first] and matches.of_call[first] in sender:
                    earlier[member] = sender[matches.of_call[first]]
        stages = []
        for member in range(len(calls.ranks)):
            chain = [member]
            while chain[-1] in earlier and earlier[chain[-1]] not in chain:
                chain.append(earlier[chain[-1]])
            stages.append(0 if chain[-1] in earlier else len(chain) - 1)
        return stages

    def _pattern(self, rows: Array) -> bytes:
        # Where a send and a receive begin at once, their order means nothing.
        order = np.lexsort((self._calls.name[rows], self._calls.start[rows]))
        return bytes(self._calls.name[rows[order]].astype(np.int16).tobytes())

    def step_work(self, role: list[int]) -> Array:
        """Gives a row for each member, and a column for each step that all have."""
        steps = sorted(set.intersection(*(set(self.by_step[member]) for member in role)))
        return np.array([[self.by_step[member][step] for step in steps] for member in role])

    def like_the_others(self, slow: Collection[int]) -> OwnWork:
        """Gives the job's work as if those members worked like the rest of their role."""
        is_slow = np.isin(np.arange(len(self._calls.ranks)), list(slow))
        return self._evened(self.work, changed=is_slow, model=~is_slow)

    def even_within_roles(self, work: OwnWork) -> OwnWork:
        everyone = np.ones(len(self._calls.ranks), bool)
        return self._evened(work, changed=everyone, model=everyone)

    def even_between_roles(self, work: OwnWork) -> OwnWork:
        """Evens the work out between pipeline stages.

        Each stage gets the mean stage's work, up to the end of the pipeline's part of a step.
        """
        work, loads = work.copy(), self.role_loads(work)
        scale = np.ones(len(self._calls.ranks))
        for role, load in zip(self.roles, loads, strict=True):
            scale[role] = np.average(loads, weights=list(map(len, self.roles))) / (load or 1)
        factor = np.where(self._in_the_pipeline, scale[self._calls.member], 1)
        work.before *= factor
        work.beside *= factor
        work.after *= np.where(self._direct[self._calls.bounds[1:] - 1], scale, 1)
        return work

    def role_loads(self, work: OwnWork) -> list[float]:
        """Gives the work of each role's mean member, in the pipeline's part of the whole window."""
        calls = self._calls
        loads = np.bincount(calls.member, work.before * self._in_the_pipeline)
        loads += work.after * self._direct[calls.bounds[1:] - 1]
        return [float(loads[role].mean()) for role in self.roles]

    def _evened(self, work: OwnWork, *, changed: Array, model: Array) -> OwnWork:
        even, member = work.copy(), self._calls.member
        counts = np.bincount(self._slot, model[member], 2 * self._count)
        rows = changed[member] & (counts[self._slot] > 0)
        for old, new in ((work.before, even.before), (work.beside, even.beside)):
            means = np.bincount(self._slot, old * model[member], len(counts)) / np.maximum(
                counts, 1
            )
            new[rows] = means[self._slot[rows]]
        for role in map(np.array, self.roles):
            if model[role].any():
                even.after[role[changed[role]]] = work.after[role[model[role]]].mean()
        return even
