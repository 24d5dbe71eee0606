"""The processes of a job that was not armed: whether we may read them, and what each is."""

import os
import re
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stepscope import classify
from stepscope.classify import Activity, Origin, Stack
from stepscope.errors import StepscopeError
from stepscope.monitor.stacks.source import Frames
from stepscope.procfs import cpu_use, outside, processes
from stepscope.protocol.identity import identify
from stepscope.store.samples import CpuUse, SampledSteps, Settings

# Whether we may read a process's memory, and if not, what to change.


_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def check_permission(pid: int) -> None:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except (FileNotFoundError, ProcessLookupError):
        raise StepscopeError(f"no process {pid} runs here. Attach on the job's own host.") from None
    except PermissionError:
        raise permission_refusal(pid) from None


def permission_refusal(pid: int) -> StepscopeError:
    scope = 0
    with suppress(OSError, ValueError):
        scope = int(_YAMA.read_text())
    advice = what_to_change(os.geteuid(), outside.owner(pid), scope)
    return StepscopeError(f"the memory of process {pid} may not be read: {advice}")


def what_to_change(user: int, owner: int, ptrace_scope: int) -> str:
    as_root = f"sudo {shlex.join([sys.executable, '-m', 'stepscope', *sys.argv[1:]])}"
    if ptrace_scope >= 3:
        return "kernel.yama.ptrace_scope is 3, which holds until a reboot. Launch the job armed."
    if user != 0 and user != owner:
        return f"it belongs to user {owner}. Run this as that user, or: {as_root}"
    if user != 0 and ptrace_scope:
        return (
            f"kernel.yama.ptrace_scope is {ptrace_scope}. Run: {as_root} (or, for every process: "
            "sudo sysctl kernel.yama.ptrace_scope=0)"
        )
    return (
        "that takes the capability SYS_PTRACE. Attach as root from the container's host, or start "
        "the container with --cap-add SYS_PTRACE (in Kubernetes, securityContext.capabilities.add)."
    )


# Which of the sampled processes are ranks, and whose workers the others are.


_TRAINS = (*classify.COMPUTE, Activity.COMMUNICATION)


@dataclass
class ProcessTraits:
    environ: dict[str, str]
    has_torch: bool
    # Of all its threads, and the commonest of its main one.
    stacks: set[Stack]
    usual: Stack

    @property
    def is_a_worker(self) -> bool:
        return any(map(classify.worker_depth, self.stacks))

    @property
    def trains(self) -> bool:
        return any(classify.activity(stack) in _TRAINS for stack in self.stacks)

    @property
    def runs_the_users_code(self) -> bool:
        return any(classify.origin(frame) is not Origin.RUNTIME for frame in self.usual)

    @property
    def waits_for_children(self) -> bool:
        return classify.waits_for_children(self.usual)


def ancestors(pid: int, parents: Mapping[int, int]) -> list[int]:
    found = []
    while pid := parents.get(pid, 0):
        found.append(pid)
    return found


def ranks_among(seen: Mapping[int, ProcessTraits], parents: Mapping[int, int]) -> list[int]:
    """Finds the pids of the ranks.

    What a rank has started is its helper, unless that trains or has another rank.
    """
    possible = [pid for pid, it in seen.items() if not it.is_a_worker and it.runs_the_users_code]
    possible = [pid for pid in possible if seen[pid].has_torch] or possible
    above = {
        pid: [each for each in ancestors(pid, parents) if each in possible] for pid in possible
    }
    have_children = {each for chain in above.values() for each in chain}
    launchers = {p for p in have_children if seen[p].waits_for_children and not seen[p].trains}
    found = []
    for pid in sorted(set(possible) - launchers):
        owner = next((each for each in above[pid] if each not in launchers), None)
        if owner is None or seen[pid].trains or _told(seen[pid]) != _told(seen[owner]):
            found.append(pid)
    return found


def number_ranks(
    ranks: list[int], seen: Mapping[int, ProcessTraits]
) -> tuple[dict[int, int], int | None]:
    """Returns each rank's pid, and the job's size.

    That is None if the launcher's variables do not tell.
    """
    identities = [identify(seen[pid].environ) for pid in ranks]
    if len({identity.rank for identity in identities}) < len(ranks):
        return dict(enumerate(ranks)), None
    by_rank = {identity.rank: pid for identity, pid in zip(identities, ranks, strict=True)}
    return by_rank, max(len(ranks), *(identity.world_size for identity in identities))


def _told(process: ProcessTraits) -> list[str | None]:
    return [process.environ.get(name) for name in ("RANK", "LOCAL_RANK")]


# What /proc tells of a tree of processes while it is sampled.


_DEVICES = {"/dev/nvidia": "CUDA", "/dev/davinci": "NPU", "/dev/kfd": "CUDA"}
_WAKES_OF_AN_IDLE_THREAD = 5


@dataclass
class TreeFacts:
    environ: dict[str, str]
    has_torch: bool
    frames: Frames
    settings: Settings
    first: tuple[int, CpuUse]
    last: tuple[int, CpuUse]

    def period(self, our_cpu_s: float) -> SampledSteps:
        """Returns what the samples cover, less the load that we have added ourselves."""
        cpu = cpu_use.difference(self.first[1], self.last[1])
        waiting = cpu.waiting and max(cpu.waiting - our_cpu_s, 0)
        busy = cpu.cores_busy and max(cpu.cores_busy - our_cpu_s, 0)
        cpu = replace(cpu, waiting=waiting, cores_busy=busy)
        return SampledSteps(
            False, self.first[0], max(self.last[0], self.first[0] + 1), 0, None, cpu
        )


class Tree:
    def __init__(self, root: int) -> None:
        self._root = root
        self.parents: dict[int, int] = {}
        self.facts: dict[int, TreeFacts] = {}
        # Those that were alive together, at each look.
        self.alive: set[frozenset[int]] = set()
        self.look()

    def look(self) -> None:
        now = outside.tree(self._root)
        self.parents = now | self.parents
        self.alive.add(frozenset(now))
        for pid in now:
            with suppress(OSError):
                used = time.time_ns(), cpu_use.so_far(pid, pid)
                if pid not in self.facts:
                    frames = Frames(Path(f"/proc/{pid}/root"), Path(f"/proc/{pid}/cwd"))
                    known = processes.environ(pid), processes.has_torch(pid), frames
                    self.facts[pid] = TreeFacts(*known, _settings(pid), used, used)
                elif used[1].running is not None or self.facts[pid].first[1].running is None:
                    self.facts[pid].last = used
                if self.facts[pid].settings.device == "CPU" and _runs_backward_on_a_device(pid):
                    self.facts[pid].settings.device = "accelerator"


def _runs_backward_on_a_device(pid: int) -> bool:
    # Any kind of device has a thread of autograd's, which wakes only for work on that device.
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            status = (task / "status").read_text(errors="replace")
            if status.startswith("Name:\tpt_autograd"):
                woken = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)
                if woken is None or int(woken[1]) > _WAKES_OF_AN_IDLE_THREAD:
                    return True
    return False


def _settings(pid: int) -> Settings:
    files = processes.open_files(pid).values()
    devices = [name for start, name in _DEVICES.items() if any(f.startswith(start) for f in files)]
    cores, quota = len(os.sched_getaffinity(pid)), cpu_use.limit(process=str(pid))[0]
    return Settings((devices or ["CPU"])[0], 1, cores, quota, 1, {}, [], [])
