"""Looks from outside at a job that has built no model yet, and so has no monitor."""

import os
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from stepscope import classify
from stepscope.classify.health import read_statuses
from stepscope.errors import StepscopeError
from stepscope.monitor.stacks.readers import StackReader
from stepscope.monitor.stacks.source import Frames
from stepscope.procfs import processes
from stepscope.store import job_facts
from stepscope.store.control import ControlFolder
from stepscope.store.job_facts import StartUp
from stepscope.store.status import GONE
from stepscope.util.environment import CONFIG_PATH


def launched_with(control: ControlFolder) -> list[int]:
    """Finds this host's processes that were launched with a control folder, before they say so.

    Those that have loaded torch. A shell, or a command of ours, may have the variable too.
    """
    found = []
    for pid in psutil.pids():
        with suppress(OSError, KeyError):
            named = os.path.expanduser(processes.environ(pid)[CONFIG_PATH].strip())
            folder = Path(processes.cwd(pid), named)
            if folder.resolve() == control.path.resolve() and processes.has_torch(pid):
                found.append(pid)
    return found


_SAMPLED_S, _PERIOD_S, _MOST_PROCESSES = 2.0, 0.02, 3


def age_s(control: ControlFolder) -> float:
    """Returns the age of a job on this host that has yet to take a step, and otherwise 0."""
    living = [status for status in read_statuses(control)[0] if status.state not in GONE]
    if any(status.step or status.health == "serving" for status in living):
        return 0
    with suppress(OSError, ValueError):
        return time.time() - min(map(processes.started, launched_with(control)))
    return 0


def glimpse(control: ControlFolder) -> StartUp | None:
    """Samples the oldest process that is no launcher, unless the job has a status of its own."""
    if any(status.state not in GONE for status in read_statuses(control)[0]):
        return None
    for pid in sorted(launched_with(control))[:_MOST_PROCESSES]:
        with suppress(OSError, StepscopeError):
            if (found := _sampled(pid)) is not None:
                return found
    return None


def _sampled(pid: int) -> StartUp | None:
    frames, stacks = Frames(Path(f"/proc/{pid}/root"), Path(f"/proc/{pid}/cwd")), []
    with closing(StackReader(pid, None, frames)) as outside:
        outside.calls(pid)  # The reader takes a moment to start.
        began = time.time()
        while time.time() < began + _SAMPLED_S and (calls := outside.calls(pid)):
            stacks.append((outside.stack(calls[pid]), processes.state(pid) != "R"))
            time.sleep(_PERIOD_S)
    rank = processes.environ(pid).get("RANK", "")
    waits = sum(classify.waits_for_children(stack) for stack, _ in stacks) > len(stacks) / 2
    if not stacks or (waits and any(map(processes.has_torch, processes.descendants(pid)))):
        return None
    each_s = (time.time() - began) / len(stacks)
    weighed = job_facts.heaviest((*each, each_s) for each in stacks)
    about = int(rank) if rank.isdecimal() else 0, processes.started(pid), time.time()
    return StartUp(job_facts.VERSION, *about, weighed, is_a_glimpse=True)
