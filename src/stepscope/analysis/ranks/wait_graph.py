"""Follows the waits between ranks to those that wait for nobody."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from stepscope.analysis.model.incidents import UNNAMED, Operation, RankRecord

Key = tuple[str, int]


@dataclass
class Culprit:
    # "absent": it has not entered what others wait in. "differs": it entered it with another name
    # or other sizes. "unfinished": its peers have finished what it has not. "cycle": it waits too.
    fault: str
    # What the others wait in, and what it is in itself.
    awaited: Operation | None
    own: Operation | None = None


@dataclass
class Waits:
    culprits: dict[int, Culprit] = field(default_factory=dict)
    # What each of the others waits in.
    waiting: dict[int, Operation] = field(default_factory=dict)


class _Graph:
    def __init__(self, records: Mapping[int, RankRecord], world: Iterable[int]) -> None:
        self.records, self.world = records, tuple(sorted(world))
        self.members: dict[str, tuple[int, ...]] = {}
        seen = defaultdict(list)
        # The ranks in each unfinished collective.
        self.inside: dict[Key, dict[int, Operation]] = defaultdict(dict)
        for rank, record in records.items():
            self.members |= {name: ranks for name, ranks in record.members.items() if ranks}
            for group in record.entered:
                seen[group].append(rank)
            for operation in record.unfinished:
                if operation.peer is None:
                    self.inside[operation.group, operation.number].setdefault(rank, operation)
        for group, ranks in seen.items():
            self.members.setdefault(group, self.world if group == "0" else tuple(ranks))
        # A wait is an operation with the ranks that are in it, and those that hold it up.
        self.waits: list[tuple[Operation, list[int], list[int]]] = []

    def has_entered(self, rank: int, operation: Operation) -> bool:
        if (record := self.records.get(rank)) is None:
            return False
        counts = record.entered if operation.peer is None else record.exchanged
        return (
            counts.get(operation.group, record.enqueued.get(operation.group, -1))
            >= operation.number
        )

    def is_first(self, rank: int, operation: Operation) -> bool:
        return self.records[rank].unfinished[0] is operation

    def add_collectives(self, found: Waits) -> None:
        mismatched = set()
        for (group, _), inside in sorted(self.inside.items()):
            operation = next(iter(inside.values()))
            if group not in mismatched and (odd := self._odd_ones(inside)):
                mismatched.add(group)
                usual = next((o for rank, o in inside.items() if rank not in odd), None)
                for rank in odd:
                    other = usual or next(o for r, o in inside.items() if r != rank)
                    found.culprits.setdefault(rank, Culprit("differs", other, inside[rank]))
                others = [rank for rank in inside if rank not in odd]
                self.waits.append((usual or operation, others, odd))
            members = self.members.get(group, ())
            absent = [r for r in members if r not in inside and not self.has_entered(r, operation)]
            # If any member has finished it, one that left no record must have entered it.
            if len(absent) + len(inside) < len(members):
                absent = [rank for rank in absent if rank in self.records]
            if absent:
                self.waits.append((operation, list(inside), absent))
            # Those that have it queued behind something else hold up those that are at it.
            at_it = [rank for rank, each in inside.items() if self.is_first(rank, each)]
            if not absent and 0 < len(at_it) < len(inside):
                self.waits.append((operation, at_it, list(inside.keys() - set(at_it))))

    def _odd_ones(self, inside: dict[int, Operation]) -> list[int]:
        """Finds the minority. A tie goes to those whose call is the rarer in their own past."""
        inside = {rank: each for rank, each in inside.items() if each.name != UNNAMED}
        counts = Counter(operation.signature for operation in inside.values())
        if len(counts) < 2:
            return []
        weights = {
            rank: (counts[o.signature], self.records[rank].finished[o.signature])
            for rank, o in inside.items()
        }
        most = max(weights.values())
        usual = {inside[rank].signature for rank, weight in weights.items() if weight == most}
        return [rank for rank, o in inside.items() if len(usual) > 1 or o.signature not in usual]

    def add_exchanges(self) -> None:
        for rank, record in self.records.items():
            for operation in record.unfinished:
                if (peer := self._peer(operation)) is None:
                    continue
                theirs = self.records.get(peer, RankRecord()).unfinished
                matching = [
                    each
                    for each in theirs
                    if each.group == operation.group
                    and each.name != operation.name
                    and self._peer(each) == rank
                ]
                # Each rank numbers its own, so the numbers match only in a group of two.
                pair = len(self.members.get(operation.group, ())) == 2 and operation.number > 0
                is_over = (
                    self.has_entered(peer, operation) if pair else self._is_the_one_behind(rank)
                )
                queued = (
                    matching and self.is_first(rank, operation) and matching[0] is not theirs[0]
                )
                if queued or not (matching or is_over):
                    self.waits.append((operation, [rank], [peer]))

    def _is_the_one_behind(self, rank: int) -> bool:
        """Tells whether another member has finished the rank's oldest collective, so its device has
        stopped.
        """
        oldest = next((o for o in self.records[rank].unfinished if o.peer is None), None)
        if oldest is None:
            return False
        inside = self.inside[oldest.group, oldest.number]
        members = self.members.get(oldest.group, ())
        return any(other not in inside and self.has_entered(other, oldest) for other in members)

    def _peer(self, operation: Operation) -> int | None:
        members = self.members.get(operation.group, self.world)
        if operation.peer is None or not 0 <= operation.peer < len(members):
            return None
        return members[operation.peer]


def follow(records: Mapping[int, RankRecord], world: Iterable[int]) -> Waits:
    """Follows the waits between ranks to those that wait for nobody.

    A rank of the world that has no record has entered nothing that is unfinished.
    """
    graph, found = _Graph(records, world), Waits()
    graph.add_collectives(found)
    graph.add_exchanges()
    # A rank stands in its oldest unfinished call. The later ones are only queued behind that.
    graph.waits.sort(key=lambda wait: not any(graph.is_first(rank, wait[0]) for rank in wait[1]))
    held_up_by: dict[int, list[int]] = defaultdict(list)
    for index, (operation, ranks, holders) in enumerate(graph.waits):
        for rank in ranks:
            found.waiting.setdefault(rank, operation)
        for rank in holders:
            held_up_by[rank].append(index)
    for rank in held_up_by.keys() - found.waiting.keys() - found.culprits.keys():
        own = next(iter(records[rank].unfinished), None) if rank in records else None
        awaited = min(
            (graph.waits[index] for index in held_up_by[rank]), key=lambda w: w[0].peer is not None
        )[0]
        found.culprits[rank] = Culprit("unfinished" if own else "absent", awaited, own)
    _add_cycles(graph, found, held_up_by)
    for rank, record in records.items():
        if record.unfinished:
            found.waiting.setdefault(rank, record.unfinished[0])
    found.waiting = {r: o for r, o in found.waiting.items() if r not in found.culprits}
    return found


def _add_cycles(graph: _Graph, found: Waits, held_up_by: Mapping[int, list[int]]) -> None:
    """Blames, of ranks that wait only for each other, those that the most others wait for."""
    explained, waiting, done = set(found.culprits), list(found.culprits), set[int]()
    while waiting:
        for index in set(held_up_by.get(waiting.pop(), ())) - done:
            done.add(index)
            waiting += (new := set(graph.waits[index][1]) - explained)
            explained |= new
    awaited_by = {
        rank: max(len(graph.waits[index][1]) for index in held_up_by[rank])
        for rank in found.waiting.keys() - explained
        if held_up_by.get(rank)
    }
    most = max(awaited_by.values(), default=0)
    for rank in (rank for rank, count in awaited_by.items() if count == most):
        awaited = max((graph.waits[index] for index in held_up_by[rank]), key=lambda w: len(w[1]))[
            0
        ]
        found.culprits[rank] = Culprit("cycle", awaited, found.waiting[rank])
