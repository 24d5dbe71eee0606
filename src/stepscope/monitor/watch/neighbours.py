"""Which other processes use the cores, while a training thread has to wait for one."""

import os
from collections import Counter
from contextlib import suppress
from time import monotonic

from stepscope.base import processes

_MOST_NAMED = 4
# To list all processes takes at most this share of a core, however many there are.
_MOST_CPU = 0.002
# Two listings that are further apart say little about either moment.
_LONGEST_GAP_S = 150.0


class Neighbours:
    """All ranks of a node share one, and so one listing."""

    def __init__(self) -> None:
        self._ticks: dict[int, int] = {}
        self._listed_at = self._due_at = -_LONGEST_GAP_S
        self._cores: dict[tuple[int, str], float] = {}

    def of(self, pid: int, seconds: float) -> dict[str, float]:
        """Gives the CPU time in those seconds of the busiest processes other than `pid`."""
        if monotonic() >= self._due_at:
            self._list()
        others = {name: cores for (other, name), cores in self._cores.items() if other != pid}
        return busiest({name: round(cores * seconds, 2) for name, cores in others.items()})

    def _list(self) -> None:
        began, earlier, self._ticks, self._cores = monotonic(), self._ticks, {}, {}
        gap_s = began - self._listed_at
        for pid in processes.every_pid():
            with suppress(OSError, ValueError):
                ticks = self._ticks[pid] = sum(map(int, processes.stat(pid)[11:13]))
                if gap_s < _LONGEST_GAP_S and (used := ticks - earlier.get(pid, 0)) > 0:
                    # A command line may hold a secret of someone else's, so this has the name.
                    name = processes.read(f"/proc/{pid}/comm").decode(errors="replace").strip()
                    cores = used / os.sysconf("SC_CLK_TCK") / gap_s
                    self._cores[pid, f"{name} (process {pid})"] = cores
        self._listed_at, self._due_at = began, began + max((monotonic() - began) / _MOST_CPU, 1)


def busiest(seconds: dict[str, float]) -> dict[str, float]:
    return dict(Counter(seconds).most_common(_MOST_NAMED))


of_this_node = Neighbours()
