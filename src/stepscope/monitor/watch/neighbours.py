"""Which other processes use the cores, while a training thread has to wait for one."""

from collections import Counter
from contextlib import suppress
from time import monotonic

from stepscope.base import processes

_MOST_NAMED, _LEAST_S = 4, 0.01
# To list all processes takes at most this share of a core, however many there are.
_MOST_CPU = 0.002
# Two listings that are further apart say little about either moment.
_LONGEST_GAP_S = 150.0


class Neighbours:
    """All ranks of a node share one, and so one listing."""

    def __init__(self) -> None:
        self._used_ns: dict[int, int] = {}
        self._listed_at = self._due_at = -_LONGEST_GAP_S
        self._cores: dict[tuple[int, str], float] = {}

    def of(self, pid: int, seconds: float) -> dict[str, float]:
        """Gives the CPU time in those seconds of the busiest processes other than `pid`."""
        if monotonic() >= self._due_at:
            self._list()
        others = {name: cores for (other, name), cores in self._cores.items() if other != pid}
        return busiest({name: round(cores * seconds, 2) for name, cores in others.items()})

    def _list(self) -> None:
        """Other runs' threads may be reading the last listing, so it is replaced whole."""
        began, used_ns, cores = monotonic(), dict[int, int](), dict[tuple[int, str], float]()
        gap_s = began - self._listed_at
        for pid in processes.every_pid():
            with suppress(OSError):
                used_ns[pid] = processes.cpu_ns(pid)
                more_s = (used_ns[pid] - self._used_ns.get(pid, 0)) / 1e9
                if gap_s < _LONGEST_GAP_S and more_s >= _LEAST_S:
                    cores[pid, f"{processes.name(pid)} (process {pid})"] = more_s / gap_s
        self._used_ns, self._cores = used_ns, cores
        self._listed_at, self._due_at = began, began + max((monotonic() - began) / _MOST_CPU, 1)


def busiest(seconds: dict[str, float]) -> dict[str, float]:
    return dict(Counter(seconds).most_common(_MOST_NAMED))


of_this_node = Neighbours()
