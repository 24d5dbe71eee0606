"""What psutil tells of other processes. The job never loads this module."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def process(pid: int) -> Iterator[psutil.Process]:
    """Opens a process.

    It raises what a read of /proc would, so callers handle one kind of error.
    """
    try:
        yield psutil.Process(pid)
    except psutil.NoSuchProcess:
        raise ProcessLookupError(f"there is no process {pid}") from None
    except psutil.AccessDenied:
        raise PermissionError(f"process {pid} may not be read") from None


def owner(pid: int) -> int:
    with process(pid) as found:
        return found.uids().effective


def tree(root: int) -> dict[int, int]:
    """Maps a process and all that descend from it to their parents, without this process."""
    children = defaultdict(list)
    for each in psutil.process_iter(["ppid", "status"]):
        if each.info["status"] != psutil.STATUS_ZOMBIE and each.pid != os.getpid():
            children[each.info["ppid"]].append(each.pid)
    found, queue = {root: 0}, [root]
    for parent in queue:
        found |= dict.fromkeys(children[parent], parent)
        queue += children[parent]
    return found
