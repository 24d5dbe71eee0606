"""Each phase's time on the device, from events that are read steps later and never waited for.

All calls are made on the training thread: a query from another would spoil a graph's capture.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from stepscope.backends.backend import Backend
from stepscope.base.guard import guarded
from stepscope.store.step_log import DEVICE_COLUMNS

# With the device further behind than this, steps are left out.
_MOST_EVENTS = 2048
# None is ever freed, since that would fail in the child of a fork.
_all_events: list[Any] = []
_free: list[Any] = []


class _Mark(NamedTuple):
    ended_phase: str
    event: Any
    host_s: float
    # Whether the device had not even begun that phase by then.
    queued: bool


class DeviceTimes:
    def __init__(self, backend: Backend, warn: Callable[[str], None]) -> None:
        self._backend, self._warn = backend, warn
        # Of the open step, and of those that the device may not have finished.
        self._marks: list[_Mark] = []
        self._pending: deque[tuple[int, list[_Mark]]] = deque()
        self._whole = False
        self._failed = False
        # How far the device was behind the host, at the last mark that was read.
        self._lag_us = 0.0
        # Rows with DEVICE_COLUMNS.
        self.finished: deque[list[int]] = deque(maxlen=10_000)

    def mark(self, ended_phase: str) -> None:
        if self._whole:
            with guarded(self._fail):
                self._record(ended_phase)

    def step_ended(self, count: int) -> None:
        if self._failed:
            return
        with guarded(self._fail):
            if self._backend.capturing_a_graph():
                self._whole = False
                return
            self.mark("optimizer")
            self._pending.append((count - 1 if self._whole else -1, self._marks))
            self._marks, self._whole = [], not self._failed
            self.mark("")
            self._read()

    def _record(self, ended_phase: str) -> None:
        if not _free and len(_all_events) < _MOST_EVENTS:
            _all_events.append(event := self._backend.runtime.Event(enable_timing=True))
            _free.append(event)
        if not _free or self._backend.capturing_a_graph():
            self._whole = False
            return
        queued = bool(self._marks) and not self._marks[-1].event.query()
        self._marks.append(mark := _Mark(ended_phase, _free.pop(), perf_counter(), queued))
        mark.event.record()

    def _read(self) -> None:
        # The job may use several streams, so the last event does not speak for the others.
        while self._pending and all(mark.event.query() for mark in self._pending[0][1][::-1]):
            step, marks = self._pending.popleft()
            if step >= 0:
                self.finished.append([step, *self._times_us(marks)])
            _free.extend(mark.event for mark in marks)

    def _times_us(self, marks: list[_Mark]) -> list[int]:
        """A phase includes the device's idle time. But it was busy for as long as it lagged."""
        times: defaultdict[str, float] = defaultdict(float)
        has_backward = any(mark.ended_phase == "backward" for mark in marks)
        for start, end in pairwise(marks):
            device_us = max(1000 * start.event.elapsed_time(end.event), 0)
            host_us = 1e6 * (end.host_s - start.host_s)
            lag_us = (max if end.queued else min)(self._lag_us, host_us)
            self._lag_us = max(lag_us + device_us - host_us, 0)
            # A graph that holds the whole step has no phases that we can see.
            phase = end.ended_phase if has_backward or end.ended_phase == "data" else "other"
            times[f"{phase}_us"] += device_us
            times[f"{phase}_busy_us"] += min(device_us, self._lag_us)
        return [round(times[column]) for column in DEVICE_COLUMNS[1:]]

    def _fail(self, why: str) -> None:
        self._failed, self._whole = True, False
        self._warn(f"device time is off: {why}")
