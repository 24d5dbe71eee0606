"""What /proc tells of other processes."""

import fcntl
import os
import re
import struct
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stepscope.util.signal_errors import ignoring


def process_start(pid: int) -> str | None:
    """Returns what tells a living process from a later one with its pid.

    None if it is not running.
    """
    try:
        fields = stat(pid)
        return None if fields[0] in "ZX" else f"{pid_namespace()}:{fields[19]}"
    except (OSError, IndexError):
        return None


@cache
def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


_PYTHON = re.compile(r"(?m)/(?:lib)?python(\d)\.(\d+)t?(?:\.so[\d.]*)?(?: \(deleted\))?$")
_FREE_THREADED = re.compile(r"python3\.\d+t\b")


def stat(pid: int) -> list[str]:
    """Reads the fields of `stat` from the state on, which is the third in proc(5)."""
    return _stat_in(f"/proc/{pid}")


def thread_stat(pid: int, thread: int) -> list[str]:
    return _stat_in(f"/proc/{pid}/task/{thread}")


def _stat_in(folder: str) -> list[str]:
    return read(f"{folder}/stat").rpartition(b")")[2].decode().split()


def read(path: str) -> bytes:
    """Reads a short file of the kernel's, in a tenth of the time that `pathlib` takes."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 4096)
    finally:
        os.close(file)


def name(pid: int) -> str:
    """Reads a process's short name.

    Its command line may hold a secret of someone else's, and this cannot.
    """
    return read(f"/proc/{pid}/comm").decode(errors="replace").strip()


def unique_name(pid: int) -> str:
    """Names a process by its host, its pid and its start.

    A container gives every launch the same host name and the same pids.
    """
    return f"{os.uname().nodename}-{pid}-{stat(pid)[19]}"


def cwd(pid: int) -> str:
    return os.readlink(f"/proc/{pid}/cwd")


def open_files(pid: int) -> dict[int, str]:
    """Maps each descriptor to what it names, in rising order."""
    found = {}
    for number in descriptors(pid):
        with suppress(OSError):
            found[number] = os.readlink(f"/proc/{pid}/fd/{number}")
    return found


def descriptors(pid: int) -> list[int]:
    return sorted(map(int, os.listdir(f"/proc/{pid}/fd")))


def control_groups(process: Path) -> list[tuple[list[str], Path]]:
    """Lists the controllers and the path of each group of a process, given its folder in /proc.

    The one group of cgroup v2 has no controllers.
    """
    rows = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
    return [(names.split(",") if names else [], Path(path.lstrip("/"))) for _, names, path in rows]


def is_in_a_container() -> bool:
    """Tells whether we have a pid namespace of our own.

    The kernel gives its first pid namespace a fixed number.
    """
    with ignoring(OSError):
        return os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC
    return False


def is_ending(pid: int) -> bool:
    """Tells a process that is ending by PF_EXITING, which is set long before its memory
    is freed.
    """
    with ignoring(OSError, IndexError):
        return bool(int(stat(pid)[6]) & 0x4)
    return True


def ancestors(pid: int) -> list[int]:
    found = [pid]
    with ignoring(OSError):
        while parent := int(stat(found[-1])[1]):
            found.append(parent)
    return found[1:]


def reads(pid: int) -> int:
    """Counts its system calls that read, or gives 0."""
    with ignoring(OSError, IndexError):
        return int(read(f"/proc/{pid}/io").partition(b"syscr:")[2].split()[0])
    return 0


def state(pid: int) -> str:
    """Gives the letter that `ps` shows, also for a thread, or nothing for one that is gone."""
    with ignoring(OSError, IndexError):
        return stat(pid)[0]
    return ""


def is_stopped(pid: int) -> bool:
    """Tells whether a signal or a debugger has stopped the process."""
    return state(pid) in ("T", "t")


def is_a_fork(pid: int) -> bool:
    """Tells a process that has not started a program of its own, by the kernel's PF_FORKNOEXEC."""
    return bool(int(stat(pid)[6]) & 0x40)


def started(pid: int) -> float:
    """Returns when the process started, since the epoch."""
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(stat(pid)[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age_s


def children(pid: int) -> list[int]:
    """Lists a process's children, with no look at any other process."""
    found = list[int]()
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                found += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
    return found


def descendants(root: int) -> list[int]:
    """Leaves out this process."""
    found = [root]
    for pid in found:
        found += (child for child in children(pid) if child != os.getpid())
    return found[1:]


def environ(pid: int) -> dict[str, str]:
    """Reads the environment as it was at launch."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def command(pid: int) -> list[str]:
    """Reads the command line, or the title that the process has given itself."""
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0 ").split("\0")


def has_torch(pid: int) -> bool:
    return "/libtorch_python" in mapped(pid)


def has_mapped(pid: int, name: str) -> bool | None:
    """Tells whether it has mapped that file, or gives None if it is ending or may not be read."""
    with ignoring(OSError):
        return name in maps if (maps := mapped(pid)) else None
    return None


def python_version(pid: int) -> tuple[int, int] | None:
    match = _PYTHON.search(mapped(pid))
    return None if match is None else (int(match[1]), int(match[2]))


def is_free_threaded(pid: int) -> bool:
    return _FREE_THREADED.search(mapped(pid)) is not None


def cpu_ns(pid: int) -> int:
    """Reads the CPU time of all its threads.

    The clock's number is made as `clock_getcpuclockid` makes it.
    """
    return time.clock_gettime_ns(~pid << 3 | 2)


def mapped(pid: int) -> str:
    return Path(f"/proc/{pid}/maps").read_text(errors="replace")


# Linux tells the exit status of a process that has been reaped from 6.15 on: `struct pidfd_info`.
_PIDFD_GET_INFO, _HAS_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")
_EXIT_STATUS_IN_STAT = 49


class ExitCode:
    """The exit code of a process that is no child of ours."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # It becomes readable as the process ends. Linux has it from 5.3 on.
        self.handle: int | None = None
        with suppress(AttributeError, OSError):
            self.handle = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Reads the code, once the process has ended.

        It is negative for a signal, and None if the kernel has forgotten.
        """
        with suppress(OSError, IndexError):
            if (fields := stat(self._pid))[0] in "ZX":
                return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS_IN_STAT]))
        if self.handle is not None:
            with suppress(OSError):
                asked = _INFO.pack(_HAS_EXIT, 0)
                mask, status = _INFO.unpack(fcntl.ioctl(self.handle, _PIDFD_GET_INFO, asked))
                return os.waitstatus_to_exitcode(status) if mask & _HAS_EXIT else None
        return None

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            os.close(handle)


# What the kernel has counted of a thread's or a process's work.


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
        """Tells whether the thread really runs.

        A thread that only wakes to look at something does not, even on a crowded machine.
        """
        return self.cpu_ns > _ON_A_CORE * seconds * 1e9 or self.waited_ns > _IN_LINE * seconds * 1e9

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def thread_counters(pid: int, thread: int) -> Counters:
    with suppress(OSError, IndexError):
        folder = f"/proc/{pid}/task/{thread}"
        return _read(folder, int(read(f"{folder}/schedstat").split()[0]))
    return Counters()


def process_counters(pid: int) -> Counters:
    with suppress(OSError, IndexError):
        return _read(f"/proc/{pid}", cpu_ns(pid))
    return Counters()


def _read(folder: str, cpu_ns: int) -> Counters:
    stat, io = _stat_in(folder), [0] * 6
    waited_ns = 0
    with suppress(OSError):
        waited_ns = int(read(f"{folder}/schedstat").split()[1])
    with suppress(OSError):
        io = list(map(int, read(f"{folder}/io").split()[1::2]))
    resident = int(stat[_RESIDENT_IN_STAT]) * os.sysconf("SC_PAGE_SIZE")
    faults = int(stat[_MAJOR_FAULTS_IN_STAT])
    return Counters(cpu_ns, waited_ns, io[0] + io[1], io[2] + io[3], io[5], faults, resident)
