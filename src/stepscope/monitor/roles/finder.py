"""Finds a job's processes by their descent, their environment, their command and Ray's notes."""

import ast
import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from stepscope import classify
from stepscope.classify import Origin, Stack
from stepscope.procfs import outside, processes
from stepscope.procfs.processes import ExitCode
from stepscope.protocol import identity, notes
from stepscope.protocol.identity import without_its_number
from stepscope.protocol.role import START_HELPERS, clean_name, program_name, runs_a_tool
from stepscope.store.files import make_private
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash, exit_with, shortened_stack
from stepscope.util import environment

# Most children are over by then.
_YOUNGEST_S, _OLDEST_S = 1.5, 60.0
# Of the processes that have been refused, this many are looked at again in each search.
_ASKED_AGAIN = 4
_EXIT_SIGNAL_IN_STAT = 35


@dataclass
class FoundProcess:
    pid: int
    # Its ancestors in the job, the nearest first.
    above: list[int]
    words: list[str]
    environ: dict[str, str]
    # A fork, a child of multiprocessing, or one with a title. Only its stack tells its job.
    is_a_child: bool
    given: str
    in_ray: str = ""
    ray_job: str = ""


class Finder:
    def __init__(self) -> None:
        # By pid: the parent, and the time of the start.
        self._known: dict[int, tuple[int, float]] = {}
        self._undecided: set[int] = set()
        # They descend from the job, and may yet turn into a part of it by an exec.
        self._refused: dict[int, None] = {}
        self._of_the_job: set[int] = set()
        self._noted: dict[int, tuple[str, str, str]] = {}
        self._anchors: tuple[frozenset[int], frozenset[str]] = frozenset(), frozenset()

    def find(self, kin: frozenset[int], ray_jobs: frozenset[str], churn: int) -> list[FoundProcess]:
        """Gives each only once. `kin` are known to be of the job, and `churn` have lately ended.

        A job may start a child for every sample, so the more have ended, the older one must be.
        """
        self._list()
        if ray_jobs:
            self._read_notes(ray_jobs)
        if (anchors := (kin | frozenset(self._noted), ray_jobs)) != self._anchors:
            self._anchors, self._undecided = anchors, self._known.keys() - self._of_the_job
        for pid in list(self._refused)[:_ASKED_AGAIN]:
            del self._refused[pid]
            self._undecided.add(pid)
        latest, found = time.time() - min(_YOUNGEST_S * 2**churn, _OLDEST_S), list[FoundProcess]()
        for pid in sorted(self._undecided & self._known.keys(), key=lambda p: self._known[p][1]):
            if self._known[pid][1] > (time.time() - _YOUNGEST_S if pid in anchors[0] else latest):
                continue
            self._undecided.discard(pid)
            if (above := self._above(pid)) is not None:
                with suppress(OSError):
                    found += filter(None, [self._judge(pid, above)])
        return found

    def _list(self) -> None:
        living = set(psutil.pids())
        for pid in self._known.keys() - living:
            del self._known[pid]
            self._refused.pop(pid, None)
            self._noted.pop(pid, None)
        self._of_the_job &= living
        self._undecided &= living
        for pid in living - self._known.keys():
            with suppress(OSError, IndexError):
                fields = processes.stat(pid)
                # The job hides the programs that it starts for us behind a clone with no signal.
                parent = int(fields[1]) if int(fields[_EXIT_SIGNAL_IN_STAT]) else 0
                self._known[pid] = parent, processes.started(pid)
                self._undecided.add(pid)

    def _read_notes(self, ray_jobs: frozenset[str]) -> None:
        with suppress(OSError):
            for pid in notes.remove_stale_notes(known=self._of_the_job):
                with suppress(OSError, SyntaxError, ValueError):  # It is just writing it.
                    note = ast.literal_eval(
                        processes.read(notes.path_of(pid) + notes.ROLE).decode()
                    )
                    self._noted |= {pid: note} if note[1] in ray_jobs else {}

    def _above(self, pid: int) -> list[int] | None:
        """Returns None for a process that does not descend from the job, or that is one of ours."""
        chain = [pid]
        while (known := self._known.get(chain[-1])) is not None and known[0] not in chain:
            chain.append(known[0])
        top = max((n for n, each in enumerate(chain) if each in self._anchors[0]), default=None)
        return None if top is None or os.getpid() in chain else chain[1 : top + 1]

    def _judge(self, pid: int, above: list[int]) -> FoundProcess | None:
        self._refused[pid] = None
        if not identity.runs_python(pid) or outside.owner(pid) != os.getuid():
            return None
        words, environ = processes.command(pid), processes.environ(pid)
        program = identity.program_in(words)
        is_a_child = processes.is_a_fork(pid) or identity.is_spawned(words)
        if pid not in self._anchors[0]:
            is_a_child |= bool(identity.title_in(words))
            is_of_a_tool = self._known[pid][0] not in self._of_the_job | self._anchors[0]
            is_a_tool = runs_a_tool(program) or program.startswith(START_HELPERS)
            is_rays_own = words[0].startswith("ray::")
            if is_rays_own or environment.disabled(environ):
                return None
            if is_of_a_tool if is_a_child else is_a_tool:
                return None
        del self._refused[pid]
        self._of_the_job.add(pid)
        if identity.is_a_fork_server(words) and not processes.is_a_fork(pid):
            return None
        in_ray, ray_job, given = self._noted.get(pid, ("", "", environ.get(environment.ROLE, "")))
        return FoundProcess(
            pid, above, words, environ, is_a_child, clean_name(given), in_ray, ray_job
        )


# Names the role of a process from outside, as `protocol.identity` does from inside.


_BEFORE_THE_ENTRY = ("multiprocessing.process", "torch.multiprocessing.spawn")


def is_a_helper(stack: Stack) -> bool:
    """Tells a child that a library has started for its own needs, by that call or by its loop."""
    before_its_work = stack[: len(stack) - len(_from_the_entry(stack)) + 1]
    return any(frame.module.startswith(START_HELPERS) for frame in before_its_work)


def role_of(found: FoundProcess, stack: Stack) -> str | None:
    """Names a process's role, or gives None for a child that has yet to reach its function.

    The stack is empty if it cannot be read.
    """
    called = _from_the_entry(stack) if found.is_a_child else ()
    if stack and not called and identity.is_spawned(found.words):
        return None
    if found.given or found.in_ray:
        return found.given or clean_name(found.in_ray)
    title = without_its_number(identity.title_in(found.words).rpartition("::")[2])
    if called:
        return clean_name(_entry(found, called, title))
    if found.is_a_child and not title:
        return "worker"
    return clean_name(title or program_name(identity.program_in(found.words)))


def _from_the_entry(stack: Stack) -> Stack:
    own = classify.in_its_own_process(stack)
    if not own or own[0].module not in _BEFORE_THE_ENTRY:
        return ()
    first = next((n for n, f in enumerate(own) if f.module not in _BEFORE_THE_ENTRY), len(own))
    return own[first:]


def _entry(found: FoundProcess, called: Stack, title: str) -> str:
    # A library's function says less than its title for the process.
    frame = called[0]
    *owners, name = frame.function.split(".")
    if name == "run" and owners and owners[-1] != "<locals>":
        return owners[-1]
    if name.startswith("<"):
        return title or "Process"
    if classify.origin(frame) is Origin.USER:
        return name
    if frame.module == "concurrent.futures.process":
        return "ProcessPoolExecutor"
    if frame.module == "multiprocessing.pool":
        spawns = "Fork" if processes.is_a_fork(found.pid) else "Spawn"
        return ("ForkServer" if identity.is_a_fork_server(found.words) else spawns) + "PoolWorker"
    return title or name


# How a process with no agent has ended: by its own note, or else by its exit code.


class ProcessEnding(NamedTuple):
    state: str
    crash: Crash | None = None
    is_known: bool = True
    # As the kernel has told it, for a process that has noted no exception.
    code: int | None = None

    @property
    def signal(self) -> int | None:
        return -self.code if self.code is not None and self.code < 0 else None


class EndingWatch:
    """It raises BlockingIOError if another monitor has that process."""

    def __init__(self, pid: int) -> None:
        self._path = notes.path_of(pid) + notes.ENDING
        make_private(folder := Path(notes.folder()), folder)
        self._note = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._note)
            raise
        self._exit_code = ExitCode(pid)
        self.handle = self._exit_code.handle

    def crash(self) -> Crash | None:
        if size := os.fstat(self._note).st_size:
            with suppress(SyntaxError, TypeError, ValueError):
                text = os.pread(self._note, size, 0).decode()
                time, kind, message, frames = ast.literal_eval(text)
                stack = shortened_stack([Frame(*f) for f in frames])
                return Crash(time, kind, message, stack).without_secrets()
        return None

    def read(self, moment: float) -> ProcessEnding:
        """Reads how it has ended, at that moment or a little later."""
        if (crash := self.crash()) is not None:
            return ProcessEnding("exited", crash)
        if (code := self._exit_code.read()) is None:
            has_ended_well = os.fstat(self._note).st_size > 0
            return (
                ProcessEnding("exited") if has_ended_well else ProcessEnding("dead", is_known=False)
            )
        if code < 0:
            return ProcessEnding("dead", code=code)
        return ProcessEnding("exited", exit_with(code, moment) if code else None, code=code)

    def close(self) -> None:
        Path(self._path).unlink(missing_ok=True)
        os.close(self._note)
        self._exit_code.close()
