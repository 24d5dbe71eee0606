"""Keeps a process's role log, for as long as its job has more than one role."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from stepscope.base import processes
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.writer import ControlWriter
from stepscope.store import role_log
from stepscope.store.files import append, encode_document
from stepscope.store.role_log import Doing, Line, Look
from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame
from stepscope.store.step_sources import BACKWARD_PASSES

_EVERY_S, _IN_USE_FOR_S = 1.5, 20.0
_RECENT_LOOKS = 80
_FEWEST_READS, _PROGRESS_COUNTS_S = 6, 4.0


class RoleRecorder:
    def __init__(self, process: JobProcess, samples: Samples, writer: ControlWriter) -> None:
        self._process, self._samples, self._writer = process, samples, writer
        self._name = role_log.file_name(process.context.identity.host, process.pid, process.started)
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[Stack, int] = {}
        self._recent: deque[Doing] = deque(maxlen=_RECENT_LOOKS)
        self._written_at = self._touched_at = self._progress_at = 0.0
        self._reads = 0
        self._home: Path | None = None

    @property
    def working_share(self) -> float | None:
        """Of its last looks."""
        recent = list(self._recent)
        return round(1 - recent.count(Doing.WAITING) / len(recent), 2) if recent else None

    def flush(self, *, last: bool = False) -> None:
        if not last and time.time() - self._written_at < _EVERY_S:
            return
        self._written_at, process, waiting = time.time(), self._process, self._samples.looks
        takes_no_steps = process.first_step is None and not process.facts.has_an_optimizer
        takes_no_steps |= (
            process.facts.driver == BACKWARD_PASSES and process.facts.identity.is_a_worker
        )
        is_its_own = self._samples.is_on and (takes_no_steps or process.facts.identity.names_a_role)
        if is_its_own and time.time() - self._touched_at > _IN_USE_FOR_S / 4:
            self._touched_at = time.time()
            self._writer.write(role_log.FOLDER, lambda home: (home / role_log.IN_USE).touch())
        self._samples.has_roles = is_its_own or self._is_in_use()
        if self._samples.has_roles and (looks := [waiting.popleft() for _ in range(len(waiting))]):
            self._recent += (look.doing for look in looks)
            self._note_progress({look.doing for look in looks})
            self._writer.write(role_log.FOLDER, lambda home: self._add(home, looks))

    def withdraw(self) -> None:
        for suffix in ("", ".1") if self._home is not None else ():
            with suppress(OSError):
                os.unlink(f"{self._home}/{self._name}{suffix}")
        self._home = None

    def _note_progress(self, doings: set[Doing]) -> None:
        """Brief tasks leave no look in between them, but each is read from a pipe."""
        earlier, self._reads = self._reads, processes.reads(self._process.pid)
        takes_tasks = Doing.WAITING in doings or self._reads - earlier >= _FEWEST_READS
        if Doing.WORKING in doings and takes_tasks:
            self._progress_at = time.time()

    @property
    def is_working(self) -> bool:
        return bool(self._recent) and self._recent[-1] is not Doing.WAITING

    @property
    def makes_progress(self) -> bool:
        return time.time() - self._progress_at < _PROGRESS_COUNTS_S

    def _is_in_use(self) -> bool:
        for home in self._process.context.control.homes:
            with suppress(OSError):
                return time.time() - os.stat(f"{home}/{role_log.IN_USE}").st_mtime < _IN_USE_FOR_S
        return False

    def _add(self, home: Path, looks: list[Look]) -> None:
        """Unless the last write went to this very file, the line defines all that it uses."""
        if self._home != home:
            self._frames, self._stacks = {}, {}
        self._home, path = None, home / self._name
        line = Line(role_log.VERSION, round(looks[0].time, 3), {}, {}, [])
        for look in looks:
            into_ms = -1 if look.step_began is None else round(1000 * (look.time - look.step_began))
            after_ms = round(1000 * (look.time - line.time))
            line.looks.append((after_ms, look.doing, self._number(look.stack, line), into_ms))
        if append(path, b"\n" + encode_document(line, compact=True)) > role_log.MOST_BYTES:
            os.replace(path, f"{path}.1")
            self._frames, self._stacks = {}, {}
        self._home = home

    def _number(self, stack: Stack, line: Line) -> int:
        if (number := self._stacks.get(stack)) is None:
            for frame in stack:
                if frame not in self._frames:
                    line.frames[self._frames.setdefault(frame, len(self._frames))] = frame
            number = self._stacks[stack] = len(self._stacks)
            line.stacks[number] = [self._frames[frame] for frame in stack]
        return number
