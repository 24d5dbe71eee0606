"""Each phase's time on the device, from events that are read steps later and never waited for.

All calls are made on the training thread: a query from another would spoil a graph's capture.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from stepscope.job.backends.backend import Backend
from stepscope.store.step_sources import DEVICE_COLUMNS
from stepscope.util.guard import guarded

# With the device further behind than this, steps are left out.
_MOST_EVENTS = 4096
# The share of the time that timing may take. It leaves room under 1% for what cannot be counted.
_BUDGET = 0.007
# One interruption within a call of ours must not stop the timing for more than half a minute.
_MOST_SAVED_S, _MOST_OWED_S = 2 * _BUDGET, 30 * _BUDGET
# So many steps are timed at any cost, or a short run on a busy host would have too few.
_FIRST_STEPS = 40
# A queue holds a thousand launches or more, and fills only where each outlasts the host's call.
_SHORTEST_FULL_QUEUE_US = 5000
# Backward's kernels take about twice as long as forward's, and seldom more than this.
_USUAL_BACKWARD, _LONGEST_BACKWARD = 2, 2.5
# None is ever freed, since that would fail in the child of a fork.
_all_events: list[Any] = []
_free: list[Any] = []


@dataclass(slots=True, eq=False)
class _Mark:
    # Empty where the timing begins, after steps that were left out.
    ended_phase: str
    event: Any
    host_s: float
    # Whether the device had not even begun that phase by then.
    queued: bool
    cost_s: float = 0.0
    ended_step: int | None = None


@dataclass(slots=True)
class _Phase:
    device_us: float = 0.0
    host_us: float = 0.0
    # The device was surely busy for as long as it lagged behind the host at the phase's end.
    busy_us: float = 0.0
    last_lag_us: float = 0.0


class DeviceTimes:
    """It times as many steps as its budget allows. Time that a busy device hides costs nothing."""

    def __init__(self, backend: Backend, warn: Callable[[str], None]) -> None:
        self._backend, self._runtime, self._warn = backend, backend.runtime, warn
        self._is_profiled = sys.modules["torch"]._C._autograd._profiler_enabled
        # The first has been read. It stays, so that the lag is known across steps left out.
        self._marks: deque[_Mark] = deque()
        self._phases: defaultdict[str, _Phase] = defaultdict(_Phase)
        self._lag_us = 0.0
        self._step_began: _Mark | None = None
        self._is_on = self._is_in_a_step = self._has_failed = self._at_any_cost = False
        self._credit_s, self._read_at = _MOST_SAVED_S, perf_counter()
        # Of the marks' time in the last steps that were read: the share that may have cost the job.
        self._exposure, self._step_cost_s = 1.0, 0.0
        self._free_steps = _FIRST_STEPS
        # Rows with DEVICE_COLUMNS.
        self.finished: deque[list[int]] = deque(maxlen=10_000)

    @property
    def has_rows_to_come(self) -> bool:
        return not self._has_failed and (self._is_on or len(self._marks) > 1 or bool(self.finished))

    def mark(self, ended_phase: str) -> None:
        if self._is_in_a_step:
            with guarded(self._fail):
                self._record(ended_phase)

    def step_ended(self, count: int) -> None:
        if not self._is_on:
            return
        was_in_a_step, self._is_in_a_step = self._is_in_a_step, True
        # One event ends this step and begins the next, so that no time lies between the two.
        self.mark("optimizer" if was_in_a_step else "")
        if not self._is_in_a_step:
            return
        began, self._step_began = self._step_began, self._marks[-1]
        if was_in_a_step:
            self._step_began.ended_step = count - 1
            if self._free_steps:
                self._free_steps, self._credit_s = self._free_steps - 1, _MOST_SAVED_S
            elif self._credit_s < 0 and not self._at_any_cost:
                with guarded(self._fail):
                    self._pause_unless_far_ahead(began)

    def _pause_unless_far_ahead(self, began: _Mark | None) -> None:
        # A host that is a whole step ahead loses nothing, and its own times would mislead.
        if began is not None and not began.event.query():
            self._credit_s, self._exposure = _MOST_SAVED_S, 0.0
        else:
            self.pause()

    def read(self, *, at_any_cost: bool) -> None:
        """Reads the steps that the device has finished, and goes on timing if there is credit.

        This is done only now and then, since on Ascend it waits for torch_npu's queue of launches.
        """
        began, is_hidden = perf_counter(), False
        with guarded(self._fail):
            if len(self._marks) > 1 and self._may_call_the_device():
                self._read()
                is_hidden = not self._marks[-1].event.query()
        now = perf_counter()
        earned_s = _BUDGET * (now - self._read_at)
        credit_s = self._credit_s + earned_s - (0 if is_hidden else now - began)
        self._credit_s = min(max(credit_s, -_MOST_OWED_S), _MOST_SAVED_S + earned_s)
        self._read_at, self._at_any_cost = now, at_any_cost
        # A step that is being timed goes on to its end.
        self._is_on |= not self._has_failed and (
            at_any_cost or self._credit_s > 0 or self._free_steps > 0
        )

    def pause(self) -> None:
        self._is_on = self._is_in_a_step = False

    def _may_call_the_device(self) -> bool:
        # A profiler would show our calls as the job's, and a graph would keep them.
        return not (self._has_failed or self._is_profiled() or self._backend.capturing_a_graph())

    def _record(self, ended_phase: str) -> None:
        began = perf_counter()
        if not self._may_call_the_device() or not (_free or len(_all_events) < _MOST_EVENTS):
            self.pause()
            return
        if not _free:
            _all_events.append(event := self._runtime.Event(enable_timing=True))
            _free.append(event)
        is_behind = bool(self._marks) and not self._marks[-1].event.query()
        mark = _Mark(ended_phase, _free.pop(), perf_counter(), is_behind)
        mark.event.record()
        now = perf_counter()
        # A full queue may have held the call up, and the device cannot have passed it before.
        mark.host_s, mark.cost_s = now if mark.queued else mark.host_s, now - began
        self._marks.append(mark)
        self._credit_s -= self._exposure * mark.cost_s

    def _read(self) -> None:
        marks, cost_s, exposed_s = self._marks, 0.0, 0.0
        # The job may use several streams, so no event speaks for another.
        while len(marks) > 1 and marks[1].event.query() and marks[0].event.query():
            self._add(marks[0], end := marks[1])
            _free.append(marks.popleft().event)
            self._step_cost_s += end.cost_s
            if end.ended_step is not None:
                self.finished.append([end.ended_step, *self._columns()])
                idle_us = sum(each.device_us - each.busy_us for each in self._phases.values())
                cost_s += self._step_cost_s
                exposed_s += min(self._step_cost_s, idle_us / 1e6)
            if end.ended_step is not None or not end.ended_phase:
                self._phases.clear()
                self._step_cost_s = 0.0
        self._exposure = exposed_s / cost_s if cost_s else self._exposure

    def _add(self, start: _Mark, end: _Mark) -> None:
        # A phase includes the device's idle time.
        device_us = max(1000 * start.event.elapsed_time(end.event), 0)
        host_us = 1e6 * (end.host_s - start.host_s)
        lag_us = (max if end.queued else min)(self._lag_us, host_us)
        self._lag_us = max(lag_us + device_us - host_us, 0)
        phase = self._phases[end.ended_phase]
        phase.device_us += device_us
        phase.host_us += host_us
        phase.busy_us += min(device_us, self._lag_us)
        phase.last_lag_us = self._lag_us

    def _columns(self) -> list[int]:
        has_backward, times = "backward" in self._phases, defaultdict[str, float](float)
        if has_backward:
            _allow_for_a_full_queue(self._phases["forward"], self._phases["backward"])
        for name, phase in self._phases.items():
            # A graph that holds the whole step has no phases that we can see.
            name = name if has_backward or name == "data" else "other"
            times[f"{name}_us"] += phase.device_us
            times[f"{name}_busy_us"] += phase.busy_us
        return [round(times[column]) for column in DEVICE_COLUMNS[1:]]

    def _fail(self, why: str) -> None:
        self._has_failed = True
        self.pause()
        self._warn(f"device time is off: {why}")


def _allow_for_a_full_queue(forward: _Phase, backward: _Phase) -> None:
    # The lag cannot grow beyond what the queue holds, however long the device stays busy.
    #
    # A host that is far ahead at the end of both passes, and yet no quicker than the device in
    # either, is held back by that queue. A pass may also hold work of the host's, so each counts
    # only for as long as the other makes likely.
    if all(
        each.last_lag_us > _SHORTEST_FULL_QUEUE_US and 2 * each.host_us > each.device_us
        for each in (forward, backward)
    ):
        likely_us = backward.device_us / _USUAL_BACKWARD, forward.device_us * _LONGEST_BACKWARD
        for each, kernels_us in zip((forward, backward), likely_us, strict=True):
            each.busy_us = max(each.busy_us, min(each.device_us, kernels_us))
