"""Asks the helper about each rank's device in turn, on a thread that nothing else waits for."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from stepscope.base import processes
from stepscope.base.environment import SWITCHES
from stepscope.errors import StepscopeError
from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import JobProcess
from stepscope.store.conditions import DeviceHealth

_FIRST_EVERY_S, _LATER_EVERY_S, _SHARE_OF_THE_RUN = 1.0, 10.0, 0.02
_SILENT_AFTER_S = 10.0
# The answers get a descriptor of their own, since a driver may print.
_PROGRAM = """\
import os, sys
parent, *sys.path = sys.argv[1:]
answers = open(os.dup(1), "w")
os.dup2(2, 1)
from stepscope.native.libc import die_with_parent
die_with_parent(int(parent))
from stepscope.monitor.devices.helper import serve
serve(answers)
"""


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
        command = [sys.executable, "-S", "-c", _PROGRAM, str(os.getpid()), *sys.path]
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
        """In a container the driver gives the host's ids, so processes can only be counted."""
        ours = {pid for each in self._devices for pid in (each.pid, *each.facts.children)}
        if process.pid in pids:
            return sum(not _is_of_the_job(pid, process) for pid in {*pids} - ours)
        users = max(len(self._devices), process.context.identity.local_size)
        if len(pids) > users:
            others = set(processes.every_pid()) - {each.pid for each in self._devices}
            users += sum(_is_of_the_job(pid, process) and _has_a_device(pid) for pid in others)
        return max(len(pids) - users, 0)


def _is_of_the_job(pid: int, rank: JobProcess) -> bool:
    """Such as a server for generation, which was started with the same control folder."""
    with suppress(OSError):
        theirs, own = processes.environ(pid), processes.environ(rank.pid)
        is_armed_alike = all(theirs.get(name) == own.get(name) for name in SWITCHES)
        return is_armed_alike and any(map(own.get, SWITCHES))
    return False


def _has_a_device(pid: int) -> bool:
    """A fork inherits its parent's mappings, but is nothing to the driver."""
    with suppress(OSError):
        mapped = (processes.has_mapped(pid, name) for name in ("/dev/nvidia", "/dev/davinci"))
        return any(mapped) and not processes.is_a_fork(pid)
    return False


@cache
def of_this_node() -> Readings:
    return Readings()
