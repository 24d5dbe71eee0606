"""Reads what one rank can run out of, from outside it, and each costly thing only as needed."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic, thread_time
from typing import Any

import msgspec

from stepscope import classify
from stepscope.channel import messages
from stepscope.errors import StepscopeError
from stepscope.host import resources
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.store.conditions import REOPENED, REOPENED_IN_WORKERS, Gauge
from stepscope.store.samples import Frame
from stepscope.store.trouble import shortened_stack

# No reading takes more than this share of the time, for all ranks of the node together.
_MOST_SHARE, _MOST_SHARE_WITH_MANY = 0.001, 0.0003
_SHARED_MEMORY_STEP = 1 << 20
_MORE_THREADS = 16
# With this many more than at first, a capture looks for the container that keeps them.
_MANY_MORE = 50


class Gauges:
    def __init__(self, process: JobProcess, samples: Samples) -> None:
        self._process, self._samples, self._pid = process, samples, process.pid
        self._first: dict[str, Gauge] = {}
        self._last: dict[str, Gauge] = {}
        self._due_at: dict[str, float] = {}
        self._shared: tuple[int, int, str] | None = None
        self._threads_asked: Future[Any] | None = None
        self._threads_then = 0
        self._readers: dict[str, Callable[[], Gauge | None]] = {
            "descriptors": lambda: resources.descriptors(self._pid, self._used("descriptors")),
            "threads": self._threads,
            "processes": self._children,
            "shared_memory": self._shared_memory,
            "copied_pages": self._copied_pages,
            "disk": self._disk,
            REOPENED: lambda: self._with_its_size(samples.reopened.commonest()),
            REOPENED_IN_WORKERS: lambda: self._with_its_size(
                samples.reopened_in_workers.commonest()
            ),
        }

    @property
    def grow(self) -> bool:
        more = {name: last.used - self._first[name].used for name, last in self._last.items()}
        counts = (more.get(name, 0) for name in ("descriptors", "threads", "processes"))
        return max(*counts, more.get("shared_memory", 0) >> 20) > _MANY_MORE

    def read(self) -> dict[str, Gauge]:
        found = {}
        for name, reader in self._readers.items():
            if monotonic() >= self._due_at.get(name, 0) and not self._process.has_ended:
                began = thread_time()
                with suppress(OSError, ValueError, IndexError, KeyError):
                    if (gauge := reader()) is not None:
                        found[name] = self._last[name] = gauge
                        self._first.setdefault(name, gauge)
                share = _MOST_SHARE_WITH_MANY if self._process.is_one_of_many else _MOST_SHARE
                share /= self._process.context.identity.local_size
                self._due_at[name] = monotonic() + (thread_time() - began) / share
        return found

    def _used(self, name: str) -> int:
        return self._last[name].used if name in self._last else 2**62

    def _children(self) -> Gauge:
        parents = self._pid, self._process.thread
        return resources.children(self._pid, parents, self._used("processes"))

    def _threads(self) -> Gauge:
        """Each time that they have doubled, the job is asked where they stand."""
        gauge, asked = resources.threads(self._pid), self._threads_asked
        self._threads_then = self._threads_then or gauge.used
        if asked is not None and asked.done():
            self._threads_asked = None
            with suppress(StepscopeError):
                gauge.frames = _commonest_stack(msgspec.convert(asked.result(), messages.Threads))
        elif asked is None and gauge.used > self._threads_then + _MORE_THREADS:
            self._threads_then = 2 * gauge.used
            self._threads_asked = self._process.ask(messages.ReadThreads)
        return gauge

    def _shared_memory(self) -> Gauge:
        """Other jobs use it too, so only what this one has mapped counts."""
        whole = resources.space("/dev/shm")
        if self._shared is None or abs(whole.used - self._shared[0]) > _SHARED_MEMORY_STEP:
            self._shared = whole.used, *resources.in_shared_memory(self._pid)
        return Gauge(self._shared[1], whole.free, self._shared[2])

    def _copied_pages(self) -> Gauge | None:
        """One worker stands for all. What it still shares is all that it can yet copy."""
        if not (workers := self._samples.workers.living()):
            return None
        own, shared = resources.private_bytes(workers[0])
        return Gauge(own * len(workers), shared * len(workers))

    def _with_its_size(self, file: Gauge | None) -> Gauge | None:
        if file is None:
            return None
        size = os.path.getsize(f"/proc/{self._pid}/root{file.holder}")
        return Gauge(file.used, size, file.holder, shortened_stack(file.frames))

    def _disk(self) -> Gauge:
        folder = self._samples.saves_to or os.readlink(f"/proc/{self._pid}/cwd")
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        gauge = resources.space(folder)
        gauge.holder = folder
        return gauge


def _commonest_stack(found: messages.Threads) -> list[Frame]:
    stacks = Counter(tuple(t.frames) for t in found.threads if not t.training and t.frames)
    if not stacks or max(stacks.values()) < _MORE_THREADS / 2:
        return []
    return list(classify.without_ours(max(stacks, key=stacks.__getitem__)))
