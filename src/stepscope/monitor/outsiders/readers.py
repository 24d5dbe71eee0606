"""A fixed number of stack readers, which go to the processes that need one most.

Each is a process of ours, and to start one costs as much as dozens of samples.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from time import monotonic

from stepscope.base import processes
from stepscope.errors import StepscopeError, describe
from stepscope.monitor.outsiders.outsider import Outsider
from stepscope.monitor.stacks import looks
from stepscope.monitor.stacks.outside import Outside
from stepscope.monitor.stacks.samples import FORBIDDEN, NEW_READER_EVERY_S
from stepscope.store.samples import State

MOST = 8
# To name a process may use up this many starts at once. They come back one by one.
_STARTS_IN_RESERVE, _A_START_EVERY_S = 256, 20.0
_MOST_UNREAD = 5


class Readers:
    def __init__(self) -> None:
        # With the time of each one's start, the oldest first.
        self._readers: dict[Outsider, tuple[Outside, float]] = {}
        self._unread: dict[Outsider, int] = {}
        self._reserve, self._counted_at = float(_STARTS_IN_RESERVE), monotonic()
        self._swapped_at = 0.0

    def __contains__(self, process: Outsider) -> bool:
        return process in self._readers

    def give(self, wanted: Iterable[Outsider], kept: Collection[Outsider]) -> None:
        """To as many of those as there is room for, without taking one from `kept`."""
        for process in wanted:
            if process in self._readers or not process.backoff.due:
                continue
            if len(self._readers) >= MOST:
                spare = [each for each in self._readers if each not in kept]
                if not spare:
                    return
                self.take_back(min(spare, key=lambda each: each.need))
            self._start(process)

    def deal_out(self, outsiders: Collection[Outsider]) -> None:
        """First to those that have no name yet, and then to those whose work has gone unread."""
        now = monotonic()
        earned, self._counted_at = (now - self._counted_at) / _A_START_EVERY_S, now
        self._reserve = min(self._reserve + earned, _STARTS_IN_RESERVE)
        without = [each for each in outsiders if each not in self._readers and each.backoff.due]
        unnamed = [each for each in outsiders if not each.is_named and not each.is_patient]
        self.give([each for each in without if each in unnamed][: int(self._reserve)], unnamed)
        without = sorted(set(without) - self._readers.keys(), key=lambda each: -each.need)
        self.give(without[: min(MOST - len(self._readers), int(self._reserve))], self._readers)
        is_due = now - self._swapped_at > _A_START_EVERY_S
        for process in without[:1] if self._reserve >= 1 else ():
            if process.is_somewhere_new or (is_due and process.need):
                self._swapped_at = now
                self.give([process], unnamed)
        for process, (_, since) in list(self._readers.items())[:1]:
            if now - since > NEW_READER_EVERY_S and not without:
                self.take_back(process)

    def read(self, process: Outsider) -> dict[int, looks.Thread] | None:
        """By the kernel's number for each thread. None unless a reader has them at once."""
        if process not in self._readers:
            return None
        outside = self._readers[process][0]
        try:
            if not outside.is_ready():
                return None
            if (calls := outside.calls(process.pid)) is None:
                self._unread[process] = self._unread.get(process, 0) + 1
                if self._unread[process] >= _MOST_UNREAD:
                    raise StepscopeError("they cannot be read from outside")
                return None
        except (OSError, StepscopeError) as error:
            self._give_up(process, describe(error))
            return None
        self._unread.pop(process, None)
        process.backoff.succeeded()
        process.why_unread = None
        return {
            thread: looks.Thread(outside.stack(its), _state(process.pid, thread))
            for thread, its in calls.items()
            if its or thread == process.pid
        }

    def take_back(self, process: Outsider) -> None:
        self._unread.pop(process, None)
        if (reader := self._readers.pop(process, None)) is not None:
            reader[0].close()

    def _start(self, process: Outsider) -> None:
        try:
            self._readers[process] = Outside(process.pid, None, process.frames), monotonic()
            self._readers[process][0].is_ready()
            self._reserve = max(self._reserve - 1, 0)
        except (OSError, StepscopeError) as error:
            why = FORBIDDEN if isinstance(error, PermissionError) else describe(error)
            self._give_up(process, why)

    def _give_up(self, process: Outsider, why: str) -> None:
        self.take_back(process)
        process.backoff.failed()
        process.why_unread = why


def _state(pid: int, thread: int) -> State:
    """Who holds the GIL is not known here."""
    with suppress(OSError):
        if processes.read(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1] == b"R":
            return State.NATIVE
    return State.BLOCKED
