"""Finds a job's processes by their descent, their environment, their command and Ray's notes."""

import ast
import os
import time
from contextlib import suppress
from dataclasses import dataclass

from stepscope.base import environment, notes, processes
from stepscope.base.role import START_HELPERS, clean_name, runs_a_tool
from stepscope.host import lineage, worker_folders

# Most children are over by then.
_YOUNGEST_S, _OLDEST_S = 1.5, 60.0
# Of the processes that have been refused, this many are looked at again in each search.
_ASKED_AGAIN = 4
_EXIT_SIGNAL_IN_STAT = 35


@dataclass
class Found:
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

    def find(self, kin: frozenset[int], ray_jobs: frozenset[str], churn: int) -> list[Found]:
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
        latest, found = time.time() - min(_YOUNGEST_S * 2**churn, _OLDEST_S), list[Found]()
        for pid in sorted(self._undecided & self._known.keys(), key=lambda p: self._known[p][1]):
            if self._known[pid][1] > (time.time() - _YOUNGEST_S if pid in anchors[0] else latest):
                continue
            self._undecided.discard(pid)
            if (above := self._above(pid)) is not None:
                with suppress(OSError):
                    found += filter(None, [self._judge(pid, above)])
        return found

    def _list(self) -> None:
        living = set(processes.every_pid())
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
            for pid in worker_folders.remove_stale_notes(known=self._of_the_job):
                with suppress(OSError, SyntaxError, ValueError):  # It is just writing it.
                    note = ast.literal_eval(
                        processes.read(notes.path_of(pid) + notes.ROLE).decode()
                    )
                    self._noted |= {pid: note} if note[1] in ray_jobs else {}

    def _above(self, pid: int) -> list[int] | None:
        """None for a process that does not descend from the job, or that is one of ours."""
        chain = [pid]
        while (known := self._known.get(chain[-1])) is not None and known[0] not in chain:
            chain.append(known[0])
        top = max((n for n, each in enumerate(chain) if each in self._anchors[0]), default=None)
        return None if top is None or os.getpid() in chain else chain[1 : top + 1]

    def _judge(self, pid: int, above: list[int]) -> Found | None:
        self._refused[pid] = None
        if not lineage.runs_python(pid) or processes.owner(pid) != os.getuid():
            return None
        words, environ = processes.command(pid), processes.environ(pid)
        program = lineage.program_in(words)
        is_a_child = processes.is_a_fork(pid) or lineage.is_spawned(words)
        if pid not in self._anchors[0]:
            is_a_child |= bool(lineage.title_in(words))
            is_of_a_tool = self._known[pid][0] not in self._of_the_job | self._anchors[0]
            is_a_tool = runs_a_tool(program) or program.startswith(START_HELPERS)
            is_rays_own = words[0].startswith("ray::")
            if is_rays_own or environment.disabled(environ):
                return None
            if is_of_a_tool if is_a_child else is_a_tool:
                return None
        del self._refused[pid]
        self._of_the_job.add(pid)
        if lineage.is_a_fork_server(words) and not processes.is_a_fork(pid):
            return None
        in_ray, ray_job, given = self._noted.get(pid, ("", "", environ.get(environment.ROLE, "")))
        return Found(pid, above, words, environ, is_a_child, clean_name(given), in_ray, ray_job)
