"""What /proc tells of a tree of processes while it is sampled."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stepscope.base import processes
from stepscope.host import cpu_use
from stepscope.host.frames import Frames
from stepscope.store.samples import CpuUse, Period, Settings

_DEVICES = {"/dev/nvidia": "CUDA", "/dev/davinci": "NPU", "/dev/kfd": "CUDA"}
_WAKES_OF_AN_IDLE_THREAD = 5


@dataclass
class Facts:
    environ: dict[str, str]
    has_torch: bool
    frames: Frames
    settings: Settings
    first: tuple[int, CpuUse]
    last: tuple[int, CpuUse]

    def period(self, our_cpu_s: float) -> Period:
        """Less the load that we have added ourselves."""
        cpu = cpu_use.difference(self.first[1], self.last[1])
        waiting = cpu.waiting and max(cpu.waiting - our_cpu_s, 0)
        busy = cpu.cores_busy and max(cpu.cores_busy - our_cpu_s, 0)
        cpu = replace(cpu, waiting=waiting, cores_busy=busy)
        return Period(False, self.first[0], max(self.last[0], self.first[0] + 1), 0, None, cpu)


class Tree:
    def __init__(self, root: int) -> None:
        self._root = root
        self.parents: dict[int, int] = {}
        self.facts: dict[int, Facts] = {}
        # Those that were alive together, at each look.
        self.alive: set[frozenset[int]] = set()
        self.look()

    def look(self) -> None:
        now = processes.tree(self._root)
        self.parents = now | self.parents
        self.alive.add(frozenset(now))
        for pid in now:
            with suppress(OSError):
                used = time.time_ns(), cpu_use.so_far(pid, pid)
                if pid not in self.facts:
                    frames = Frames(Path(f"/proc/{pid}/root"), Path(f"/proc/{pid}/cwd"))
                    known = processes.environ(pid), processes.has_torch(pid), frames
                    self.facts[pid] = Facts(*known, _settings(pid), used, used)
                elif used[1].running is not None or self.facts[pid].first[1].running is None:
                    self.facts[pid].last = used
                if self.facts[pid].settings.device == "CPU" and _runs_backward_on_a_device(pid):
                    self.facts[pid].settings.device = "accelerator"


def _runs_backward_on_a_device(pid: int) -> bool:
    """Any kind of device has a thread of autograd's, which wakes only for work on that device."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            status = (task / "status").read_text(errors="replace")
            if status.startswith("Name:\tpt_autograd"):
                woken = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)
                if woken is None or int(woken[1]) > _WAKES_OF_AN_IDLE_THREAD:
                    return True
    return False


def _settings(pid: int) -> Settings:
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            files.append(os.readlink(link))
    devices = [name for start, name in _DEVICES.items() if any(f.startswith(start) for f in files)]
    cores, quota = len(os.sched_getaffinity(pid)), cpu_use.limit(process=str(pid))[0]
    return Settings((devices or ["CPU"])[0], 1, cores, quota, 1, {}, [], [])
