"""Frequent samples of the training thread alone, during a window on a device.

A line that launches long kernels takes microseconds on the host, so the usual samples miss it.
These wait for the GIL, which each operator lets go of, and so most of them fall within one.
A trace function would see every line, but changes how the job handles signals and frees tensors.
"""

from collections.abc import Callable
from itertools import chain, starmap
from time import monotonic, thread_time, time_ns

from stepscope.base.unpatched import sleep
from stepscope.sampling.current_stacks import current_stacks
from stepscope.sampling.stacks import StackTable
from stepscope.store.samples import Lines, Process

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20e-6, 2e-3
# A pause is this many times as long as a sample, which holds the GIL.
_PAUSE_FACTOR, _PAUSE_FACTOR_IN_DEBT = 2, 24
# A sample delays a host that is launching, and not one that waits. Such samples may take this share
# of the time. That is plenty where the device sets the pace, and only there do kernels cost time.
_BUDGET, _FIRST_CREDIT_S = 0.02, 0.003
_MOST_SAMPLES, _MOST_STACKS = 50_000, 3000
_INNERMOST = 40


class LineSamples:
    def __init__(self, thread: int) -> None:
        self._thread, self._process = thread, Process(0)
        self._times_ns: list[int] = []
        self._stacks: list[int] = []

    def run(self, go_on: Callable[[], bool]) -> None:
        """On a thread of ours. Of a stack that stays, the first and the last sample are kept."""
        table, pause_s = StackTable(self._process), _SHORTEST_PAUSE_S
        opened_at, spent_s = monotonic(), 0.0
        for _ in range(_MOST_SAMPLES):
            if not go_on() or len(self._process.stacks) > _MOST_STACKS:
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
