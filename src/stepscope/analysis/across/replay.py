"""Runs the recorded calls again, with other amounts of work between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.matching import Matches
from stepscope.analysis.model.calls import BATCHED, RECEIVE, SEND, Column
from stepscope.analysis.model.spans import Array

# From this size on, a collective's members are worth handling as arrays.
_LARGE = 16
# A call that starts this soon after another has ended was queued behind it.
_QUEUED_NS = 20_000
# Of a step: the shortest wait that is looked for; and of a wait, what counts as the same moment.
_UNRECORDED_SHARE, _AT_ONCE_SHARE = 0.02, 0.003


@dataclass
class Work:
    """Holds the ranks' own work, in nanoseconds."""

    # By call: the work since the start of the call before, and that which runs beside it.
    before: Array
    beside: Array
    # By member: after its last call has started.
    after: Array

    def copy(self) -> "Work":
        return Work(self.before.copy(), self.beside.copy(), self.after.copy())


def recorded_work(calls: JobCalls, matches: Matches) -> Work:
    at_start = calls.column(Column.WORK_AT_START).astype(float)
    before = np.diff(at_start, prepend=0)
    before[calls.bounds[:-1]] = at_start[calls.bounds[:-1]]
    after = (
        np.array([exchange.work_ns for exchange in calls.exchanges])
        - at_start[calls.bounds[1:] - 1]
    )
    before -= np.minimum(unrecorded_waits(calls, matches), before)
    return Work(before, calls.column(Column.WORK_AT_END) - at_start, after)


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

    def length_ns(self, work: Work, transfer: Array | None = None) -> float:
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
