"""Status files: one for each process that steps, and in a job of several, one for each node."""

import os
import socket
import time
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stepscope.errors import StepscopeError, describe
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document

VERSION = 1
NODES = "status/nodes"
SILENT_AFTER_S = 30.0
GONE = ("exited", "dead", "silent")

Kind = Literal[
    "accepted", "delayed", "opened", "saved", "ignored", "refused", "dropped", "skipped", "failed"
]
FINAL_KINDS = ("saved", "ignored", "refused", "dropped", "failed")


class Outcome(Struct):
    """One thing that happened to a request."""

    time: float
    request: str
    kind: Kind
    message: str
    capture: str | None
    trace: str | None
    # Why a saved trace does not hold quite the steps that were asked for.
    flaw: str | None


class Recent(Struct):
    """The watch's last steps."""

    wall_us: list[int]
    # By the step log's names, over those outside our windows.
    median: dict[str, int]
    host_bytes: int | None
    device_bytes: int | None
    events: list[str]
    p95_us: int | None = None


class Status(Struct):
    version: int
    updated: float
    host: str
    pid: int
    process_start: str | None
    job: str
    run: str
    rank: int
    world_size: int
    mode: str
    daemons: dict[str, str]
    state: str
    step: int
    global_step: int | None
    step_time_s: float | None
    recent: Recent | None
    driver: str | None
    backend: str | None
    close: dict[str, str] | None
    config_error: str | None
    outcomes: list[Outcome]
    warnings: list[str]
    # Such as CPU, CUDA or NPU.
    device: str | None = None


class NodeFile(Struct):
    version: int
    processes: list[Status]


def process_start(pid: int) -> str | None:
    """What tells a living process from a later one with its pid. None if it is not running."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] in "ZX" else f"{_pid_namespace()}:{fields[19]}"
    except (OSError, IndexError):
        return None


@cache
def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def read_file(path: Path) -> list[Status]:
    document = read_document(path, VERSION, dict[str, Any])
    try:
        return msgspec.convert(document.get("processes", [document]), list[Status])
    except msgspec.ValidationError as error:
        raise StepscopeError(f"{path} is not a status file ({error}).") from None


def read_statuses(control: ControlFolder, *patterns: str) -> tuple[list[Status], list[str]]:
    """The newest status of every process, and what is wrong with the files that we cannot read."""
    newest: dict[tuple[str, int, str], Status] = {}
    problems = []
    patterns = patterns or (f"{NODES}/*.json", "status/*.json")
    for path in (path for home in control.homes for p in patterns for path in home.glob(p)):
        try:
            found = read_file(path)
        except (OSError, StepscopeError) as error:
            problems.append(describe(error))
            continue
        for status in found:
            key = status.run, status.rank, f"{status.host} {status.pid}"
            if key not in newest or _recency(newest[key]) <= _recency(status):
                newest[key] = status
    for status in newest.values():
        status.state = true_state(status)
    return [newest[key] for key in sorted(newest)], problems


def _recency(status: Status) -> tuple[bool, float]:
    return status.state == "exited", status.updated


def true_state(status: Status) -> str:
    """A process cannot write that it is dead, or that it has stopped writing."""
    if status.state in GONE:
        return status.state
    start = status.process_start or ""
    here = start and status.host == socket.gethostname()
    if here and start.startswith(f"{_pid_namespace()}:") and process_start(status.pid) != start:
        return "dead"
    return "silent" if time.time() - status.updated > SILENT_AFTER_S else status.state


def current(statuses: list[Status]) -> list[Status]:
    """The runs that still have a living process, or else the run that ended last."""
    runs = {status.run for status in statuses if status.state not in GONE}
    if statuses and not runs:
        runs = {max(statuses, key=lambda status: status.updated).run}
    return [status for status in statuses if status.run in runs]
