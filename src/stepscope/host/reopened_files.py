"""Notices a file that another process opens for reading again and again, by looks at its files."""

import os
import stat
from collections import Counter
from contextlib import suppress

from stepscope.store.conditions import Gauge
from stepscope.store.samples import Frame

_MOST_DESCRIPTORS, _MOST_READ, _MOST_PATHS = 512, 16, 200
_AGAIN_AND_AGAIN = 3


class ReopenedFiles:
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
        """A dataset of many files opens each of them again too, but none of them mostly."""
        openings = Counter(dict(self._openings))
        for path, count in openings.most_common(1):
            if count >= _AGAIN_AND_AGAIN and 2 * count > openings.total():
                return self._seen.get(path)
        return None


def _path_being_read(link: str) -> str | None:
    """It asks the file system nothing, since that may hang."""
    with suppress(OSError):
        path, is_written = os.readlink(link), os.lstat(link).st_mode & stat.S_IWUSR
        is_a_file = path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/sys/"))
        return path if is_a_file and not is_written else None
    return None
