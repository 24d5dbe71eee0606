"""Count, total and percentiles of any number of durations, in constant memory."""

import struct
from typing import NamedTuple

import numpy as np

BATCH = 4096
# A float's exponent and first six bits name its bucket, whose middle is within 0.8% of it.
_SHIFT = 46
_LOWEST, _HIGHEST = (np.array([2.0**-30, 2.0**24]).view(np.int64) >> _SHIFT).tolist()


class ActionStats(NamedTuple):
    """Times are seconds."""

    count: int  # type: ignore[assignment]
    total: float
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Durations:
    """Append to `recent`, and call `fold` once it holds a batch."""

    __slots__ = ("_buckets", "_longest", "_total", "began", "recent")

    def __init__(self) -> None:
        self.began: float | None = None
        self.recent: list[float] = []
        self._buckets = np.zeros(0, np.int64)
        self._total = self._longest = 0.0

    def fold(self) -> None:
        recent, self.recent = self.recent, []
        values = np.frombuffer(struct.pack(f"{len(recent)}d", *recent))
        self._buckets = self._buckets_with(values)
        self._total += float(values.sum())
        self._longest = float(values.max(initial=self._longest))

    def _buckets_with(
        self, values: "np.typing.NDArray[np.float64]"
    ) -> "np.typing.NDArray[np.int64]":
        places = np.clip(values.view(np.int64) >> _SHIFT, _LOWEST, _HIGHEST) - _LOWEST
        buckets = np.bincount(places, minlength=_HIGHEST - _LOWEST + 1)
        return buckets + self._buckets if len(self._buckets) else buckets

    def stats(self) -> ActionStats | None:
        values = np.array(self.recent, np.float64)
        so_far = np.cumsum(self._buckets_with(values))
        if not (count := int(so_far[-1])):
            return None
        total, longest = self._total + float(values.sum()), float(values.max(initial=self._longest))
        ranks = np.ceil(np.array([50, 90, 99]) * count / 100).astype(np.int64)
        if count == len(values):
            percentiles = np.sort(values)[ranks - 1]
        else:
            places = np.searchsorted(so_far, ranks).astype(np.int64) + _LOWEST
            percentiles = ((places << _SHIFT) + (1 << _SHIFT - 1)).view(np.float64)
        p50, p90, p99 = np.minimum(percentiles, longest).tolist()
        return ActionStats(count, total, total / count, p50, p90, p99, longest)
