"""Takes the samples of one process."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, starmap
from time import monotonic_ns, time_ns

from stepscope.base import threads
from stepscope.base.unpatched import sleep
from stepscope.native import proved
from stepscope.native.wakeup import Wakeup
from stepscope.sampling.cost import Cost
from stepscope.sampling.current_stacks import Call, current_stacks
from stepscope.sampling.stacks import StackTable
from stepscope.steps.counter import counter
from stepscope.store.samples import MISSES_SHORT_CALLS, Process, State, Thread

JOB_PERIOD_S = 0.01
# The period grows so that we take at most this share of a core, and a long window stays small.
_MOST_CPU = 0.01
# A cost of a tenth needs some hundreds of samples to stand out, so the first may take more.
_FIRST_SAMPLES, _MOST_CPU_AT_FIRST = 400, 0.04
_SAMPLES_AT_FULL_RATE = 2000
_MOST_STACKS = 50_000


class _PlainWakeup:
    """It waits for the GIL as any thread does, and does not know what the threads were doing."""

    def observe(self, native_ids: dict[int, int]) -> None:
        pass

    def sleep(self, nanoseconds: int) -> Iterator[object]:
        return map(sleep, [max(nanoseconds, 0) / 1e9])

    def woke(self) -> None:
        pass

    def state_of(self, ident: int) -> State:
        return State.UNKNOWN


_Wakeup = Wakeup | _PlainWakeup


def _look_after(wakeup: _Wakeup, nanoseconds: int) -> tuple[dict[int, list[Call]], int, int]:
    """The stacks, the time and the step, with no bytecode between the sleep and their reading."""
    facts: list[int] = []
    first = chain(
        wakeup.sleep(nanoseconds),
        map(facts.append, starmap(monotonic_ns, [()])),
        map(facts.append, map(getattr, [counter], ["count"])),
    )
    try:
        return current_stacks(first), facts[0], facts[1]
    finally:
        wakeup.woke()


def _native_ids() -> set[int | None]:
    return {thread.native_id for thread in threads.of_the_job()}


class Sampler:
    def __init__(self, main_thread: int, native_id: int, period_s: float) -> None:
        self.process = Process(os.getpid())
        self._main, self._main_native_id = main_thread, native_id
        why = proved.why_not_this_python()
        self.caveat = why and f"{MISSES_SHORT_CALLS}: the exact sampler {why}"
        self._shortest_ns = int(period_s * 1e9)
        self._stacks = StackTable(self.process)
        self._threads: dict[int, Thread] = {}
        self._idents: set[int] = set()
        self._native_ids: set[int | None] = set()
        self._sampled_ns = 0
        self._random = random.Random()

    def run(self, undo: ExitStack, go_on: Callable[[], bool]) -> None:
        """On a thread of ours, for as long as `go_on`, which is asked after each sample.

        Time is cut into slots, with a sample at a random moment in each: a fixed period would fall
        into step with the loop. A late sample stands for all the moments that passed while native
        code held the GIL.
        """
        wakeup, self._idents = _PlainWakeup() if self.caveat else Wakeup(undo), set()
        self._find_threads(wakeup, set(current_stacks()))
        period, slot, cost = self._shortest_ns, monotonic_ns(), Cost()
        due = slot + self._random.randrange(period)
        while go_on() and len(self.process.stacks) < _MOST_STACKS:
            frames, now, step = _look_after(wakeup, due - monotonic_ns())
            to_epoch, seen = time_ns() - monotonic_ns(), self._seen(wakeup, frames)
            while due <= now:
                self._add(due + to_epoch, period, step, seen)
                slot += period
                is_early = len(self.process.time_ns) < _FIRST_SAMPLES
                most_cpu = _MOST_CPU_AT_FIRST if is_early else _MOST_CPU
                longer = max(cost.ns / most_cpu, self._sampled_ns / _SAMPLES_AT_FULL_RATE)
                period = max(self._shortest_ns, int(longer))
                due = slot + self._random.randrange(period)
            cost.sample_taken()

    def _seen(
        self, wakeup: _Wakeup, frames: dict[int, list[Call]]
    ) -> list[tuple[Thread, int, int]]:
        # Asked first, since they were read for the threads that were known before the sleep.
        states = {id(thread): wakeup.state_of(ident) for ident, thread in self._threads.items()}
        # A new thread often gets the ident of one that has just ended.
        if frames.keys() != self._idents or _native_ids() != self._native_ids:
            self._find_threads(wakeup, set(frames))
        return [
            (thread, self._stacks.number(frames[ident]), int(states.get(id(thread), State.UNKNOWN)))
            for ident, thread in self._threads.items()
        ]

    def _find_threads(self, wakeup: _Wakeup, idents: set[int]) -> None:
        known = {thread.ident: thread for thread in threads.of_the_job()}
        self._native_ids = {thread.native_id for thread in known.values()}
        ours = {thread.ident for thread in threads.running()}
        listed = {thread.name: thread for thread in self.process.threads}
        self._idents, self._threads, native_ids = idents, {}, {}
        for ident in sorted(idents - ours, key=lambda ident: ident != self._main):
            thread = known.get(ident)
            # After a fork, Python goes on giving the main thread its parent's id.
            is_first = thread is threading.main_thread()
            native_id = os.getpid() if is_first else thread and thread.native_id
            native_id = self._main_native_id if ident == self._main else native_id
            name = f"{thread.name} ({native_id})" if thread else f"thread {ident:#x}"
            if name not in listed:
                self.process.threads.append(
                    listed.setdefault(name, Thread(name, ident == self._main))
                )
            self._threads[ident] = listed[name]
            if isinstance(native_id, int):
                native_ids[ident] = native_id
        wakeup.observe(native_ids)

    def _add(self, at_ns: int, period: int, step: int, seen: list[tuple[Thread, int, int]]) -> None:
        process = self.process
        sample = len(process.time_ns)
        process.time_ns.append(at_ns)
        process.weight_us.append(period // 1000)
        process.step.append(step)
        self._sampled_ns += period
        for thread, stack, state in seen:
            thread.sample.append(sample)
            thread.stack.append(stack)
            thread.state.append(state)
