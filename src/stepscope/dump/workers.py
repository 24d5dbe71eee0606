"""Spreads dump files over processes, where that is faster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from stepscope.dump.sources import Source
from stepscope.process_pool import map_in_pool, usable_cores

T = TypeVar("T")
LARGE_BYTES = 256 << 20
# Less work than this is done before a pool has started. A file costs as much as half a megabyte.
_WORTH_A_POOL, _BYTES_A_FILE = 1 << 30, 1 << 19
_BATCH_BYTES = 16 << 20


def default_jobs() -> int:
    return min(usable_cores(), 8)


def each(
    work: Callable[[Source], T], sources: Sequence[Source], jobs: int | None
) -> Iterator[tuple[Source, T | None]]:
    """Each source with its result, which is None if its process was killed."""
    small = [source for source in sources if source.size < LARGE_BYTES]
    if jobs is None:
        worth_it = sum(source.size + _BYTES_A_FILE for source in small) > _WORTH_A_POOL
        jobs = default_jobs() if worth_it else 1
    pooled = min(jobs, len(small)) > 1
    if pooled:
        yield from _in_pool(work, small, jobs)
    yield from ((s, work(s)) for s in sources if not pooled or s.size >= LARGE_BYTES)


def _batches(sources: list[Source], jobs: int) -> Iterator[list[Source]]:
    batch, weight = [], 0
    for source in sources:
        batch.append(source)
        weight += source.size + _BYTES_A_FILE
        if weight >= _BATCH_BYTES or len(batch) * jobs >= len(sources):
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def _in_pool(
    work: Callable[[Source], T], sources: list[Source], jobs: int
) -> Iterator[tuple[Source, T | None]]:
    batches = list(_batches(sources, jobs))
    for batch, results in zip(
        batches, map_in_pool(partial(_each_of, work), batches, jobs), strict=True
    ):
        yield from zip(batch, results or map_in_pool(work, batch, 1), strict=True)


def _each_of(work: Callable[[Source], T], batch: list[Source]) -> list[T]:
    return list(map(work, batch))
