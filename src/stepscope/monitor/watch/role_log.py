"""Keeps a process's role log, for as long as its job has more than one role."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from stepscope.monitor.process import Watched
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import processes
from stepscope.store import role_log
from stepscope.store.files import append, encode_document
from stepscope.store.role_log import RoleLogLine, RoleSample, WorkState
from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame
from stepscope.store.status import Status

_IN_USE_FOR_S = 20.0
_RECENT_LOOKS = 80
_FEWEST_READS, _PROGRESS_COUNTS_S = 6, 4.0


class RoleRecorder:
    def __init__(self, process: Watched, writer: ControlWriter) -> None:
        self._process, self._writer = process, writer
        self._name = role_log.file_name(process.context.identity.host, process.pid, process.started)
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[Stack, int] = {}
        self._recent: deque[WorkState] = deque(maxlen=_RECENT_LOOKS)
        self._touched_at = self._progresses_until = 0.0
        self._reads, self._noted_at = 0, time.time()
        self._home: Path | None = None

    def added_to(self, status: Status) -> Status:
        """Adds to a status what the last samples have shown."""
        if recent := list(self._recent):
            status.working_share = round(1 - recent.count(WorkState.WAITING) / len(recent), 2)
            status.is_working = recent[-1] is not WorkState.WAITING
        status.makes_progress = time.time() < self._progresses_until
        return status

    def have_the_others_keep_one(self) -> None:
        if time.time() - self._touched_at > _IN_USE_FOR_S / 4:
            self._touched_at = time.time()
            self._writer.write(role_log.FOLDER, lambda home: (home / role_log.IN_USE).touch())

    def add(self, looks: list[RoleSample]) -> None:
        if looks:
            self._recent += (look.doing for look in looks)
            self._note_progress(looks)
            self._writer.write(role_log.FOLDER, lambda home: self._add(home, looks))

    def withdraw(self) -> None:
        for suffix in ("", ".1") if self._home is not None else ():
            with suppress(OSError):
                os.unlink(f"{self._home}/{self._name}{suffix}")
        self._home = None

    def _note_progress(self, looks: list[RoleSample]) -> None:
        # Brief tasks leave no look in between them, but each is read from a pipe.
        doings, now = {look.doing for look in looks}, time.time()
        since_s, self._noted_at = now - self._noted_at, now
        if WorkState.WORKING not in doings:
            return
        earlier, self._reads = self._reads, processes.reads(self._process.pid)
        if WorkState.WAITING in doings or self._reads - earlier >= _FEWEST_READS:
            self._progresses_until = now + max(_PROGRESS_COUNTS_S, 2.5 * since_s)

    def is_in_use(self) -> bool:
        for home in self._process.context.control.homes:
            with suppress(OSError):
                return time.time() - os.stat(f"{home}/{role_log.IN_USE}").st_mtime < _IN_USE_FOR_S
        return False

    def _add(self, home: Path, looks: list[RoleSample]) -> None:
        # Unless the last write went to this very file, the line defines all that it uses.
        if self._home != home:
            self._frames, self._stacks = {}, {}
        self._home, path = None, home / self._name
        line = RoleLogLine(role_log.VERSION, round(looks[0].time, 3), {}, {}, [])
        for look in looks:
            into_ms = -1 if look.step_began is None else round(1000 * (look.time - look.step_began))
            after_ms = round(1000 * (look.time - line.time))
            line.looks.append((after_ms, look.doing, self._number(look.stack, line), into_ms))
        if append(path, b"\n" + encode_document(line, compact=True)) > role_log.MOST_BYTES:
            os.replace(path, f"{path}.1")
            self._frames, self._stacks = {}, {}
        self._home = home

    def _number(self, stack: Stack, line: RoleLogLine) -> int:
        if (number := self._stacks.get(stack)) is None:
            for frame in stack:
                if frame not in self._frames:
                    line.frames[self._frames.setdefault(frame, len(self._frames))] = frame
            number = self._stacks[stack] = len(self._stacks)
            line.stacks[number] = [self._frames[frame] for frame in stack]
        return number
