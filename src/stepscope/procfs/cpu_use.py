"""The cores that the process may use, and how they were used."""

import os
import time
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path

from stepscope.procfs import processes
from stepscope.store.samples import CpuUse, Settings
from stepscope.util import threads
from stepscope.util.signal_errors import ignoring

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# Of a line in /proc/stat: user, nice, system, irq and softirq.
_BUSY_FIELDS = (1, 2, 3, 6, 7)
_STOLEN_FIELDS = (8,)
_PROCESSOR_FLAGS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


def so_far(native_id: int, pid: int | None = None) -> CpuUse:
    """Reads the CPU time of this process, unless another is named."""
    process, used = str(pid or "self"), 0.0 if pid else time.process_time()
    running = waiting = busy = stolen = None
    with ignoring(OSError, ValueError):
        fields = (_PROC / f"{process}/task/{native_id}/schedstat").read_text().split()
        running, waiting = (int(field) / 1e9 for field in fields[:2])
    with ignoring(OSError, ValueError, IndexError):
        ours = {f"cpu{core}" for core in os.sched_getaffinity(native_id)}
        rows = list(map(str.split, (_PROC / "stat").read_text().splitlines()))
        busy, stolen = (
            sum(int(row[field]) for row in rows if row[0] in ours for field in fields)
            / os.sysconf("SC_CLK_TCK")
            for fields in (_BUSY_FIELDS, _STOLEN_FIELDS)
        )
    if pid:
        with ignoring(OSError):
            used = sum(map(int, processes.stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")
    return CpuUse(used, running, waiting, busy, limit(process=process)[1], stolen)


def of_other_threads(native_id: int, earlier: dict[str, float]) -> dict[str, float]:
    used = {}
    for thread in threads.of_the_job():
        with ignoring(OSError, ValueError, IndexError):
            if thread.native_id != native_id:
                name = f"{thread.name} ({thread.native_id})"
                text = (_PROC / f"self/task/{thread.native_id}/schedstat").read_text()
                used[name] = round(int(text.split()[0]) / 1e9 - earlier.get(name, 0), 6)
    return used


def difference(earlier: CpuUse, later: CpuUse) -> CpuUse:
    pairs = zip(astuple(earlier), astuple(later), strict=True)
    process, *rest = (None if None in (old, new) else round(new - old, 6) for old, new in pairs)
    return CpuUse(process or 0, *rest)


def add_to(settings: Settings, process: str = "self") -> None:
    """Adds what the host tells of the process's cores."""
    settings.quota_cores = limit(process=process)[0]
    with ignoring(OSError), (_PROC / "cpuinfo").open() as file:
        flags = set(file.read(8192).split())
        settings.native_dtypes = [
            name for name, any_of in _PROCESSOR_FLAGS.items() if any_of & flags
        ]


def limit(
    proc: Path = _PROC, cgroups: Path = _CGROUPS, process: str = "self"
) -> tuple[float | None, float | None]:
    """Returns the tightest quota of our control groups in cores, and the seconds it has throttled
    them.
    """
    limits = []
    for folder in _groups(proc / process, cgroups):
        with ignoring(OSError, ValueError, KeyError):
            stat = dict(map(str.split, (folder / "cpu.stat").read_text().splitlines()))
            if (folder / "cpu.max").exists():
                quota, period = map(int, (folder / "cpu.max").read_text().split())
                throttled = int(stat["throttled_usec"]) / 1e6
            else:
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                quota, period = (int((folder / name).read_text()) for name in names)
                throttled = int(stat["throttled_time"]) / 1e9
            limits += [(quota / period, throttled)] if quota > 0 else []
    return min(limits) if limits else (None, None)


@lru_cache(64)
def _groups(process: Path, cgroups: Path) -> list[Path]:
    """Lists the control groups that can have a quota. A process stays in its groups."""
    folders: list[Path] = []
    with ignoring(OSError):
        for controllers, group in processes.control_groups(process):
            if not controllers or "cpu" in controllers:
                root = cgroups / "cpu" if controllers else cgroups
                folders += [root / folder for folder in (group, *group.parents)]
    files = ("cpu.max", "cpu.cfs_quota_us")
    return [folder for folder in folders if any(os.path.exists(folder / name) for name in files)]
