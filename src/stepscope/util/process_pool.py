"""Worker processes for the operator's commands.

loky's pool, unlike multiprocessing's, neither forks the caller nor runs its script again. Its
workers import everything anew, so the pieces of one short task are done in forks.
"""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from stepscope.util.environment import DISABLE

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_pool(
    work: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Result | None]:
    """Yields the results in order.

    An item whose process is killed, also when it runs alone, gets None.
    """
    done = 0
    while done < len(items):
        for result in _until_a_worker_dies(work, items[done:], processes):
            done += 1
            yield result
        if done < len(items):
            alone = list(_until_a_worker_dies(work, items[done : done + 1], 1))
            done += 1
            yield alone[0] if alone else None


def map_in_forks(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Does each item in a fork.

    The first item is done here, and so is one whose fork fails, so that its error is raised.
    """
    import multiprocessing

    def in_the_fork(item: Item) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for each in receivers:  # Or its sending would never end, once we have been killed.
            each.close()
        with suppress(Exception):
            sender.send(work(item))

    receivers = []
    with ExitStack() as undo:
        for item in items[1:]:
            receiver, sender = multiprocessing.Pipe(duplex=False)
            receivers.append(undo.enter_context(receiver))
            fork = multiprocessing.get_context("fork").Process(target=in_the_fork, args=[item])
            with sender, suppress(OSError):
                fork.start()
                undo.callback(fork.join)
                undo.callback(fork.kill)
        yield work(items[0])
        for item, receiver in zip(items[1:], receivers, strict=True):
            try:
                result = receiver.recv()
            except (EOFError, OSError):
                result = work(item)
            yield result


def _until_a_worker_dies(
    work: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Result]:
    import loky

    with loky.ProcessPoolExecutor(
        min(processes, len(items)),
        # Ctrl-C is ours to handle, and we let the running items end.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={DISABLE: "1", "OPENBLAS_NUM_THREADS": "1"},
    ) as pool:
        futures: list[Any] = []
        try:
            futures += (pool.submit(work, item) for item in items)
            for future in futures:
                yield future.result()
        except loky.BrokenProcessPool:
            return
        finally:
            for future in futures:
                future.cancel()
