"""What a sleeping thread of another process waits for, by the system call that it is in."""

import ipaddress
import os
import re
import stat
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil

from stepscope.procfs import processes


def _describe_mount(pid: int, path: str) -> str:
    """Names the file system that a path of another process lies on, with no call to that file
    system.

    Gives words such as "nfs4 at /data".
    """
    around = [mount for mount in _mounts(pid) if f"{path}/".startswith(f"{mount[0].rstrip('/')}/")]
    point, kind = max(reversed(around), key=lambda mount: len(mount[0]), default=("/", "storage"))
    return f"{kind} at {point}"


@lru_cache(64)
def _mounts(pid: int) -> list[tuple[str, str]]:
    # A mount's source is left out, since it may hold a password.
    found = []
    for line in Path(f"/proc/{pid}/mountinfo").read_text(errors="replace").splitlines():
        own, _, of_the_system = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), own.split()[4])
        found.append((point, of_the_system.split()[0]))
    return found


# By what a call's first argument is. The numbers are those of the kernel's tables.
_CALLS = {
    "x86_64": {
        "descriptor": (0, 1, 3, 5, 17, 18, 19, 20, 42, 44, 45, 46, 47, 74, 75, 217),
        "file_lock": (72, 73),
        "path": (2, 4, 6, 82, 87),
        "folder": (257, 262, 263, 264, 316, 332),
        "poll": (7, 271),
        "futex": (202,),
        "sleep": (35, 230),
        "control": (16,),
        "child": (61,),
    },
    "aarch64": {
        "descriptor": (57, 61, 63, 64, 65, 66, 67, 68, 80, 82, 83, 203, 206, 207, 211, 212),
        "file_lock": (25, 32),
        "folder": (35, 38, 56, 79, 276, 291),
        "poll": (73,),
        "futex": (98,),
        "sleep": (101, 115),
        "control": (29,),
        "child": (260,),
    },
}
_ARGUMENT = {n: of for of, ns in _CALLS.get(os.uname().machine, {}).items() for n in ns}
_FUTEX_PRIVATE = 128
# A thread that sleeps outside any system call waits for a page of a mapped file.
_NO_CALL = -1


class Target(NamedTuple):
    # "file", "file_lock", "peer", "lock", "workers", or one of the three below.
    kind: str
    target: str = ""
    detail: str = ""

    def unfollowed(self) -> "Target":
        """Drops the number of a pipe or of a child, which says nothing in a run log."""
        return self._replace(detail="") if self.kind in (FULL_PIPE, EMPTY_PIPE, CHILD) else self


# The detail of these is the pipe's own name or the child's pid, until `pipes` has followed it.
FULL_PIPE, EMPTY_PIPE, CHILD = "full_pipe", "empty_pipe", "child"
_STREAMS = {1: "stdout", 2: "stderr"}
STARTING_WORKERS = Target("workers")
OWN_LOCK, SHARED_LOCK = Target("lock", "private"), Target("lock", "shared")
# These two only help to tell a wait for the device, and are never stored.
TIMER, DRIVER = Target("timer"), Target("driver")
_DRIVERS = ("/dev/nvidia", "/dev/davinci", "/dev/hisi_hdc", "/dev/devmm", "/dev/kfd", "/dev/dri/")


def target_of(pid: int, memory: int, call: list[bytes]) -> Target | None:
    """Tells what a sleeping thread waits for.

    `call` has the fields of the thread's `syscall` file, and `memory` is the process's `mem`.
    """
    with suppress(OSError, ValueError, IndexError, OverflowError, struct.error):
        number, first, second = int(call[0]), int(call[1], 16), int(call[2], 16)
        match "page" if number == _NO_CALL else _ARGUMENT.get(number):
            case "page":
                return Target("file", "a file that is mapped into memory, or swap")
            case "futex":
                return OWN_LOCK if second & _FUTEX_PRIVATE else SHARED_LOCK
            case "sleep":
                return TIMER
            case "descriptor" | "control":
                # torch_npu sleeps in a read of such a counter while its queue of launches is full.
                if (name := os.readlink(link := f"/proc/{pid}/fd/{first}")).endswith("[eventfd]"):
                    return DRIVER
                if not name.startswith("pipe:"):
                    return _behind(pid, first)
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    return Target(FULL_PIPE, _STREAMS.get(first, "an output"), name)
                return Target(EMPTY_PIPE, "a pipe", name)
            case "child" if 0 < first < 2**31:
                return Target(CHILD, processes.name(first), str(first))
            case "poll" if second == 1:
                return _behind(pid, struct.unpack("i", os.pread(memory, 4, first))[0])
            case "file_lock":
                return _file_lock(pid, first)
            case "path" | "folder" as argument:
                text = os.pread(memory, 512, first if argument == "path" else second)
                path = os.fsdecode(text.partition(b"\0")[0])
                is_below = argument == "folder" and first < 2**31
                base = os.readlink(f"/proc/{pid}/{f'fd/{first}' if is_below else 'cwd'}")
                return _file(pid, os.path.join(base, path).rstrip("/"))
    return None


def reads_standard_input(pid: int, thread: int) -> bool:
    with suppress(OSError, ValueError, IndexError):
        number, descriptor = Path(f"/proc/{pid}/task/{thread}/syscall").read_bytes().split()[:2]
        return _ARGUMENT.get(int(number)) == "descriptor" and not int(descriptor, 16)
    return False


def _behind(pid: int, descriptor: int) -> Target | None:
    name = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    if name.startswith(_DRIVERS):
        return DRIVER
    if socket := re.fullmatch(r"socket:\[(\d+)\]", name):
        peer = _peer(pid, socket[1])
        return Target("peer", peer) if peer else None
    return _file(pid, name) if name.startswith("/") and not name.startswith("/dev/pts") else None


def _file(pid: int, path: str) -> Target:
    return Target("file", _describe_mount(pid, path), path)


@lru_cache(256)
def _peer(pid: int, inode: str) -> str | None:
    """Gives None for a socket that is not TCP's. The table has each word in the host's order."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            for row in map(str.split, rows):
                if row[9] == inode:
                    words, port = row[2].split(":")
                    packed = (struct.pack("I", int(w, 16)) for w in re.findall(".{8}", words))
                    return f"{ipaddress.ip_address(b''.join(packed))} port {int(port, 16)}"
    return None


def _file_lock(pid: int, descriptor: int) -> Target:
    link = f"/proc/{pid}/fd/{descriptor}"
    rows = [row.split() for row in Path("/proc/locks").read_text().splitlines()]
    waited_for = {row[6] for row in rows if row[1] == "->" and row[5] in (str(pid), "-1")}
    holders = [row[4] for row in rows if row[1] != "->" and row[5] in waited_for]
    return Target("file_lock", os.readlink(link), f"process {holders[0]}" if holders else "")


_MOST_NAMED = 2


def follow_wait(pid: int, target: Target | None) -> Target | None:
    """Finds who is at the other end of a pipe, or what holds up a child.

    It reads every process's files. If the other waits for this process in turn, that is reported.
    """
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
    # A descriptor's link has the permissions of the end that it is.
    found = []
    for pid in psutil.pids():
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
            found.append(target_of(pid, -1, call))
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
