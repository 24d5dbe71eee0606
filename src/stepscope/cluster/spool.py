"""Ranks leave their step logs on local disk, for the node's leader to write out as one."""

import os
from collections import deque
from pathlib import Path

from stepscope.base.signal_errors import ignoring
from stepscope.store.files import write_atomically

_MOST_WAITING = 300


class Spool:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._left: deque[Path] = deque()
        self._count = 0

    def leave(self, lines: bytes) -> None:
        self._count += 1
        self._left.append(self._folder / f"steps-{self._count:012d}-{self._rank}")
        with ignoring(OSError):
            write_atomically(self._left[-1], lines)
        if len(self._left) > _MOST_WAITING:  # The leader is stuck.
            self._left.popleft().unlink(missing_ok=True)

    def collect(self) -> bytes:
        """Whoever manages to remove a piece has it."""
        pieces = []
        for path in sorted(self._folder.glob("steps-*")):
            with ignoring(OSError):
                content = path.read_bytes()
                os.unlink(path)
                pieces.append(content)
        return b"".join(pieces)
