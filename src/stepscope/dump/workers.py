"""A process pool that, unlike multiprocessing's, neither forks the caller nor reruns its script."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from stepscope.boot.environment import unarmed
from stepscope.dump.sources import Source

T = TypeVar("T")
LARGE_BYTES = 256 << 20
# Less work than this is done before a pool has started. A file costs as much as half a megabyte.
_WORTH_A_POOL, _BYTES_A_FILE = 1 << 30, 1 << 19
_BATCH_BYTES = 16 << 20
_ANSWER = b"stepscope answers\n"
_WORKER = (
    "import sys; sys.path[:] = sys.argv[1:]; from stepscope.dump.workers import serve; serve()"
)


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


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
    children: dict[int, subprocess.Popen[bytes]] = {}

    def run(batch: list[Source]) -> list[tuple[Source, T | None]]:
        me = threading.get_ident()
        child = children[me] = children.get(me) or _start()
        try:
            return list(zip(batch, _ask(child, (work, batch)), strict=True))
        except (EOFError, OSError, pickle.UnpicklingError):
            _stop(children.pop(me))
        return [pair for s in batch for pair in run([s])] if batch[1:] else [(batch[0], None)]

    threads = ThreadPoolExecutor(jobs)
    try:
        for results in threads.map(run, _batches(sources, jobs)):
            yield from results
    finally:
        threads.shutdown(cancel_futures=True)
        for child in children.values():
            _stop(child)


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _WORKER, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=unarmed(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C goes to us, and we let its batch end.
    )


def _ask(child: "subprocess.Popen[bytes]", question: object) -> Any:
    assert child.stdin is not None and child.stdout is not None
    pickle.dump(question, child.stdin)
    child.stdin.flush()
    while (line := child.stdout.readline()) and not line.endswith(_ANSWER):
        pass  # A sitecustomize may print.
    return pickle.load(child.stdout)


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with suppress(OSError), child:
        pass


def serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            work, batch = pickle.load(sys.stdin.buffer)
            sys.stdout.buffer.write(_ANSWER + pickle.dumps(list(map(work, batch))))
            sys.stdout.buffer.flush()
