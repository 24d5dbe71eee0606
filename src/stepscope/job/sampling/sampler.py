"""Takes the samples of one process."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, starmap
from time import monotonic, monotonic_ns, thread_time, thread_time_ns, time_ns

from stepscope.job.native import proved
from stepscope.job.native.wakeup import Wakeup
from stepscope.job.sampling.stacks import Call, StackTable, current_stacks
from stepscope.job.step_counter import counter
from stepscope.store.samples import MISSES_SHORT_CALLS, Lines, Process, SampledThread, ThreadState
from stepscope.util import threads
from stepscope.util.unpatched import sleep

_USUAL_NS = 100_000


class SampleCost:
    """What a sample costs its thread, as a moving mean.

    In CPU time. By the clock it would include the wait for the GIL, which costs nothing.
    """

    def __init__(self) -> None:
        self.ns, self._used_ns = 0.0, thread_time_ns()

    def sample_taken(self) -> None:
        earlier, self._used_ns = self._used_ns, thread_time_ns()
        # Bounded, since the first sight of a stack costs far more than later ones.
        self.ns += (min(self._used_ns - earlier, 2 * self.ns + _USUAL_NS) - self.ns) / 20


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

    def state_of(self, ident: int) -> ThreadState:
        return ThreadState.UNKNOWN


_Wakeup = Wakeup | _PlainWakeup


def _look_after(wakeup: _Wakeup, nanoseconds: int) -> tuple[dict[int, list[Call]], int, int]:
    """Returns the stacks, the time and the step, with no bytecode between the sleep and their
    reading.
    """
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
        self._threads: dict[int, SampledThread] = {}
        self._idents: set[int] = set()
        self._native_ids: set[int | None] = set()
        self._sampled_ns = 0
        self._random = random.Random()

    def run(self, undo: ExitStack, go_on: Callable[[], bool]) -> None:
        """Samples on a thread of ours, for as long as `go_on`, which is asked after each sample.

        Time is cut into slots, with a sample at a random moment in each: a fixed period would fall
        into step with the loop. A late sample stands for all the moments that passed while native
        code held the GIL.
        """
        wakeup, self._idents = _PlainWakeup() if self.caveat else Wakeup(undo), set()
        self._find_threads(wakeup, set(current_stacks()))
        period, slot, cost = self._shortest_ns, monotonic_ns(), SampleCost()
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
    ) -> list[tuple[SampledThread, int, int]]:
        # Asked first, since they were read for the threads that were known before the sleep.
        states = {id(thread): wakeup.state_of(ident) for ident, thread in self._threads.items()}
        # A new thread often gets the ident of one that has just ended.
        if frames.keys() != self._idents or _native_ids() != self._native_ids:
            self._find_threads(wakeup, set(frames))
        return [
            (
                thread,
                self._stacks.number(frames[ident]),
                int(states.get(id(thread), ThreadState.UNKNOWN)),
            )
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
                    listed.setdefault(name, SampledThread(name, ident == self._main))
                )
            self._threads[ident] = listed[name]
            if isinstance(native_id, int):
                native_ids[ident] = native_id
        wakeup.observe(native_ids)

    def _add(
        self, at_ns: int, period: int, step: int, seen: list[tuple[SampledThread, int, int]]
    ) -> None:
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


_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20e-6, 2e-3
# A pause is this many times as long as a sample, which holds the GIL.
_PAUSE_FACTOR, _PAUSE_FACTOR_IN_DEBT = 2, 24
# A sample delays a host that is launching, and not one that waits. Such samples may take this share
# of the time. That is plenty where the device sets the pace, and only there do kernels cost time.
_BUDGET, _FIRST_CREDIT_S = 0.02, 0.003
_MOST_SAMPLES, _MOST_LINE_STACKS = 50_000, 3000
_INNERMOST = 40


class LineSamples:
    """Frequent samples of the training thread alone, during a window on a device.

    A line that launches long kernels takes microseconds on the host, so the usual samples miss it.
    These wait for the GIL, which each operator lets go of, and so most of them fall within one. A
    trace function would see every line, but changes how the job handles signals and frees tensors.
    """

    def __init__(self, thread: int) -> None:
        self._thread, self._process = thread, Process(0)
        self._times_ns: list[int] = []
        self._stacks: list[int] = []

    def run(self, go_on: Callable[[], bool]) -> None:
        """Samples the training thread, on a thread of ours.

        Of a stack that stays, the first and the last sample are kept.
        """
        table, pause_s = StackTable(self._process), _SHORTEST_PAUSE_S
        opened_at, spent_s = monotonic(), 0.0
        for _ in range(_MOST_SAMPLES):
            if not go_on() or len(self._process.stacks) > _MOST_LINE_STACKS:
                return
            now, began = list[int](), thread_time()
            first = chain(map(sleep, [pause_s]), map(now.append, starmap(time_ns, [()])))
            stack = table.number(current_stacks(first).get(self._thread, [])[:_INNERMOST])
            has_moved = self._stacks[-1:] != [stack]
            if self._stacks[-2:] == [stack, stack]:
                self._times_ns[-1] = now[0]
            else:
                self._times_ns.append(now[0])
                self._stacks.append(stack)
            cost_s = thread_time() - began
            spent_s += cost_s if has_moved else 0
            is_in_debt = spent_s > _FIRST_CREDIT_S + _BUDGET * (monotonic() - opened_at)
            factor = _PAUSE_FACTOR_IN_DEBT if is_in_debt else _PAUSE_FACTOR
            wanted_s = min(factor * cost_s, _LONGEST_PAUSE_S)
            pause_s = max(min(wanted_s, 1.5 * pause_s), _SHORTEST_PAUSE_S)

    def lines(self) -> Lines | None:
        process, count = self._process, len(self._stacks)
        lines = Lines(process.frames, process.stacks, self._times_ns[:count], self._stacks[:count])
        return lines if count else None
