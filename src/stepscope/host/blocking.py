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

from stepscope.base import processes
from stepscope.host import mounts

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
        """For a run log, to which the number of a pipe or of a child says nothing."""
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
    """`call` has the fields of the thread's `syscall` file, and `memory` is the process's `mem`."""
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
    return Target("file", mounts.described(pid, path), path)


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
