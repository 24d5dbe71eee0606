"""What another process has used of the things that can run out, and the traffic of its node."""

import os
import re
import resource
import stat
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from stepscope.procfs import outside, processes
from stepscope.store.run_log import Gauge
from stepscope.store.samples import Frame

_NEWEST = 16
_INFINIBAND = Path("/sys/class/infiniband")


def descriptors(pid: int, earlier: int) -> Gauge:
    """Counts the open files. The holder is looked up only where there are more than `earlier`."""
    numbers = processes.descriptors(pid)
    limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
    names = _links(pid, numbers[-_NEWEST:]) if len(numbers) > earlier else []
    return Gauge(len(numbers), limit - len(numbers), _commonest(names))


def threads(pid: int) -> Gauge:
    with outside.process(pid) as found:
        count = found.num_threads()
    return Gauge(count, _tasks_left(pid, count))


def children(pid: int, of_threads: Iterable[int], earlier: int) -> Gauge:
    """Counts the children. A thread that ends leaves its children to the main one."""
    files = (Path(f"/proc/{pid}/task/{thread}/children") for thread in set(of_threads))
    pids = [int(child) for file in files for child in file.read_text().split()]
    names = []
    for child in pids[-_NEWEST:] if len(pids) > earlier else ():
        with suppress(OSError):
            name = processes.name(child)
            names.append(
                name + (", ended but never waited for" if processes.state(child) == "Z" else "")
            )
    return Gauge(len(pids), _tasks_left(pid, len(pids)), _commonest(names))


def space(folder: str) -> Gauge:
    found = os.statvfs(folder)
    return Gauge((found.f_blocks - found.f_bfree) * found.f_frsize, found.f_bavail * found.f_frsize)


def in_shared_memory(pid: int) -> tuple[int, str]:
    """Gives how much of /dev/shm it has mapped, and the commonest name there."""
    sizes: dict[str, int] = {}
    for line in processes.mapped(pid).splitlines():
        if (at := line.find(" /dev/shm/")) > 0:
            start, end = line.partition(" ")[0].split("-")
            sizes[line[at + 1 :]] = int(end, 16) - int(start, 16)
    return sum(sizes.values()), _commonest(sizes)


def private_bytes(pid: int) -> tuple[int, int]:
    """Gives what a forked process has of its own, and what it still shares with its parent."""
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    sizes = {row[0]: 1024 * int(row[1]) for row in rows}
    return sizes["Private_Dirty:"], max(sizes["Anonymous:"] - sizes["Private_Dirty:"], 0)


def folder_being_written(pid: int) -> str | None:
    """Finds the folder of the newest regular file that it has open for writing, beyond
    its output.
    """
    for number in reversed(processes.descriptors(pid)[-_NEWEST:]):
        link = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            name, is_written = os.readlink(link), os.lstat(link).st_mode & 0o200
            is_a_file = name.startswith("/") and not name.startswith(("/dev/", "/memfd:"))
            if number > 2 and is_written and is_a_file and not name.endswith(".frozen.txt"):
                return os.path.dirname(name)
    return None


def bytes_moved(pid: int) -> dict[str, int]:
    with outside.process(pid) as found:
        counts = found.io_counters()
    return {"read_bytes": counts.read_chars, "written_bytes": counts.write_chars}


def traffic(infiniband: Path = _INFINIBAND) -> dict[str, int]:
    """Gives the bytes that the node has sent. A port counts in units of four."""
    sent = {}
    with suppress(OSError, ValueError, IndexError):
        cards = psutil.net_io_counters(pernic=True, nowrap=False)
        sent["socket_bytes"] = sum(card.bytes_sent for name, card in cards.items() if name != "lo")
        if ports := list(infiniband.glob("*/ports/*/counters/port_xmit_data")):
            sent["infiniband_bytes"] = 4 * sum(int(port.read_text()) for port in ports)
    return sent


def _links(pid: int, numbers: list[int]) -> list[str]:
    names = []
    for number in numbers:
        with suppress(OSError):
            names.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return names


def _commonest(names: Iterable[str]) -> str:
    """Numbers in a file's own name are left out, so that its like count as one."""

    def pattern(name: str) -> str:
        folder, slash, file = name.removesuffix(" (deleted)").rpartition("/")
        return folder + slash + re.sub(r":\[\d+\]", "", re.sub(r"(?<![\[\d])\d[\d_]*", "*", file))

    counts = Counter(map(pattern, names))
    return max(counts, key=counts.__getitem__, default="")


def _tasks_left(pid: int, own: int) -> int | None:
    # Threads and processes count against the same limits.
    limit = resource.prlimit(pid, resource.RLIMIT_NPROC)[0]
    left = [] if limit == resource.RLIM_INFINITY else [limit - own]
    for controllers, path in processes.control_groups(Path(f"/proc/{pid}")):
        if controllers in ([], ["pids"]):
            with suppress(OSError, ValueError):
                group = Path("/sys/fs/cgroup", *controllers, path)
                most, now = (int((group / f"pids.{n}").read_text()) for n in ("max", "current"))
                left.append(most - now)
    return min(left, default=None)


_MOST_DESCRIPTORS, _MOST_READ, _MOST_PATHS = 512, 16, 200
_AGAIN_AND_AGAIN = 3


class ReopenedFiles:
    """Notices a file that another process opens for reading again and again."""

    def __init__(self) -> None:
        self._pid = 0
        # The descriptors that every look has found, and the paths that the last one has.
        self._lasting: set[str] = set()
        self._open: set[str] = set()
        self._openings = Counter[str]()
        self._seen: dict[str, Gauge] = {}

    def look(self, pid: int, stack: tuple[Frame, ...]) -> None:
        with suppress(OSError):
            if len(self._lasting) > _MOST_DESCRIPTORS or len(self._openings) > _MOST_PATHS:
                return
            numbers = set(os.listdir(f"/proc/{pid}/fd"))
            self._lasting = numbers & self._lasting if pid == self._pid else numbers
            links = (f"/proc/{pid}/fd/{n}" for n in sorted(numbers - self._lasting)[:_MOST_READ])
            now = set(filter(None, map(_path_being_read, links)))
            for path in now - self._open:
                self._openings[path] += 1
                self._seen[path] = Gauge(self._openings[path], holder=path, frames=list(stack))
            self._pid, self._open = pid, now

    def commonest(self) -> Gauge | None:
        """Returns the file that is opened again most often.

        A dataset of many files opens each of them again too, but none of them mostly.
        """
        openings = Counter(dict(self._openings))
        for path, count in openings.most_common(1):
            if count >= _AGAIN_AND_AGAIN and 2 * count > openings.total():
                return self._seen.get(path)
        return None


def _path_being_read(link: str) -> str | None:
    # It asks the file system nothing, since that may hang.
    with suppress(OSError):
        path, is_written = os.readlink(link), os.lstat(link).st_mode & stat.S_IWUSR
        is_a_file = path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/sys/"))
        return path if is_a_file and not is_written else None
    return None
