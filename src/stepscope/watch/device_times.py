"""Each phase's time on the device, from events that are read steps later and never waited for.

All calls are made on the training thread: a query from another would spoil a graph's capture.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any

from stepscope.backends.backend import Backend
from stepscope.base.guard import guarded
from stepscope.store.step_sources import DEVICE_COLUMNS

# With the device further behind than this, steps are left out.
_MOST_EVENTS = 4096
# The cost is judged by the median of this many readings, so that one interruption does not count.
_MOST_COST, _READINGS = 0.01, 7
# None is ever freed, since that would fail in the child of a fork.
_all_events: list[Any] = []
_free: list[Any] = []


@dataclass(slots=True)
class _Mark:
    ended_phase: str
    event: Any
    host_s: float
    # Whether the device had not even begun that phase by then.
    queued: bool


class DeviceTimes:
    def __init__(self, backend: Backend, warn: Callable[[str], None]) -> None:
        self._backend, self._runtime, self._warn = backend, backend.runtime, warn
        # Of the open step, and of those that have not been read.
        self._marks: list[_Mark] = []
        self._pending: deque[tuple[int, list[_Mark]]] = deque()
        self._whole = self._failed = self._too_costly = False
        # How far the device was behind the host, at the last mark that was read.
        self._lag_us = 0.0
        # Our own time counts only where the device had caught up, and so may have waited for us.
        self._is_behind = False
        self._cost_s, self._read_at = 0.0, perf_counter()
        self._costs: deque[float] = deque(maxlen=_READINGS)
        # Rows with DEVICE_COLUMNS.
        self.finished: deque[list[int]] = deque(maxlen=10_000)

    def mark(self, ended_phase: str) -> None:
        if self._whole:
            began = perf_counter()
            with guarded(self._fail):
                self._record(ended_phase)
            self._cost_s += 0 if self._is_behind else perf_counter() - began

    def step_ended(self, count: int) -> None:
        if self._failed:
            return
        self.mark("optimizer")
        marks, was_whole = self._marks, self._whole
        self._whole = not self._failed
        # One event ends this step and begins the next, so that no time lies between the two.
        self._marks = marks[-1:] if was_whole else []
        if marks:
            self._pending.append((count - 1 if was_whole else -1, marks))
        if not was_whole:
            self.mark("")

    def read(self, *, at_any_cost: bool) -> bool:
        """Reads the steps that the device has finished, and tells whether to go on timing.

        This is done only now and then, since on Ascend it waits for torch_npu's queue of launches.
        """
        if self._failed or (self._too_costly and not at_any_cost):
            return False
        began = perf_counter()
        with guarded(self._fail):
            if not self._backend.capturing_a_graph():
                self._read()
                # On Ascend, an event that was still in the host's queue only seemed to be behind.
                self._is_behind &= bool(self._marks) and not self._marks[-1].event.query()
        now = perf_counter()
        cost_s = self._cost_s + (0 if self._is_behind else now - began)
        self._costs.append(cost_s / max(now - self._read_at, 1e-9))
        self._cost_s, self._read_at = 0.0, now
        cost = sorted(self._costs)[_READINGS // 2] if len(self._costs) == _READINGS else 0
        if cost > _MOST_COST and not at_any_cost:
            self._too_costly, self._whole = True, False
            self._warn(
                f"device time is off: it took {cost:.1%} of these short steps. To keep it on, set "
                '"device_time": true'
            )
            return False
        return not self._failed

    def pause(self) -> None:
        self._whole = False

    def _record(self, ended_phase: str) -> None:
        if not _free and len(_all_events) < _MOST_EVENTS:
            _all_events.append(event := self._runtime.Event(enable_timing=True))
            _free.append(event)
        if not _free or self._backend.capturing_a_graph():
            self._whole = False
            return
        self._is_behind = bool(self._marks) and not self._marks[-1].event.query()
        mark = _Mark(ended_phase, _free.pop(), perf_counter(), self._is_behind)
        mark.event.record()
        # A full queue may have held the call up, and the device cannot have passed it before.
        mark.host_s = perf_counter() if mark.queued else mark.host_s
        self._marks.append(mark)

    def _read(self) -> None:
        # The job may use several streams, so the last event does not speak for the others.
        while self._pending and all(mark.event.query() for mark in self._pending[0][1][::-1]):
            step, marks = self._pending.popleft()
            if step >= 0:
                self.finished.append([step, *self._times_us(marks)])
            _free.extend(mark.event for mark in (marks[:-1] if step >= 0 else marks))

    def _times_us(self, marks: list[_Mark]) -> list[int]:
        """A phase includes the device's idle time. But it was busy for as long as it lagged."""
        times: defaultdict[str, float] = defaultdict(float)
        has_backward = any(mark.ended_phase == "backward" for mark in marks[1:])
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
