"""The calls of all ranks in one table."""

from collections.abc import Sequence

import numpy as np

from stepscope.analysis.model import calls
from stepscope.analysis.model.calls import Column
from stepscope.analysis.model.digest import Digest, Exchange, Group
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import UNKNOWN, Numbering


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
