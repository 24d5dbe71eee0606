"""Samples the training thread all through the run, at a low rate."""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic_ns
from types import CodeType
from typing import NamedTuple

from stepscope.backends import python_hook
from stepscope.base import gc_timing, threads
from stepscope.base.guard import guarded
from stepscope.base.thread_states import Call, current_stacks
from stepscope.sampling import settings
from stepscope.sampling.cost import Cost
from stepscope.sampling.stacks import address_hash, describe, not_too_deep
from stepscope.sampling.wakeup import PATIENT, Look, Wakeup
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.store.run_log import COLLECTING, Stack
from stepscope.store.samples import Frame, State

PERIOD_S = 0.1
# The period grows so that we take at most this share of a core.
_MOST_CPU = 0.002
_MOST_WAITING = 50_000
_MOST_FRAMES = 20_000
_SHORTEST_COLLECTION_NS = 1_000_000


class Sighting(NamedTuple):
    us: int
    # It stands for more than one if native code held the GIL meanwhile.
    samples: int
    # None before the first step has ended.
    step: int | None
    state: int
    stack: Stack
    # Of the thread for whose GIL it waits.
    holder: Stack | None


class ContinuousSampler:
    def __init__(self) -> None:
        """On the training thread."""
        meter.thread = threading.get_ident()
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_WAITING)
        self.last_stack: Stack = ()
        self.started = time.time()
        self.native_id = threading.get_native_id()
        self.caveat: str | None = None
        self.saw_anomaly_detection = False
        self.on_sample: Callable[[list[Call]], None] = lambda frames: None
        # The code is kept, so that no other can get its address.
        self._frames: dict[tuple[int, int], tuple[Frame, CodeType]] = {}
        self._collections_ns: deque[tuple[int, int]] = deque(maxlen=4)
        self._random = random.Random()
        self._wanted = False
        self._thread: threads.Thread | None = None
        self._undo = ExitStack()

    def start(self) -> None:
        if not self._wanted and self._thread is not None:
            self._thread.join(10 * PERIOD_S)
        self._wanted = True
        if self._thread is None or not self._thread.is_alive():
            self._thread = threads.Thread("stepscope-run-sampler", self._run)

    def stop(self) -> None:
        """Its thread ends after the sleep that it is in."""
        self._wanted = False

    def forget(self) -> None:
        """In the child of a fork."""
        self._undo.close()

    def _run(self) -> None:
        with guarded(self._give_up), self._undo:
            gc_timing.keep_spans(self._undo, self._collections_ns, _SHORTEST_COLLECTION_NS)
            wakeup = None
            with guarded(self._lean):
                wakeup = Wakeup(self._undo, PATIENT)
            self._sample(wakeup)

    def _give_up(self, why: str) -> None:
        self.caveat = f"sampling has stopped: {why}"

    def _lean(self, why: str) -> None:
        self.caveat = f"the samples miss Python code that runs for less than 5 ms: {why}"

    def _sample(self, wakeup: Wakeup | None) -> None:
        """As in a window: one sample in each slot of time, at a random moment of it."""
        shortest = int(PERIOD_S * 1e9)
        period, slot, cost, observed = shortest, monotonic_ns(), Cost(), None
        due, idents = slot + self._random.randrange(period), set[int]()
        while self._wanted:
            python_hook.leave_trace()
            if wakeup is not None and observed != (observed := (meter.thread, idents)):
                wakeup.observe(self._native_ids())
            left_ns = max(due - monotonic_ns(), 0)
            due_since_epoch = time.time_ns() + left_ns
            look = _plain_sleep(left_ns) if wakeup is None else wakeup.sleep(left_ns)
            now, us, count = look.monotonic_ns, 0, 0
            while due <= now:
                us, count, slot = us + period // 1000, count + 1, slot + period
                period = max(shortest, int(cost.ns / _MOST_CPU))
                due = slot + self._random.randrange(period)
            if count and self._wanted:
                collecting = any(a <= due_since_epoch < b for a, b in list(self._collections_ns))
                self._keep(look, wakeup, us, count, collecting=collecting)
                idents = set(look.stacks)
            cost.sample_taken()

    def _keep(
        self, look: Look, wakeup: Wakeup | None, us: int, count: int, *, collecting: bool
    ) -> None:
        step, thread, stacks = look.step if counter.ticked_at else None, meter.thread, look.stacks
        frames = stacks.get(thread, [])
        state = State.UNKNOWN if wakeup is None else wakeup.state_of(thread)
        holder = None
        if wakeup is not None and state is State.WAITING_FOR_GIL and wakeup.holder in stacks:
            ours = any(ours.ident == wakeup.holder for ours in threads.running())
            holder = None if ours else self._described(stacks[wakeup.holder])
        stack = self._described(frames)
        self.last_stack = stack = self.last_stack if stack == self.last_stack else stack
        doing = COLLECTING if collecting and state is not State.NATIVE else int(state)
        self.sightings.append(Sighting(us, count, step, doing, stack, holder))
        self.saw_anomaly_detection |= step is not None and settings.detects_anomalies()
        self.on_sample(frames)

    def _native_ids(self) -> dict[int, int]:
        for thread in threading.enumerate():
            # After a fork, Python goes on giving the main thread its parent's id.
            native_id = os.getpid() if thread is threading.main_thread() else thread.native_id
            if thread.ident == meter.thread and native_id:
                self.native_id = native_id
                return {meter.thread: native_id}
        return {}

    def _described(self, frames: list[Call]) -> Stack:
        known, stack = self._frames, []
        if len(known) > _MOST_FRAMES:
            known.clear()
        for call in reversed(not_too_deep(frames)):
            key = address_hash(call[0]), call[1]
            stack.append((known.get(key) or known.setdefault(key, (describe(*call), call[0])))[0])
        return tuple(stack)


def _plain_sleep(nanoseconds: int) -> Look:
    time.sleep(nanoseconds / 1e9)
    return Look(current_stacks(), monotonic_ns(), counter.count)
