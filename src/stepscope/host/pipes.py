"""Who is at the other end of a pipe, or what holds up a child. It reads every process's files."""

import os
import stat
from contextlib import suppress

from stepscope.base import processes
from stepscope.host import blocking
from stepscope.host.blocking import CHILD, EMPTY_PIPE, FULL_PIPE, Target

_MOST_NAMED = 2


def followed(pid: int, target: Target | None) -> Target | None:
    """Names the other party. One that waits for this process in turn is the news itself."""
    if target is None or target.kind not in (CHILD, EMPTY_PIPE, FULL_PIPE):
        return target
    other_end = stat.S_IRUSR if target.kind == FULL_PIPE else stat.S_IWUSR
    holders = [int(target.detail)] if target.kind == CHILD else _holders(target.detail, other_end)
    others = [each for each in holders if each != pid]
    for other in others:
        for full in _full_pipes(other):
            if full.detail != target.detail and pid in _holders(full.detail, stat.S_IRUSR):
                return Target(FULL_PIPE, f"{full.target} of {_named([other], pid)}", "this process")
    # A queue's writer has its reading end too, and a process may also write to itself.
    alone = holders if target.kind == FULL_PIPE else []
    return target._replace(detail=_named(others or alone, pid) or "no other process")


def _holders(pipe: str, permission: int) -> list[int]:
    """A descriptor's link has the permissions of the end that it is."""
    found = []
    for pid in processes.every_pid():
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if os.readlink(entry) == pipe and os.lstat(entry).st_mode & permission:
                        found.append(pid)
    return sorted(set(found))


def _full_pipes(pid: int) -> list[Target]:
    found = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            call = processes.read(f"/proc/{pid}/task/{thread}/syscall").split()
            found.append(blocking.target_of(pid, -1, call))
    return [each for each in found if each and each.kind == FULL_PIPE]


def _named(pids: list[int], own: int) -> str:
    names = []
    for pid in pids[:_MOST_NAMED]:
        with suppress(OSError):
            parents = {own: "its child ", pid: "its parent "}
            kin = (parents[a] for a, b in ((own, pid), (pid, own)) if _parent(b) == a)
            name = f"{next(kin, '')}process {pid} ({processes.name(pid)})"
            names.append("this process" if pid == own else name)
    return " or ".join(names)


def _parent(pid: int) -> int:
    return int(processes.stat(pid)[1])
