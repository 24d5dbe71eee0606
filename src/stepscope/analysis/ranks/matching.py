"""Finds the calls on different ranks that are one collective, and aligns the ranks' clocks."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.analysis.model import calls
from stepscope.analysis.model.calls import BATCHED, RECEIVE, SEND, Column
from stepscope.analysis.model.digest import Digest, Exchange, Group
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import UNKNOWN, Numbering
from stepscope.util.wording import duration_us

# The calls of all ranks in one table.


class JobCalls:
    """Each array has an entry for each call. A *member* is a rank's place in `digests`."""

    def __init__(self, digests: Sequence[Digest]) -> None:
        self.digests = [digest for digest in digests if digest.exchange]
        self.exchanges: list[Exchange] = [d.exchange for d in self.digests if d.exchange]
        self.ranks = [digest.rank for digest in self.digests]
        self._tables = list(map(calls.table, self.exchanges))
        counts = [table.shape[1] for table in self._tables]
        # Each member's calls lie between two of these, in the order of their starts.
        self.bounds = np.append([0], np.cumsum(counts)).astype(int)
        self.member = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        names, groups = Numbering(), Numbering()
        self.name = self._renumbered(
            Column.NAME, [[names[n] for n in e.names] for e in self.exchanges]
        )
        self.group = self._renumbered(
            Column.GROUP, [[groups[g] for g in e.groups] for e in self.exchanges]
        )
        steps = [
            [-1 if s.step is None else s.step for s in digest.steps] for digest in self.digests
        ]
        self.step = self._renumbered(Column.STEP, steps)
        self.names: list[str] = list(names)
        self.groups: list[Group] = list(groups)
        # From the first rank's beginning, so that a float holds them exactly.
        self.epoch_ns = self.exchanges[0].span_ns[0]
        self.start, self.end = (self.column(c) - self.epoch_ns for c in (Column.START, Column.END))
        # What was taken from each member's clock.
        self.offsets = np.zeros(len(counts), np.int64)

    def __len__(self) -> int:
        return len(self.member)

    def column(self, column: Column) -> Array:
        return np.concatenate([table[column] for table in self._tables])

    def rows_of(self, member: int) -> slice:
        return slice(self.bounds[member], self.bounds[member + 1])

    def named(self, *names: str) -> Array:
        return np.asarray(
            np.isin(self.name, [n for n, name in enumerate(self.names) if name in names])
        )

    def shift_clocks(self, offsets: Array) -> None:
        self.offsets += offsets
        self.start -= offsets[self.member]
        self.end -= offsets[self.member]

    def _renumbered(self, column: Column, numbers: list[list[int]]) -> Array:
        pairs = zip(self._tables, numbers, strict=True)
        return np.concatenate(
            [
                np.array([*new, UNKNOWN])[np.clip(table[column], -1, len(new))]
                for table, new in pairs
            ]
        )


def groups_of(keys: Array) -> list[Array]:
    """Gives the indices of each distinct key, in their order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


_SHIFTS_BEYOND = 4
_MOST_SHIFTS = 200
_NEAREST_SENDS = 8
# All are in a collective before any leaves it. A matching holds if that is true of this share.
_MOSTLY = 0.7


@dataclass
class Matches:
    # By call: its match's number, or UNKNOWN.
    of_call: Array
    # By match.
    size: Array
    last_start: Array
    first_end: Array
    last_member: Array

    @property
    def transfer(self) -> Array:
        return np.asarray(np.maximum(self.first_end - self.last_start, 0))


class _Matcher:
    def __init__(self, calls: JobCalls) -> None:
        self.calls = calls
        self.match = np.full(len(calls), UNKNOWN, np.int64)
        self.count = 0
        self._number = calls.column(Column.NUMBER)
        # For two members: how far the second's clock is ahead, and the error of that.
        self.links: list[tuple[int, int, float, float]] = []

    def by_group(self, rows: Array) -> None:
        """Matches the calls of one group across its members."""
        each = [rows[part] for part in groups_of(self.calls.member[rows])]
        if len(each) < 2:
            return
        numbered = all(
            (np.diff(self._number[own]) > 0).all() and self._number[own[0]] >= 0 for own in each
        )
        first = max(each, key=len)
        places = [
            self._number[own] - self._number[first[0]]
            if numbered
            else np.arange(len(own)) + self._shift(first, own)
            for own in each
        ]
        _, numbers = np.unique(np.concatenate(places), return_inverse=True)
        everyone = np.concatenate(each)
        whole = np.bincount(numbers)[numbers] == len(each)
        self.match[everyone[whole]] = self.count + numbers[whole]
        self.count += int(numbers.max()) + 1
        for own in each:
            self._link(first[self.match[first] >= 0], own[self.match[own] >= 0])

    def by_pair(self, sends: Array, receives: Array) -> None:
        """Matches sends with receives.

        Between two ranks, in one direction, messages keep their order.
        """
        places = np.arange(len(receives)) + self._shift(sends, receives, same_names=False)
        kept = (places >= 0) & (places < len(sends))
        sends, receives = sends[places[kept]], receives[kept]
        self.match[sends] = self.match[receives] = self.count + np.arange(len(sends))
        self.count += len(sends)
        # On a host, a send that nobody waits for yet may end long after its data has gone.
        start, end = self.calls.start, self.calls.end
        impossible = (start[sends] > end[receives]) | (start[receives] > end[sends])
        if self.calls.digests[0].device or impossible.sum() > (1 - _MOSTLY) * len(sends):
            self._link(sends, receives)

    def _shift(self, first: Array, own: Array, *, same_names: bool = True) -> int:
        # Windows hold different numbers of calls. Where they agree, the ends keep one distance.
        calls, more = self.calls, len(first) - len(own)

        def cost(shift: int) -> tuple[float, float]:
            ours, theirs = own[max(-shift, 0) :], first[max(shift, 0) :]
            ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
            if 2 * len(ours) < min(len(own), len(first)) or not len(ours):
                return np.inf, 0
            differ = calls.name[ours] != calls.name[theirs] if same_names else np.zeros(1)
            apart = calls.end[ours] - calls.end[theirs]
            return round(float(differ.mean()), 1), float(np.mean(np.abs(apart - np.median(apart))))

        if not more and (calls.step[first] == calls.step[own]).all() and not cost(0)[0]:
            return 0
        shifts = range(min(more, 0) - _SHIFTS_BEYOND, max(more, 0) + _SHIFTS_BEYOND + 1)
        # The likeliest come first, and win a tie: the same first call, and the same last one.
        return min(
            sorted(shifts, key=lambda s: min(abs(s), abs(s - more)))[:_MOST_SHIFTS], key=cost
        )

    def _link(self, first: Array, own: Array) -> None:
        # The members of a short transfer end most nearly together.
        if len(own) and len(own) == len(first):
            calls = self.calls
            lengths = np.minimum(*(calls.end[rows] - calls.start[rows] for rows in (own, first)))
            short = np.argsort(lengths)[: max(len(lengths) // 4, 3)]
            apart = (calls.end[own] - calls.end[first])[short]
            middle = float(np.median(apart))
            error = max(2 * np.median(np.abs(apart - middle)), np.median(lengths[short]))
            members = int(calls.member[first[0]]), int(calls.member[own[0]])
            self.links.append((*members, middle, float(error)))

    def offsets(self) -> Array:
        """Finds the clocks' offsets along the surest links. One within its error is taken as 0."""
        neighbours = defaultdict(list)
        for first, second, ahead, error in self.links:
            neighbours[first].append((second, ahead, error))
            neighbours[second].append((first, -ahead, error))
        found: dict[int, float] = {}
        for root in sorted(neighbours):
            waiting = [] if root in found else [(0.0, root, 0.0)]
            while waiting:
                error, member, offset = heapq.heappop(waiting)
                if member not in found:
                    found[member] = offset if abs(offset) > error else 0.0
                    for other, ahead, more in neighbours[member]:
                        heapq.heappush(waiting, (error + more, other, offset + ahead))
        return np.array([found.get(n, 0) for n in range(len(self.calls.ranks))], np.int64)

    def by_time(self, rows: Array) -> None:
        """Matches calls with no group on record, if they have one name and end together."""
        calls, members, last_start, first_end = self.calls, set[int](), 0, 0
        rows = rows[np.argsort(calls.end[rows], kind="stable")]
        numbers = []
        columns = (calls.member[rows], calls.start[rows], calls.end[rows])
        for member, start, end in zip(*(column.tolist() for column in columns), strict=True):
            if (
                not members
                or member in members
                or start > first_end
                or end - first_end > max(first_end - last_start, (end - start) / 4)
            ):
                members, last_start, first_end, self.count = set(), start, end, self.count + 1
            members.add(member)
            last_start = max(last_start, start)
            numbers.append(self.count - 1)
        self.match[rows] = numbers

    def by_nearest_send(self, sends: Array, receives: Array) -> None:
        """Matches a receive with no known peer to the send that ends with it, or just before."""
        calls, pairs = self.calls, []
        for times in (calls.end, calls.start):
            ordered = sends[np.argsort(times[sends])]
            near = np.searchsorted(times[ordered], calls.end[receives])[:, None]
            near = ordered[
                np.clip(near + np.arange(-_NEAREST_SENDS, _NEAREST_SENDS), 0, len(sends) - 1)
            ]
            own = np.broadcast_to(receives[:, None], near.shape)
            fits = (calls.member[near] != calls.member[own]) & (calls.start[near] <= calls.end[own])
            fits &= calls.end[near] >= calls.start[own]
            pairs.append(
                np.array([np.abs(times[near] - calls.end[own])[fits], near[fits], own[fits]])
            )
        everything = np.concatenate(pairs, axis=1)
        for send, receive in everything[1:, np.argsort(everything[0])].T.tolist():
            if self.match[send] == self.match[receive] == UNKNOWN:
                self.match[send] = self.match[receive] = self.count
                self.count += 1


def match(calls: JobCalls) -> Matches:
    matcher, peer = _Matcher(calls), calls.column(Column.PEER)
    sends, receives = calls.named(SEND), calls.named(RECEIVE)
    collective = ~sends & ~receives & ~calls.named(BATCHED)
    known = np.flatnonzero(collective & (calls.group >= 0))
    for part in groups_of(calls.group[known]):
        matcher.by_group(known[part])
    unknown = np.flatnonzero(collective & (calls.group < 0))
    sure_links = len(matcher.links)
    matcher.by_group(unknown)
    if len(unknown) and not _holds(calls, matcher, unknown):
        matcher.match[unknown] = UNKNOWN
        del matcher.links[sure_links:]
    rank = np.array(calls.ranks)[calls.member]
    direction = np.where(sends, rank << 31 | peer, peer << 31 | rank)
    addressed = np.flatnonzero((sends | receives) & (peer >= 0))
    for part in groups_of(direction[addressed]):
        rows = addressed[part]
        if sends[rows].any() and receives[rows].any():
            matcher.by_pair(rows[sends[rows]], rows[receives[rows]])
    # A receive from any rank takes the sends to its rank that are left, in their order.
    for receiver in np.unique(rank[receives & (peer < 0)]):
        theirs = np.flatnonzero(sends & (peer == receiver) & (matcher.match == UNKNOWN))
        if len(theirs):
            own = np.flatnonzero(receives & (peer < 0) & (rank == receiver))
            matcher.by_pair(theirs[np.argsort(calls.start[theirs], kind="stable")], own)
    calls.shift_clocks(matcher.offsets())
    left = matcher.match == UNKNOWN
    if not (matcher.match[unknown] >= 0).any():
        for part in groups_of(calls.name[unknown]):
            matcher.by_time(unknown[part])
    matcher.by_time(np.flatnonzero(calls.named(BATCHED)))
    if (left & sends & (peer < 0)).any() and (left & receives & (peer < 0)).any():
        matcher.by_nearest_send(
            *(np.flatnonzero(left & each & (peer < 0)) for each in (sends, receives))
        )
    return _summed_up(calls, matcher.match, calls.start, calls.end)


def _holds(calls: JobCalls, matcher: _Matcher, rows: Array) -> bool:
    """Tells whether calls with no group on record can be those of one group."""
    shift = matcher.offsets()[calls.member]
    own = np.full(len(calls), UNKNOWN)
    own[rows] = matcher.match[rows]
    found = _summed_up(calls, own, calls.start - shift, calls.end - shift)
    # The root of a broadcast may leave before the last rank comes.
    fits = (found.last_start <= found.first_end)[found.of_call[rows]] if len(found.size) else False
    return bool(
        np.mean((found.of_call[rows] >= 0) & (fits | calls.named("broadcast")[rows])) >= _MOSTLY
    )


def _summed_up(calls: JobCalls, match: Array, start: Array, end: Array) -> Matches:
    rows = np.flatnonzero(match >= 0)
    rows = rows[np.bincount(match[rows])[match[rows]] > 1] if len(rows) else rows
    rows = rows[np.lexsort((start[rows], match[rows]))]
    firsts = np.flatnonzero(np.diff(match[rows], prepend=-1))
    size = np.diff(firsts, append=len(rows))
    of_call = np.full(len(match), UNKNOWN, np.int64)
    of_call[rows] = np.repeat(np.arange(len(size)), size)
    last = rows[firsts + size - 1]
    first_end = np.minimum.reduceat(end[rows], firsts) if len(rows) else end[:0]
    return Matches(of_call, size, start[last], first_end, calls.member[last])


# Matches the calls of all ranks, and says how well that went.


_NOTABLE_OFFSET_NS = 1_000_000


@dataclass
class Collectives:
    calls: JobCalls
    matches: Matches
    can_be_replayed: bool


def merge(digests: list[Digest], notes: list[str]) -> Collectives | None:
    ranks = {digest.rank for digest in digests}
    if not any(digest.exchange for digest in digests) or len(ranks) < len(digests):
        return None
    calls = JobCalls(digests)
    matches = match(calls)
    matched = float((matches.of_call >= 0).mean())
    sees_work = all(digest.has_operators or digest.device for digest in calls.digests)
    # A message that is matched wrongly misleads the replay, and gaps show that some are.
    guessed = calls.named(SEND, RECEIVE) & (calls.column(Column.PEER) < 0)
    is_sound = not guessed.any() or (matches.of_call[guessed] >= 0).mean() >= 0.95
    # In Ascend's tables, a batch of messages tells neither its peers nor what the host did.
    are_tables = all(digest.ascend and not digest.has_operators for digest in digests)
    sees_work &= not (are_tables and calls.named(BATCHED).any())
    if len(digests) > 1 and (matched < 0.9 or not is_sound):
        notes.append(f"Only {matched:.0%} of the collectives have a match on another rank.")
    if (apart_ns := int(calls.offsets.max() - calls.offsets.min())) > _NOTABLE_OFFSET_NS:
        notes.append(
            f"The ranks' clocks are up to {duration_us(apart_ns / 1000)} apart, and are "
            "aligned by the collectives' ends."
        )
    return Collectives(calls, matches, bool(matched >= 0.5 and sees_work and is_sound))
