"""What /proc tells of other processes."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from stepscope.base.signal_errors import ignoring

_PYTHON = re.compile(r"(?m)/(?:lib)?python(\d)\.(\d+)t?(?:\.so[\d.]*)?(?: \(deleted\))?$")
_FREE_THREADED = re.compile(r"python3\.\d+t\b")


def every_pid() -> list[int]:
    return list(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def stat(pid: int) -> list[str]:
    """From the state on, which is the third field in proc(5)."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()


def read(path: str) -> bytes:
    """Reads a short file of the kernel's, in a tenth of the time that `pathlib` takes."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 4096)
    finally:
        os.close(file)


def name(pid: int) -> str:
    """Its command line may hold a secret of someone else's, and this cannot."""
    return read(f"/proc/{pid}/comm").decode(errors="replace").strip()


def unique_name(pid: int) -> str:
    """A container gives every launch the same host name and the same pids."""
    return f"{os.uname().nodename}-{pid}-{stat(pid)[19]}"


def is_in_a_container() -> bool:
    """The kernel gives its first pid namespace a fixed number."""
    with ignoring(OSError):
        return os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC
    return False


def is_ending(pid: int) -> bool:
    """By the kernel's PF_EXITING, which is set long before a process has freed its memory."""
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
    """By a signal, or by a debugger."""
    return state(pid) in ("T", "t")


def is_a_fork(pid: int) -> bool:
    """Tells a process that has not started a program of its own, by the kernel's PF_FORKNOEXEC."""
    return bool(int(stat(pid)[6]) & 0x40)


def started(pid: int) -> float:
    """Since the epoch."""
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(stat(pid)[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age_s


def tree(root: int) -> dict[int, int]:
    """It and all that descend from it, each with its parent, but not this process."""
    children: dict[int, list[int]] = defaultdict(list)
    for pid in every_pid():
        with suppress(OSError, IndexError):
            state, parent = stat(pid)[:2]
            children[int(parent)] += [pid] * (state != "Z" and pid != os.getpid())
    found, queue = {root: 0}, [root]
    for parent_pid in queue:
        found |= dict.fromkeys(children[parent_pid], parent_pid)
        queue += children[parent_pid]
    return found


def children(pid: int) -> list[int]:
    """Unlike `tree`, it looks at no other process."""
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
    """As it was at launch."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def command(pid: int) -> list[str]:
    """Or the title that it has given itself."""
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0 ").split("\0")


def has_torch(pid: int) -> bool:
    return "/libtorch_python" in _mapped(pid)


def has_mapped(pid: int, name: str) -> bool | None:
    """None for a process that is ending, or that may not be read."""
    with ignoring(OSError):
        return name in mapped if (mapped := _mapped(pid)) else None
    return None


def python_version(pid: int) -> tuple[int, int] | None:
    match = _PYTHON.search(_mapped(pid))
    return None if match is None else (int(match[1]), int(match[2]))


def is_free_threaded(pid: int) -> bool:
    return _FREE_THREADED.search(_mapped(pid)) is not None


def cpu_ns(pid: int) -> int:
    """Of all its threads. The clock's number is made as `clock_getcpuclockid` makes it."""
    return time.clock_gettime_ns(~pid << 3 | 2)


def owner(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return int(status.partition("\nUid:")[2].split()[1])


def _mapped(pid: int) -> str:
    return Path(f"/proc/{pid}/maps").read_text(errors="replace")
