"""Status files: one for each process that steps."""

import os
import socket
import time
from pathlib import Path
from typing import Any, Literal, TypedDict

from stepscope.errors import StepscopeError, describe
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document

VERSION = 1
SILENT_AFTER_S = 30.0
GONE = ("exited", "dead", "silent")

Kind = Literal[
    "accepted", "delayed", "opened", "saved", "ignored", "refused", "dropped", "skipped", "failed"
]
FINAL_KINDS = ("saved", "ignored", "refused", "dropped", "failed")


class Outcome(TypedDict):
    """One thing that happened to a request."""

    time: float
    request: str
    kind: Kind
    message: str
    trace: str | None


class Status(TypedDict):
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
    step_time_s: float | None
    driver: str | None
    backend: str | None
    close: dict[str, str] | None
    config_error: str | None
    outcomes: list[Outcome]
    warnings: list[str]


def process_start(pid: int) -> str | None:
    """What tells a living process from a later one with its pid. None if it is not running."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] in "ZX" else f"{_pid_namespace()}:{fields[19]}"
    except (OSError, IndexError):
        return None


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def read_statuses(control: ControlFolder) -> tuple[list[Status], list[str]]:
    """The newest status of every process, and what is wrong with the files that we cannot read."""
    newest: dict[str, Status] = {}
    problems = []
    for home in control.homes:
        for path in sorted(home.glob("status/*.json")):
            try:
                status = _checked(read_document(path, VERSION), path)
            except (OSError, StepscopeError) as error:
                problems.append(describe(error))
                continue
            if path.name not in newest or newest[path.name]["updated"] < status["updated"]:
                newest[path.name] = status
    host, now = socket.gethostname(), time.time()
    for status in newest.values():
        status["state"] = _true_state(status, host, now)
    return sorted(newest.values(), key=lambda s: (s["run"], s["rank"], s["pid"])), problems


def _checked(document: Any, path: Path) -> Status:
    if not Status.__required_keys__ <= document.keys():
        raise StepscopeError(f"{path} is not a status file.")
    status: Status = document
    return status


def _true_state(status: Status, host: str, now: float) -> str:
    if status["state"] == "exited":
        return "exited"
    start = status["process_start"]
    visible = status["host"] == host and start and start.startswith(f"{_pid_namespace()}:")
    if visible and process_start(status["pid"]) != start:
        return "dead"
    return "silent" if now - status["updated"] > SILENT_AFTER_S else status["state"]


def current(statuses: list[Status]) -> list[Status]:
    """The runs that still have a living process, or else the run that ended last."""
    runs = {status["run"] for status in statuses if status["state"] not in GONE}
    if statuses and not runs:
        runs = {max(statuses, key=lambda status: status["updated"])["run"]}
    return [status for status in statuses if status["run"] in runs]
