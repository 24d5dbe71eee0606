"""The memory that this process has, and that the host and its control groups have left."""

import os
import sys
from pathlib import Path

from stepscope.procfs import processes
from stepscope.util.signal_errors import ignoring

_CGROUPS = Path("/sys/fs/cgroup")


def worker_pids() -> list[int]:
    """Lists the pids of multiprocessing's children.

    Its own `active_children` would also reap them.
    """
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return [pid for child in children if (pid := getattr(child._popen, "pid", None))]


def kill_count_files(
    proc: Path = Path("/proc"), cgroups: Path = _CGROUPS, process: str = "self"
) -> list[str]:
    """Returns where the kernel may count the kills for memory in the process's control group."""
    files = []
    with ignoring(OSError):
        for controllers, path in processes.control_groups(proc / process):
            for group in (path, Path()):  # A container sees its own group as the root.
                if "memory" in controllers:
                    files.append(str(cgroups / "memory" / group / "memory.oom_control"))
                elif not controllers:
                    files.append(str(cgroups / group / "memory.events"))
    return files


def resident_bytes(pid: int | str = "self") -> int:
    with ignoring(OSError, IndexError), open(f"/proc/{pid}/statm", "rb") as file:
        fields = file.read().split()
        # Less the pages that are shared, such as a DataLoader's batches and mapped files.
        return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGE_SIZE")
    return 0


def free_bytes(proc: Path = Path("/proc"), cgroups: Path = _CGROUPS) -> int | None:
    """Returns the least that the host, or any control group we are in, has left."""
    amounts = []
    with ignoring(OSError, KeyError):
        amounts.append(_table(proc / "meminfo")["MemAvailable:"] * 1024)
    with ignoring(OSError):
        for controllers, group in processes.control_groups(proc / "self"):
            if controllers and "memory" not in controllers:
                continue
            for folder in (group, *group.parents):
                with ignoring(OSError, ValueError):
                    amounts.append(_left_in_group(cgroups, folder, version_1=bool(controllers)))
    return min(amounts, default=None)


def _left_in_group(cgroups: Path, group: Path, *, version_1: bool) -> int:
    if version_1:
        folder = cgroups / "memory" / group
        limit, used, cache = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    else:
        folder = cgroups / group
        limit, used, cache = "memory.max", "memory.current", "inactive_file"
    reclaimable = _table(folder / "memory.stat").get(cache, 0)
    return int((folder / limit).read_text()) - int((folder / used).read_text()) + reclaimable


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}


def headroom_bytes() -> int:
    """Returns how much more than now the process has ever had in memory."""
    with ignoring(OSError, KeyError):
        lines = Path("/proc/self/status").read_bytes().splitlines()
        sizes = {row[0]: int(row[1]) for row in map(bytes.split, lines) if row[0][:2] == b"Vm"}
        return (sizes[b"VmHWM:"] - sizes[b"VmRSS:"]) * 1024
    return 0
