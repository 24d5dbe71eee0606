"""The role log: when a process of a job with several roles worked, and when it waited.

`DIR/roles/<process>.jsonl` has a line for each few seconds. Each line defines the frames and the
stacks that no earlier line of that file has. A full file becomes `<process>.jsonl.1`.
"""

import json
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from stepscope.errors import StepscopeError
from stepscope.store.control import ENDED, ControlFolder
from stepscope.store.files import read_document, read_snapshot
from stepscope.store.samples import Frame

VERSION = 1
FOLDER = "roles"
# Processes with a role of their own touch it, and the others then keep a role log too.
IN_USE = f"{FOLDER}/in-use"
MOST_BYTES = 512 << 10


class WorkState(IntEnum):
    WORKING = 0
    # For work, or for the result of another process.
    WAITING = 1
    # For the answer of a server or a program, which may be no part of the job.
    CALLING = 2


class RoleSample(NamedTuple):
    time: float
    doing: WorkState
    stack: tuple[Frame, ...]
    # When the step began. None in a process that takes no steps.
    step_began: float | None = None


class RoleLogLine(Struct):
    version: int
    time: float
    frames: dict[int, Frame]
    stacks: dict[int, list[int]]
    # Milliseconds since `time`, a Doing, a stack, and milliseconds into the step or -1.
    looks: list[tuple[int, WorkState, int, int]]


class EndedWorkerLogs(Struct):
    """The logs of the last workers that have ended, by each one's process."""

    version: int
    logs: dict[str, str]


def file_name(host: str, pid: int, process_start: str | None) -> str:
    return f"{FOLDER}/{host}-{pid}-{(process_start or '0').rpartition(':')[2]}.jsonl"


def read(control: ControlFolder, name: str) -> list[RoleSample]:
    """Gives the oldest first. A damaged line is left out."""
    paths = [home / f"{name}{suffix}" for home in control.homes for suffix in (".1", "")]
    return sorted((look for path in paths for look in _read(path)), key=lambda look: look.time)


def read_of_ended(control: ControlFolder, run: str) -> dict[str, list[RoleSample]]:
    for path in (home / FOLDER / f"{run}{ENDED}" for home in control.homes):
        with suppress(OSError):
            logs = read_document(path, VERSION, EndedWorkerLogs).logs
            return {process: _looks_in(log.encode(), path) for process, log in logs.items()}
    return {}


def _read(path: Path) -> list[RoleSample]:
    with suppress(OSError):
        return _looks_in(read_snapshot(path, 8 * MOST_BYTES).content, path)
    return []


def _looks_in(content: bytes, path: Path) -> list[RoleSample]:
    frames, stacks, looks = dict[int, Frame](), dict[int, tuple[Frame, ...]](), list[RoleSample]()
    for text in content.splitlines():
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            if (document := json.loads(text))["version"] > VERSION:
                raise StepscopeError(f"{path} has a newer format. Upgrade stepscope.")
            line = msgspec.convert(document, RoleLogLine, str_keys=True)
            frames |= line.frames
            stacks |= {
                number: tuple(frames[index] for index in stack if index in frames)
                for number, stack in line.stacks.items()
            }
            for after_ms, doing, stack, into_ms in line.looks:
                time = line.time + after_ms / 1000
                began = None if into_ms < 0 else time - into_ms / 1000
                looks.append(RoleSample(time, doing, stacks.get(stack, ()), began))
    return looks
