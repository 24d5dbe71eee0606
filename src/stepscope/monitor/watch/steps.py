"""A rank's steps, from the ring that it shares with us to the step log and the status."""

import dataclasses
import time
from collections import deque
from copy import deepcopy
from statistics import median, quantiles
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stepscope.config.model import Request
from stepscope.monitor.process import JobProcess
from stepscope.protocol.shared_memory import (
    NEVER,
    RECORD,
    RING_AT,
    SLOTS,
    VALUE,
    VALUE_SLOTS,
    VALUES_AT,
    ValueKind,
    Word,
)
from stepscope.store import step_log, step_sources
from stepscope.store.numerics import SERIES, Save, StepValues, Streak, number
from stepscope.store.status import Recent
from stepscope.store.step_log import COLUMNS, PROFILED, RECENT, with_device_times
from stepscope.store.step_sources import DEVICE_COLUMNS
from stepscope.util.redaction import redacted

Steps = NDArray[np.int64]
_FIELDS = RECORD.size // 8
# The training thread may write this many more while we copy.
_STEP, _DATA, _FORWARD = map(step_log.COLUMNS.index, ("step", "data_us", "forward_us"))
_MARGIN = 1024


class RingReader:
    """Reads the ring of steps that a rank shares with us."""

    def __init__(self, process: JobProcess) -> None:
        self._process = process
        self._next = int(process.words[Word.RECORDS_READ])
        # Since the epoch.
        self.last_ended = 0.0

    @property
    def unread(self) -> int:
        return self._written - self._next

    def mark_as_written(self) -> None:
        """Notes where a later monitor is to go on."""
        self._process.words[Word.RECORDS_READ] = self._next

    def new_steps(self, model_share: float) -> Steps | None:
        """Returns a row for each step since the last call, with `step_log.COLUMNS` but the last."""
        written = self._written
        if (steps := self._steps(self._next, written, model_share)) is not None:
            self._next = written - 1  # The last record stays, as the start of the next step.
        return steps

    def earlier_steps(self, count: int) -> Steps | None:
        """Returns the last of those that an earlier monitor has read."""
        return self._steps(self._next - count, self._next + 1, 1.0)

    @property
    def _written(self) -> int:
        return int(self._process.words[Word.RECORDS_WRITTEN])

    def _steps(self, first: int, end: int, model_share: float) -> Steps | None:
        process = self._process
        first = max(first, int(process.words[Word.FIRST_RECORD]), self._written - SLOTS + _MARGIN)
        if (count := end - first) < 2:
            return None
        raw = process.read_ring(RING_AT, RECORD.size, SLOTS, first, count)
        totals = np.frombuffer(raw).reshape(-1, _FIELDS)
        self.last_ended = time.time() - (perf_counter() - float(totals[-1, 1]))
        steps: Steps = ((totals[1:] - totals[:-1]) * 1e6).astype(np.int64)
        steps[:, _STEP] = totals[1:, _STEP] - 1
        # The job has timed all that comes before backward, data loading included.
        steps[:, _FORWARD] -= steps[:, _DATA]
        # The CPU clock is another one when the steps move to another thread.
        np.maximum(steps, 0, out=steps)
        _, wall, data, before, backward, optimizer, *_ = steps.T
        untimed = np.maximum(wall - data - backward - optimizer, before)
        loop = before - np.minimum(before, (model_share * untimed).astype(np.int64))
        steps[:, _FORWARD] -= loop
        return np.column_stack((steps, loop))


_MOST_HELD = 20_000


class DevicePace:
    """Holds a rank's steps back until the device's times of them have come.

    A host that runs ahead has many short steps and then a long one, while the device keeps its
    pace. So a step counts for as long as it took on the device.
    """

    def __init__(self) -> None:
        self._steps: Steps = np.zeros((0, len(COLUMNS)), np.int64)
        self._rows: Steps = np.zeros((0, len(DEVICE_COLUMNS)), np.int64)

    @property
    def holds_steps(self) -> bool:
        return len(self._steps) > 0

    def add_steps(self, steps: Steps) -> None:
        self._steps = np.concatenate((self._steps, steps))

    def add_rows(self, rows: list[list[int]]) -> None:
        self._rows = np.concatenate((self._rows, np.array(rows, np.int64)))[-_MOST_HELD:]

    def take(self, *, more_rows_come: bool, is_cut_off: bool = False) -> Steps:
        """Gives rows with PACED_COLUMNS. When the job is cut off, it gives all that are held."""
        count = known = int((self._steps[:, 0] <= self._rows[:, 0].max(initial=-1)).sum())
        if is_cut_off or not more_rows_come or len(self._steps) > _MOST_HELD:
            count = len(self._steps)
        paced = with_device_times(self._steps[:count], self._rows)
        if more_rows_come and count > known:
            # The host's waits fall unevenly among these, and would look like slow steps.
            paced[known:, 1] = paced[known:, 1].mean()
        self._steps = self._steps[count:]
        if count:
            self._rows = self._rows[self._rows[:, 0] > paced[-1, 0]]
        return paced


_FEWEST_USUAL = 5
_MOST_UNWRITTEN = 300
_LONGEST_CYCLE = 16
_SHORTEST_PAUSE_US = 200_000


class StepBuffer:
    """The steps that the watch has seen: recent ones for the status, and all for the step log."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pace = DevicePace()
        # These, and those for the run log, have PACED_COLUMNS.
        self._latest: list[list[int]] = []
        self._timed: deque[tuple[float, list[int]]] = deque(maxlen=RECENT)
        self._summary: Recent | None = None
        self._ended = 0.0
        self.usual_us: int | None = None
        # Of a long step that comes every few steps, such as one with a rollout. Otherwise 0.
        self.recurring_us = 0
        self.memory: dict[str, int | None] = {"host_bytes": None, "device_bytes": None}
        # Of forward and the loop together: the part that is a wait for other ranks.
        self.waiting_share = 0.0
        self.events: deque[str] = deque(maxlen=3)
        # Bounded, for a control folder that does not answer.
        self._unwritten: deque[Steps | dict[str, Any]] = deque(maxlen=_MOST_UNWRITTEN)
        # For the run log.
        self.unsummed: deque[Steps] = deque(maxlen=_MOST_UNWRITTEN)

    def add(self, steps: Steps, ended: float) -> None:
        self._ended = round(ended, 3)
        self._unwritten.append(steps)
        self._pace.add_steps(steps)

    @property
    def waits_for_the_device(self) -> bool:
        return self._pace.holds_steps

    def take_paced(self, *, more_rows_come: bool, is_cut_off: bool) -> Steps:
        """Gives the steps whose times have become final. `keep` takes them once they are judged."""
        return self._pace.take(more_rows_come=more_rows_come, is_cut_off=is_cut_off)

    def keep(self, paced: Steps) -> None:
        self.unsummed.append(paced)
        self.learn_the_pace(paced)

    def learn_the_pace(self, steps: Steps) -> None:
        self._summary = None
        self._latest = (self._latest + steps[-RECENT:].tolist())[-RECENT:]
        timed = steps[step_log.are_timed(steps)][-RECENT:]
        self._timed += ((time.monotonic(), row) for row in timed.tolist())
        numbers = [row[0] for row in self._latest]
        # A count that begins anew is of another kind of step.
        for index in [n for n in range(1, len(numbers)) if numbers[n] == 0 < numbers[n - 1]][-1:]:
            self._latest, self.usual_us, self.recurring_us = self._latest[index + 1 :], None, 0
        if len(plain := self.recent_walls_us) >= _FEWEST_USUAL:
            self.usual_us = sorted(plain)[len(plain) // 2]
            self.recurring_us = _recurring_us([row[1] for row in self._latest], self.usual_us)

    @property
    def recent_walls_us(self) -> list[int]:
        return [row[1] for row in self._latest if not row[PROFILED]]

    @property
    def longest_s(self) -> float | None:
        """Returns the longest time of an ordinary step, or of a long one that keeps coming.

        None with too few steps.
        """
        if self.usual_us is None:
            return None
        walls = sorted(row[1] for row in self._latest)
        return max(walls[len(walls) * 3 // 4], self.recurring_us) / 1e6

    def add_device_times(self, rows: list[list[int]]) -> None:
        if rows:
            self._pace.add_rows(rows)
            columns = dict(zip(step_sources.DEVICE_COLUMNS, zip(*rows, strict=True), strict=True))
            self._unwritten.append({"kind": "device_steps", "time": time.time(), **columns})

    def add_line(self, line: dict[str, Any]) -> None:
        self._unwritten.append(line)

    def note(self, kind: str, step: int, message: str, **more: Any) -> None:
        self.events.append(f"step {step}: {message}")
        line = {"kind": kind, "time": time.time(), "step": step, "message": message}
        self._unwritten.append(line | more)

    def recent(self) -> Recent | None:
        if not self._latest:
            return None
        self._summary = self._summary or self._summarise()
        return replace(self._summary, events=list(self.events))

    def _summarise(self) -> Recent:
        latest = np.array(self._latest)
        since = time.monotonic() - step_log.TIMED_STAND_FOR_S
        median = step_log.medians(latest, np.array([row for at, row in self._timed if at > since]))
        typical = latest[step_log.are_typical(latest[:, PROFILED].tolist())]
        return Recent(
            wall_us=latest[:, 1].tolist(),
            median=median | step_log.waiting(median, self.waiting_share),
            host_bytes=self.memory["host_bytes"],
            device_bytes=self.memory["device_bytes"],
            events=[],
            p95_us=step_log.median_and_p95(typical[:, 1].tolist())[1],
            work_us=step_log.own_work_us(latest).tolist(),
            last_step=self._latest[-1][0],
        )

    def take_lines(self) -> bytes:
        taken = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        lines = [item for item in taken if isinstance(item, dict)]
        if batches := [item for item in taken if not isinstance(item, dict)]:
            columns = dict(zip(step_log.COLUMNS, np.concatenate(batches).T.tolist(), strict=True))
            times = {"time": round(time.time(), 3), "ended": self._ended}
            times |= {"waiting_share": self.waiting_share} if self.waiting_share else {}
            lines.insert(0, {"kind": "steps", **times, **self.memory, **columns})
        return b"".join(step_log.encode({"rank": self._rank} | line) for line in lines)


def _recurring_us(walls: list[int], usual_us: int) -> int:
    least_us = max(2 * usual_us, usual_us + _SHORTEST_PAUSE_US)
    long = [index for index, wall in enumerate(walls) if wall > least_us][-2:]
    if len(long) < 2 or not 1 < (cycle := long[1] - long[0]) <= _LONGEST_CYCLE:
        return 0
    return min(walls[index] for index in long) if len(walls) - long[1] <= cycle else 0


# The training thread may write this many more while we copy.
_VALUE_MARGIN = 4096
_MOST_SAVES, _SAVES_OF_A_STREAK = 200, 12


class ValueReader:
    """Reads the loss and the like from a rank's ring, and counts the steps that went wrong."""

    def __init__(self, process: JobProcess) -> None:
        self._process, self._next = process, 0
        self._values = StepValues(0, {})
        self._last_good: dict[str, tuple[int, float]] = {}
        self._saves: deque[Save] = deque(maxlen=_MOST_SAVES)
        # What an earlier monitor has logged is read again, for the streaks that go on.
        self._read(int(process.words[Word.VALUES_READ]), is_whole=True)

    @property
    def unread(self) -> int:
        return int(self._process.words[Word.VALUES_WRITTEN]) - self._next

    @property
    def summary(self) -> StepValues | None:
        return deepcopy(self._values) if self._values.last else None

    @property
    def lasting(self) -> tuple[object, ...]:
        return self._values.lasting

    def new_line(self, *, last: bool) -> dict[str, Any] | None:
        """Gives the step log's line for the steps that have ended since the last call."""
        line = self._read(self._next + self.unread, is_whole=last)
        self._process.words[Word.VALUES_READ] = self._next
        self._follow_the_saves()
        return line

    def _read(self, end: int, *, is_whole: bool) -> dict[str, Any] | None:
        first = max(self._next, self._next + self.unread - VALUE_SLOTS + _VALUE_MARGIN)
        raw = self._process.read_ring(VALUES_AT, VALUE.size, VALUE_SLOTS, first, end - first)
        records = np.frombuffer(raw).reshape(-1, 3)
        if not is_whole and len(records):
            # The last step may have more to come.
            others = np.flatnonzero(records[:, 0] != records[-1, 0])
            records = records[: others[-1] + 1 if len(others) else 0]
        if not len(records):
            return None
        self._next = first + len(records)
        steps, table = _by_step(records)
        line = {"kind": "values", "time": round(time.time(), 3), "step": steps.tolist()}
        for name, column in zip(SERIES, table, strict=False):
            if not (was_read := ~column.mask).any():
                continue
            self._follow(name, steps[was_read], column.data[was_read])
            line[name] = [None if each is None else number(each) for each in column.tolist()]
        if streak := self._values.streaks.get("loss"):
            seen = table[ValueKind.FINITE_WEIGHTS][steps == streak.first_step].compressed()
            if len(seen):
                streak.had_finite_weights = bool(seen[0])
        self._values.step = int(steps[-1])
        return line

    def _follow(self, name: str, steps: NDArray[Any], values: NDArray[Any]) -> None:
        known, is_bad = self._values, ~np.isfinite(values)
        if name == "scale":
            before = np.concatenate(([float(known.last.get(name, values[0]))], values[:-1]))
            is_bad = (values < before) | (values == 0)
            # Between two readings it may have been halved several times.
            gaps = np.diff(steps, prepend=known.step or steps[0])
            with np.errstate(all="ignore"):
                halvings = np.nan_to_num(np.log2(before / values), nan=np.inf).round()
            known.skips += int(np.maximum(np.minimum(halvings, gaps), 1)[is_bad].sum())
        known.last[name] = number(float(values[-1]))
        first_bad = 0
        if len(good := np.flatnonzero(~is_bad)):
            first_bad = good[-1] + 1
            self._last_good[name] = int(steps[good[-1]]), float(f"{values[good[-1]]:.6g}")
            known.streaks.pop(name, None)
        if first_bad < len(steps):
            new = Streak(int(steps[first_bad]), 0, self._last_good.get(name))
            known.streaks.setdefault(name, new).steps += int(len(steps) - first_bad)

    def _follow_the_saves(self) -> None:
        saves = (
            dataclasses.replace(each, path=redacted(each.path))
            for each in self._process.facts.saves
        )
        self._saves += [each for each in saves if each not in self._saves]
        last_written = {each.path: each.step for each in self._saves}
        self._values.overwritten = {}
        for streak in self._values.streaks.values():
            before = {*streak.saves_before, *self._saves}
            before = {each for each in before if each.step <= streak.first_step}
            streak.saves_before = sorted(before, key=lambda s: (s.step, s.path))
            del streak.saves_before[:-_SAVES_OF_A_STREAK]
            for each in streak.saves_before:
                if last_written.get(each.path, 0) > each.step:
                    self._values.overwritten[each.path] = last_written[each.path]


def _by_step(records: NDArray[Any]) -> tuple[NDArray[Any], Any]:
    """Gives the steps, and a masked row for each series.

    A step's loss is the sum over its backward passes, without the scale.
    """
    steps, place = np.unique(records[:, 0].astype(np.int64), return_inverse=True)
    series, values = records[:, 1].astype(np.int64), records[:, 2]
    table = np.zeros((ValueKind.FINITE_WEIGHTS + 1, len(steps)))
    is_missing = np.ones(table.shape, bool)
    is_missing[series, place] = False
    with np.errstate(all="ignore"):
        table[series, place] = values
        table[ValueKind.LOSS] = 0
        for one, join in ((ValueKind.LOSS, np.add), (ValueKind.GRAD_NORM, np.maximum)):
            join.at(table[one], place[series == one], values[series == one])
        table[ValueKind.LOSS] /= np.where(is_missing[ValueKind.SCALE], 1, table[ValueKind.SCALE])
    return steps, np.ma.MaskedArray(table, is_missing)


_SAMPLES = 20
_FEWEST_TO_COMPARE = 8
_FEWEST_FOR_A_USUAL_TIME = 3
_SLOWER = 1.1


class StepTimes:
    """How fast the job steps, from samples of its count."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        self._step_times: deque[float] = deque(maxlen=_SAMPLES)
        self._before_window: list[float] = []
        self._windows_seen = 0

    @property
    def step_time(self) -> float | None:
        times = self._step_times or self._before_window
        return median(times) if times else None

    @property
    def usual_step_time(self) -> float | None:
        """Returns the usual step time, once there are enough samples to outvote the slow first
        steps.
        """
        times = list(self._step_times)
        return median(times) if len(times) >= _FEWEST_FOR_A_USUAL_TIME else None

    @property
    def fastest_step_time(self) -> float | None:
        return min([*self._step_times, *self._before_window], default=None)

    def sample(
        self, count: int, ticked_at: float, windows_opened: int, *, profiling: bool
    ) -> str | None:
        """Returns a warning when steps have stayed slow after a window."""
        if profiling or windows_opened != self._windows_seen:
            if len(self._step_times) >= _FEWEST_TO_COMPARE or not self._before_window:
                self._before_window = list(self._step_times)
            self._step_times.clear()
            self._last, self._windows_seen = None, windows_opened
            return None
        last, self._last = self._last, (count, ticked_at) if ticked_at else None
        if last is None or count <= last[0] or ticked_at <= last[1]:
            return None
        self._step_times.append((ticked_at - last[1]) / (count - last[0]))
        if len(self._step_times) < _SAMPLES or not self._before_window:
            return None
        before, self._before_window = self._before_window, []
        return _compare(before, list(self._step_times))


def _compare(before: list[float], after: list[float]) -> str | None:
    # The quartiles must be apart, or a noisy job would be warned after every window.
    if len(before) < _FEWEST_TO_COMPARE or quantiles(after)[0] < _SLOWER * quantiles(before)[2]:
        return None
    return (
        f"steps are slower since the last window: {median(after) * 1e3:.1f} ms, against "
        f"{median(before) * 1e3:.1f} ms before it"
    )


# A close on another rank may still be felt this many steps on.
_STEPS_AFTER_A_CLOSE = 10


class ProfiledSteps:
    """The steps that a window slows down, on this rank or another. They are not judged."""

    def __init__(self, process: JobProcess) -> None:
        self._process = process
        self._elsewhere: Request | None = None

    def expect_elsewhere(self, request: Request | None) -> None:
        self._elsewhere = request

    def among(self, steps: NDArray[Any]) -> NDArray[np.bool_]:
        found, first = np.zeros(len(steps), bool), int(steps[0])
        for span in self._process.facts.profiled_steps:
            if span.last >= first:
                found |= (steps >= span.first) & (steps <= span.last)
        if (request := self._elsewhere) is not None:
            config, since = request.config, steps - request.start_step
            length = config.warmup + config.active + _STEPS_AFTER_A_CLOSE
            end = min(((config.window_count or NEVER) - 1) * config.period + length, NEVER)
            found |= (since >= 0) & (since < end) & (since % config.period < length)
        return found
