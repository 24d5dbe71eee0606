"""The memory and time that a window may take."""

import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from stepscope.boot.signal_errors import ignoring
from stepscope.config.model import Config

_OVERRUN_FACTOR = 3
_SHORTEST_OVERRUN_S = 1.0
_CGROUPS = Path("/sys/fs/cgroup")


def resident_bytes() -> int:
    with ignoring(OSError), open("/proc/self/statm", "rb") as file:
        fields = file.read().split()
        # Less the pages that are shared, such as a DataLoader's batches and mapped files.
        return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGE_SIZE")
    return 0


def free_bytes(proc: Path = Path("/proc"), cgroups: Path = _CGROUPS) -> int | None:
    """The least that the host, or any control group we are in, has left."""
    amounts = []
    with ignoring(OSError, KeyError):
        amounts.append(_table(proc / "meminfo")["MemAvailable:"] * 1024)
    with ignoring(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            group = Path(name.lstrip("/"))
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


def _headroom_bytes() -> int:
    """How much more than now the process has ever had in memory."""
    with ignoring(OSError, KeyError):
        lines = Path("/proc/self/status").read_bytes().splitlines()
        sizes = {row[0]: int(row[1]) for row in map(bytes.split, lines) if row[0][:2] == b"Vm"}
        return (sizes[b"VmHWM:"] - sizes[b"VmRSS:"]) * 1024
    return 0


class Growth:
    """How much the process has grown since a window opened, apart from the job's activations.

    Those come and go within a step, so it compares the ends of steps. In mid-step it counts only
    what exceeds the job's own peak.
    """

    def __init__(self, usual_step_s: float | None) -> None:
        """On the training thread, between two steps."""
        self._at_opening = self._at_step_end = self._peak = resident_bytes()
        self._headroom = _headroom_bytes()
        self._step_began = monotonic()
        self._step_s = usual_step_s or float("inf")

    def step_ended(self) -> None:
        began, self._step_began = self._step_began, monotonic()
        self._step_s = self._step_began - began
        self._at_step_end = resident_bytes()

    def bytes(self) -> int:
        now, at_step_end = resident_bytes(), self._at_step_end
        usual_s = max(_OVERRUN_FACTOR * self._step_s, _SHORTEST_OVERRUN_S)
        ceiling = self._peak
        if monotonic() - self._step_began < usual_s:
            # A step's own peak may lie between two of our samples.
            ceiling, self._peak = at_step_end + self._headroom, max(self._peak, now)
        return max(at_step_end - self._at_opening, 0) + max(now - max(ceiling, at_step_end), 0)


class Budget:
    def __init__(self, config: Config, local_ranks: int, needed_bytes: Callable[[], int]) -> None:
        self._started = monotonic()
        self._seconds = config.max_window_s
        self._needed_bytes = needed_bytes
        free = free_bytes()
        share_mb = float("inf") if free is None else free / 4 / local_ranks / 2**20
        self._memory_mb = config.max_memory_mb or share_mb

    def out_of_time(self) -> str | None:
        if monotonic() - self._started > self._seconds:
            return f"it passed its time limit of {self._seconds:g} s (max_window_s)"
        return None

    def out_of_memory(self) -> str | None:
        if (needed_mb := self._needed_bytes() / 2**20) > self._memory_mb:
            return (
                f"it needs about {needed_mb:.0f} MB to close, over its memory budget of "
                f"{self._memory_mb:.0f} MB (max_memory_mb)"
            )
        return None
