"""What the kernel has counted of a thread's or a process's work."""

import os
from contextlib import suppress
from typing import NamedTuple

from stepscope.base import processes

_MAJOR_FAULTS_IN_STAT, _RESIDENT_IN_STAT = 9, 21
_ON_A_CORE, _IN_LINE = 0.03, 0.3


class Counters(NamedTuple):
    cpu_ns: int = 0
    # In line for a core. Of a process, this is its main thread's.
    waited_ns: int = 0
    # By calls such as `read` and `write`, and how many of those there were.
    moved_bytes: int = 0
    calls: int = 0
    # On their way to a disk.
    stored_bytes: int = 0
    # Of a mapped file, or of swap.
    pages_fetched: int = 0
    resident_bytes: int = 0

    def runs(self, seconds: float) -> bool:
        """A thread that only wakes to look at something does not, even on a crowded machine."""
        return self.cpu_ns > _ON_A_CORE * seconds * 1e9 or self.waited_ns > _IN_LINE * seconds * 1e9

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def of_a_thread(pid: int, thread: int) -> Counters:
    with suppress(OSError, IndexError):
        folder = f"/proc/{pid}/task/{thread}"
        return _read(folder, int(processes.read(f"{folder}/schedstat").split()[0]))
    return Counters()


def of_a_process(pid: int) -> Counters:
    with suppress(OSError, IndexError):
        return _read(f"/proc/{pid}", processes.cpu_ns(pid))
    return Counters()


def _read(folder: str, cpu_ns: int) -> Counters:
    stat, io = processes.read(f"{folder}/stat").rpartition(b")")[2].split(), [0] * 6
    waited_ns = 0
    with suppress(OSError):
        waited_ns = int(processes.read(f"{folder}/schedstat").split()[1])
    with suppress(OSError):
        io = list(map(int, processes.read(f"{folder}/io").split()[1::2]))
    resident = int(stat[_RESIDENT_IN_STAT]) * os.sysconf("SC_PAGE_SIZE")
    faults = int(stat[_MAJOR_FAULTS_IN_STAT])
    return Counters(cpu_ns, waited_ns, io[0] + io[1], io[2] + io[3], io[5], faults, resident)
