"""Reads what no stack shows: a rank's resources, its device and its neighbours on the cores."""

import json
import os
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, lru_cache
from threading import Thread
from time import monotonic, thread_time
from typing import Any

import msgspec
import psutil

from stepscope import classify
from stepscope.errors import StepscopeError
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess
from stepscope.monitor.stacks.samples import ProcessSampler
from stepscope.procfs import processes, resources
from stepscope.protocol import messages
from stepscope.protocol.shared_memory import Word
from stepscope.store.job_facts import Work
from stepscope.store.run_log import (
    REOPENED,
    REOPENED_IN_WORKERS,
    DeviceHealth,
    Gauge,
    Header,
    Period,
)
from stepscope.store.samples import Frame
from stepscope.store.trouble import shortened_stack
from stepscope.util.environment import SWITCHES
from stepscope.util.programs import python_arguments

# Asks the helper about each rank's device in turn, on a thread that nothing else waits for.


_FIRST_EVERY_S, _LATER_EVERY_S, _SHARE_OF_THE_RUN = 1.0, 10.0, 0.02
_SILENT_AFTER_S = 10.0
# The answers get a descriptor of their own, since a driver may print.


class Readings:
    def __init__(self) -> None:
        self._devices: dict[JobProcess, str] = {}
        self._found: dict[JobProcess, DeviceHealth | str] = {}
        self._asked_at: float | None = None
        self._failure: str | None = None
        start_thread(self._run, self._fail)

    def watch(self, process: JobProcess, device: str) -> None:
        self._devices[process] = device

    def latest(self, process: JobProcess) -> DeviceHealth | str | None:
        """Gives a reading, or why there is none, or None before the first."""
        asked_at = self._asked_at
        if asked_at is not None and time.monotonic() - asked_at > _SILENT_AFTER_S:
            return "the driver's library does not answer"
        return self._failure or self._found.get(process)

    def _fail(self, why: str) -> None:
        self._asked_at, self._failure = None, why

    def _run(self) -> None:
        arguments = python_arguments("stepscope.monitor.device_reader", str(os.getpid()), sys.path)
        command = [sys.executable, "-S", *arguments]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        began = time.monotonic()
        with subprocess.Popen(command, text=True, bufsize=1, **pipes) as helper:
            while True:
                for process, device in list(self._devices.items()):
                    if process.has_ended:
                        del self._devices[process]
                    else:
                        self._found[process] = self._health(process, self._ask(helper, device))
                wait_s = _SHARE_OF_THE_RUN * (time.monotonic() - began)
                time.sleep(min(max(wait_s, _FIRST_EVERY_S), _LATER_EVERY_S))

    def _ask(self, helper: "subprocess.Popen[str]", device: str) -> dict[str, Any]:
        assert helper.stdin and helper.stdout
        self._asked_at = time.monotonic()
        helper.stdin.write(f"{device}\n")
        answer, self._asked_at = helper.stdout.readline(), None
        if not answer:
            raise StepscopeError("the driver's library has crashed the helper that reads it")
        return dict(json.loads(answer))

    def _health(self, process: JobProcess, reading: dict[str, Any]) -> DeviceHealth | str:
        if "error" in reading:
            return str(reading["error"])
        if (pids := reading.pop("pids")) is not None:
            reading |= {"processes": len(pids), "tenants": self._tenants(process, pids)}
        return msgspec.convert(reading | {"time": round(time.time(), 3)}, DeviceHealth)

    def _tenants(self, process: JobProcess, pids: list[int]) -> int:
        # In a container the driver gives the host's ids, so processes can only be counted.
        ours = {pid for each in self._devices for pid in (each.pid, *each.facts.children)}
        if process.pid in pids:
            return sum(not _is_of_the_job(pid, process) for pid in {*pids} - ours)
        users = max(len(self._devices), process.context.identity.local_size)
        if len(pids) > users:
            others = set(psutil.pids()) - {each.pid for each in self._devices}
            users += sum(_is_of_the_job(pid, process) and _has_a_device(pid) for pid in others)
        return max(len(pids) - users, 0)


def _is_of_the_job(pid: int, rank: JobProcess) -> bool:
    """Tells a process that was started with the same control folder, such as a server for
    generation.
    """
    with suppress(OSError):
        theirs, own = processes.environ(pid), processes.environ(rank.pid)
        is_armed_alike = all(theirs.get(name) == own.get(name) for name in SWITCHES)
        return is_armed_alike and any(map(own.get, SWITCHES))
    return False


def _has_a_device(pid: int) -> bool:
    # A fork inherits its parent's mappings, but is nothing to the driver.
    with suppress(OSError):
        mapped = (processes.has_mapped(pid, name) for name in ("/dev/nvidia", "/dev/davinci"))
        return any(mapped) and not processes.is_a_fork(pid)
    return False


@cache
def device_readings() -> Readings:
    return Readings()


# No reading takes more than this share of the time, for all ranks of the node together.
_MOST_SHARE, _MOST_SHARE_WITH_MANY = 0.001, 0.0003
_SHARED_MEMORY_STEP = 1 << 20
_MORE_THREADS = 16
# With this many more than at first, a capture looks for the container that keeps them.
_MANY_MORE = 50


class Gauges:
    """Reads what one rank can run out of, from outside it, and each costly thing only as needed."""

    def __init__(self, process: JobProcess, samples: ProcessSampler) -> None:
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
        # Each time that they have doubled, the job is asked where they stand.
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
        # Other jobs use it too, so only what this one has mapped counts.
        whole = resources.space("/dev/shm")
        if self._shared is None or abs(whole.used - self._shared[0]) > _SHARED_MEMORY_STEP:
            self._shared = whole.used, *resources.in_shared_memory(self._pid)
        return Gauge(self._shared[1], whole.free, self._shared[2])

    def _copied_pages(self) -> Gauge | None:
        # One worker stands for all. What it still shares is all that it can yet copy.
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
        folder = self._samples.saves_to or processes.cwd(self._pid)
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


# Which other processes use the cores, while a training thread has to wait for one.


_MOST_NAMED, _LEAST_S = 4, 0.01
# To list all processes takes at most this share of a core, however many there are.
_MOST_CPU = 0.002
# Two listings that are further apart say little about either moment.
_LONGEST_GAP_S = 150.0


class Neighbours:
    """All ranks of a node share one, and so one listing."""

    def __init__(self) -> None:
        self._used_ns: dict[int, int] = {}
        self._listed_at = self._due_at = -_LONGEST_GAP_S
        self._cores: dict[tuple[int, str], float] = {}

    def of(self, pid: int, seconds: float) -> dict[str, float]:
        """Gives the CPU time in those seconds of the busiest processes other than `pid`."""
        if monotonic() >= self._due_at:
            self._list()
        others = {name: cores for (other, name), cores in self._cores.items() if other != pid}
        return busiest({name: round(cores * seconds, 2) for name, cores in others.items()})

    def _list(self) -> None:
        # Other runs' threads may be reading the last listing, so it is replaced whole.
        began, used_ns, cores = monotonic(), dict[int, int](), dict[tuple[int, str], float]()
        gap_s = began - self._listed_at
        for pid in psutil.pids():
            with suppress(OSError):
                used_ns[pid] = processes.cpu_ns(pid)
                more_s = (used_ns[pid] - self._used_ns.get(pid, 0)) / 1e9
                if gap_s < _LONGEST_GAP_S and more_s >= _LEAST_S:
                    cores[pid, f"{processes.name(pid)} (process {pid})"] = more_s / gap_s
        self._used_ns, self._cores = used_ns, cores
        self._listed_at, self._due_at = began, began + max((monotonic() - began) / _MOST_CPU, 1)


def busiest(seconds: dict[str, float]) -> dict[str, float]:
    return dict(Counter(seconds).most_common(_MOST_NAMED))


neighbours_of_this_node = Neighbours()


_LIMITS = {"open files": resource.RLIMIT_NOFILE, "locked memory": resource.RLIMIT_MEMLOCK}
_ANSWERS_WITHIN_S, _GIT_ANSWERS_WITHIN_S = 0.5, 10.0
# Of the time, for a core.
_NOTABLE_WAIT = 0.05


class Conditions:
    """Adds to a rank's run log the facts that no stack shows."""

    def __init__(self, process: JobProcess, samples: ProcessSampler, header: Header) -> None:
        assert process.first_step is not None
        self._process, self._header, self._first_step = process, header, process.first_step
        self.gauges = Gauges(process, samples)
        self._counts = self._totals()
        self._work: Work | None = None
        self._optimizer_since = 0
        self._health: DeviceHealth | None = None
        self._reading: Thread | None = None
        if (device := self._first_step.device_address) is not None:
            device_readings().watch(process, device)

    def complete_header(self) -> None:
        self._header.compiler = self._process.facts.compiler
        self._header.first_work = self._process.facts.first_work

    def add_to(self, period: Period) -> None:
        period.gauges, totals = self._gauges_if_they_answer(), self._totals()
        period.counts = {n: t - self._counts[n] for n, t in totals.items() if n in self._counts}
        self._counts = totals
        if (work := self._process.facts.work) != self._work:
            period.work = self._work = work
        if self._first_step.device_address is not None:
            self._add_the_health(period)
        if (since := self._process.facts.newest_optimizer_since) > self._optimizer_since:
            period.new_optimizers, self._optimizer_since = [since], since
        seconds = period.end - period.start
        if period.cpu and (period.cpu.waiting or 0) > _NOTABLE_WAIT * seconds:
            period.neighbours = neighbours_of_this_node.of(self._process.pid, seconds)

    def _gauges_if_they_answer(self) -> dict[str, Gauge]:
        # A dead mount or a stuck driver can block these, just when a hang is to be told.
        found: dict[str, Gauge] = {}
        if self._reading is None or not self._reading.is_alive():
            is_first = self._reading is None

            def read() -> None:
                found.update(self.gauges.read())
                if is_first:
                    settings = self._first_step.settings
                    settings.environment = settings.environment | self._surroundings()

            self._reading = start_thread(read, self._warn)
            self._reading.join(_ANSWERS_WITHIN_S)
        return dict(found)

    def _warn(self, why: str) -> None:
        self._process.event_log.warn(f"the job's resources are not followed: {why}", loud=False)

    def _add_the_health(self, period: Period) -> None:
        found = device_readings().latest(self._process)
        if isinstance(found, str):
            self._header.no_health = found
        elif found is not None and found is not self._health:
            period.health = self._health = found
            self._header.no_health = None
            if found.driver:
                self._first_step.settings.environment["driver"] = found.driver

    def _totals(self) -> dict[str, int]:
        process, identity, totals = self._process, self._process.context.identity, {}
        if process.words[Word.DEVICE_BYTES] >= 0:
            totals["allocator_retries"] = int(process.words[Word.ALLOCATOR_RETRIES])
        with suppress(OSError, ValueError, KeyError):
            totals |= resources.bytes_moved(process.pid)
        has_other_nodes = identity.world_size > identity.local_size
        return totals | (_traffic(int(monotonic())) if has_other_nodes else {})

    def _surroundings(self) -> dict[str, str]:
        hello, settings = self._process.hello, self._first_step.settings
        found = {"cores": str(settings.cores), "CPU quota": str(settings.quota_cores or "none")}
        with suppress(OSError):
            for name, kind in _LIMITS.items():
                limit = resource.prlimit(self._process.pid, kind)[0]
                found[f"limit of {name}"] = "none" if limit < 0 else str(limit)
        script = os.path.join(hello.launch.cwd, hello.script or "")
        if commit := _commit(os.path.dirname(script)):
            found["commit"] = commit
        return found


@lru_cache(1)
def _traffic(second: int) -> dict[str, int]:
    """Reads the node's traffic once for all the ranks whose periods end together."""
    return resources.traffic()


@lru_cache(8)
def _commit(folder: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", folder, "rev-parse", "--verify", "--short=12", "HEAD"]
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=_GIT_ANSWERS_WITHIN_S
        )
        return done.stdout.decode().strip()
    return ""
