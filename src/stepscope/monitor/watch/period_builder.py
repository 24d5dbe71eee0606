"""Joins new samples with the steps that they fell in, and sums both into a period."""

import time
from collections import Counter
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from stepscope import classify
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch.periods import CallTree, function_of
from stepscope.monitor.watch.ring import Steps
from stepscope.monitor.watch.step_buffer import StepBuffer
from stepscope.store.conditions import Wait
from stepscope.store.run_log import BUCKETS_PER_E, Kind, Period
from stepscope.store.samples import State
from stepscope.store.step_log import COLUMNS, PACED_COLUMNS, PROFILED, TIMES, are_long, are_timed
from stepscope.store.step_sources import DEVICE_COLUMNS

# Until this many steps are known, or this much time has passed, none can be called long.
_FEWEST_STEPS, _LONGEST_WAIT_S = 8, 30.0
_CONTEXT = 32
_MOST_KNOWN = 4096


class PeriodBuilder:
    def __init__(
        self, process: JobProcess, start: float, samples: Samples, steps: StepBuffer
    ) -> None:
        self._process, self._steps = process, steps
        self._start, self._unsummed, self._new_steps = start, samples.unsummed, steps.unsummed
        self._frames = samples.frames
        self._earlier_us = np.array(steps.recent_walls_us, np.int64)
        self._first_step = self._process.step
        # The wall times of the last long steps, and the last step that is known at all.
        self._long: dict[int, int] = {}
        self._known_up_to = -1
        # The functions and lines that are already counted in a step.
        self._counted: tuple[int | None, set[object]] = None, set()

    def build(self, tree: CallTree, *, last: bool) -> Period | None:
        """From the end of the one before. None while it is too early to judge the steps."""
        known = len(self._earlier_us) + sum(map(len, list(self._new_steps)))
        now = time.time()
        if known < _FEWEST_STEPS and now - self._start < _LONGEST_WAIT_S and not last:
            return None
        period = Period(self._start, now, self._first_step)
        if batches := [self._new_steps.popleft() for _ in range(len(self._new_steps))]:
            self._add_steps(period, np.concatenate(batches))
        self._add_samples(period, tree, last=last)
        waiting_s = sum(sample.us for sample in list(self._unsummed)) / 1e6
        self._start = period.end = round(max(now - waiting_s, period.start + 0.001), 3)
        return period

    def _add_steps(self, period: Period, steps: Steps) -> None:
        period.first_step, period.steps = int(steps[0, 0]), len(steps)
        period.last_step_at = round(time.time() - (perf_counter() - self._process.ticked_at), 3)
        plain = steps[steps[:, PROFILED] == 0]
        long = self._are_long(plain)
        self._known_up_to = int(steps[-1, 0])
        self._first_step = self._known_up_to + 1
        buckets = np.rint(BUCKETS_PER_E * np.log(np.maximum(plain[:, 1], 1))).astype(int)
        period.histogram = dict(Counter(buckets.tolist()))
        period.long_steps, period.long_us = int(long.sum()), int(plain[long, 1].sum())
        period.ordinary_steps = len(plain) - period.long_steps
        ordinary = plain[~long]
        totals = dict(zip(PACED_COLUMNS, ordinary.sum(axis=0).tolist(), strict=True))
        period.ordinary_us = {name: totals[name] for name in TIMES}
        if len(timed := ordinary[are_timed(ordinary), len(COLUMNS) :]):
            sums = zip(DEVICE_COLUMNS[1:], timed.sum(axis=0).tolist(), strict=True)
            period.device_steps, period.device_us = len(timed), dict(sums)
        self._long = dict(plain[long, :2][-_MOST_KNOWN:].tolist())

    def _are_long(self, steps: Steps) -> NDArray[np.bool_]:
        """Where the count starts again, something else has become the step, with its own pace."""
        restarts = np.flatnonzero(np.diff(steps[:, 0], prepend=self._known_up_to) <= 0)
        long = []
        for index, counted_alike in enumerate(np.split(steps[:, 1], restarts)):
            earlier = self._earlier_us[: 0 if index else None]
            walls = np.concatenate((earlier, counted_alike))
            long.append(are_long(walls)[len(earlier) :])
            self._earlier_us = walls[-_CONTEXT:]
        return np.concatenate(long)

    def _add_samples(self, period: Period, tree: CallTree, *, last: bool) -> None:
        usual_us = float(np.median(self._earlier_us)) if len(self._earlier_us) else None
        open_step, open_us = self._process.step, 1e6 * (perf_counter() - self._process.ticked_at)
        is_overdue = open_us > 1.5 * (usual_us or _LONGEST_WAIT_S * 1e6)
        if is_overdue and not self._steps.waits_for_the_device:
            self._long[open_step] = int(open_us)
        is_on_a_device = self._process.facts.device != "CPU"
        while self._unsummed:
            us, step, state, stack, holder, target = self._unsummed[0]
            is_known = step is None or step <= self._known_up_to or step in self._long
            if not is_known and not last and self._process.step >= (step or 0):
                break
            self._unsummed.popleft()
            node, kind = tree.node(stack), Kind.START_UP if step is None else Kind.ORDINARY_STEP
            if step in self._long:
                kind = Kind.LONG_STEP
            if kind is not Kind.ORDINARY_STEP:
                self._count_calls(period, tree, node, step, us)
            elif stack and state in (State.NATIVE, State.BLOCKED) and is_on_a_device:
                period.sync_us += us * classify.is_a_sync(self._frames.text(stack[-1]))
            period.samples.append((node, int(kind), state, us))
            period.sample_count += 1
            if target is not None:
                period.waits.append(Wait(node, *target.unfollowed(), us))
            if holder is not None:
                period.samples.append((tree.node(holder), int(Kind.GIL_HOLDER), State.PYTHON, us))

    def _count_calls(
        self, period: Period, tree: CallTree, leaf: int, step: int | None, us: int
    ) -> None:
        """A step that is shorter than its sample's slot also stands for those that it missed."""
        if self._counted[0] != step:
            self._counted = step, set()
        weight = 1.0 if step is None else max(us / max(self._long[step], 1), 1)
        for node in tree.path(leaf):
            frame = tree.frame(node)
            for key, counts in ((function_of(frame), period.calls), (frame, period.line_calls)):
                if key not in self._counted[1]:
                    self._counted[1].add(key)
                    counts[node] = counts.get(node, 0) + weight
