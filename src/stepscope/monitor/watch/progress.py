"""Signs that a process gets on with some work while it takes no step.

Time on a core is none, since a thread may spin. What counts is work that comes to an end: calls of
the model, the items of a `for` loop, and bytes that are moved.
"""

import re
import time
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from itertools import takewhile
from time import perf_counter
from typing import NamedTuple

from stepscope import classify
from stepscope.base import processes
from stepscope.classify import NUMERIC_LIBRARIES, Activity, Origin, Purpose, Stack
from stepscope.host import counters
from stepscope.host.counters import Counters
from stepscope.host.outline import Ends
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.store.samples import Frame, State
from stepscope.store.status_record import BUSY, SAVING, STARTING_WORKERS

# The kernel gives the start of a process in these.
_TICK_S = 0.01
# So many samples in a row on one line of the job's are taken for a single call.
_ONE_CALL, _MANY_PLACES = 6, 5
_COUNT_EVERY_S, _MOST_DESCENDANTS, _MOST_FRAMES = 1.0, 200, 2000
# Between two counts. A log's lines and a poll's reads are smaller, and so is each of their calls.
_BULK, _BULK_OF_OTHERS, _BULK_IN_A_CALL, _GROWTH = 16 << 10, 1 << 20, 1024, 4 << 20
_COMPUTES = re.compile(r"\w\s*@\s*\w|\b(torch|np|numpy|F)\.\w|\.(matmul|mm|dot|sum|mean|sort)\(")
_OWN, _RUNNING = (Origin.USER, Origin.PACKAGE), (State.PYTHON, State.NATIVE)


class Sign(IntEnum):
    NONE = 0
    # A hang may look like that too, so it counts only for `hang_s`.
    LIKELY = 1
    SURE = 2


class Work(NamedTuple):
    sign: Sign
    pause: str = BUSY
    is_the_models: bool = False


NO_WORK = Work(Sign.NONE)


class Progress:
    def __init__(self, process: JobProcess, samples: Samples) -> None:
        self._process, self._samples = process, samples
        self._endings_around = lru_cache(_MOST_FRAMES)(self._read_the_loops)
        # The loops around these go round with the steps, and say nothing of a pause.
        self._stepping: set[Frame] = set()
        self.begin()

    def begin(self) -> None:
        """As a pause may begin."""
        self._seen, self._stack = self._samples.count, self._samples.last_stack
        self._counted_at, self._has_run, self._runs = 0.0, False, False
        self._counts: dict[int, Counters] = {}
        self._most_resident: dict[int, int] = {}
        # By pid, as last read for the evidence of a stall. This process has its other threads'.
        self.stacks_elsewhere: dict[int, list[Stack]] = {}
        self.new_children: list[int] = []
        is_stepping = classify.activity(self._stack) in (Activity.BACKWARD, Activity.OPTIMIZER)
        if is_stepping and len(self._stepping) < _MOST_FRAMES:
            self._stepping.update(self._stack)

    def look(self) -> Work:
        """Gives the surest sign since the last look."""
        found, count = [NO_WORK], self._samples.count
        if perf_counter() - self._counted_at >= _COUNT_EVERY_S:
            found += self._by_the_counters()
        new, self._seen = min(count - self._seen, len(self._samples.lately)), count
        for sample in list(self._samples.lately)[-new:] if new else ():
            runs = self._runs if sample.state == State.UNKNOWN else sample.state in _RUNNING
            if sample.state != State.WAITING_FOR_GIL:
                found.append(self._of(sample.stack, runs=runs, moved=sample.stack != self._stack))
            self._stack = sample.stack
        return max(found, key=lambda work: (work.sign, work.is_the_models, work.pause != BUSY))

    def _of(self, stack: Stack, *, runs: bool, moved: bool) -> Work:
        if not (stack := classify.without_ours(stack)):
            return NO_WORK
        activity = classify.activity(stack)
        if moved and activity is Activity.COMPILATION:
            return Work(Sign.SURE, is_the_models=True)
        if moved and activity is Activity.MODEL:
            layer = max((n for n, f in enumerate(stack) if classify.is_a_layer(f)), default=0)
            if set(self._loops(stack[layer:])) <= {Ends.WITH_ITS_ITEMS}:
                return Work(Sign.SURE, is_the_models=True)
        if self._waits_for_others(stack):
            return NO_WORK
        if Purpose.CHECKPOINT in classify.purposes(stack):
            waits_for_a_disk = processes.state(self._process.thread) == "D"
            return Work(Sign(runs or self._has_run or waits_for_a_disk), SAVING)
        return Work(self._by_its_loops(stack, runs=runs, moved=moved))

    def _by_its_loops(self, stack: Stack, *, runs: bool, moved: bool) -> Sign:
        loops = self._loops(stack)
        if Ends.NEVER in loops:
            return Sign.NONE
        if not runs:
            # An event loop goes through its tasks as a `for` would.
            goes_round = bool(loops) or classify.package(stack[-2:][0]) == "asyncio"
            return Sign(goes_round and Ends.ON_A_CONDITION not in loops and self._has_run)
        if moved and set(loops) == {Ends.WITH_ITS_ITEMS}:
            return Sign.SURE
        if self._computes(stack):
            return Sign.LIKELY
        if loops:
            return Sign(loops[0] is not Ends.ON_A_CONDITION)
        lately = [sample.stack for sample in list(self._samples.lately)]
        if (own := _own_line(stack)) and not self._samples.frames.text(own):
            # With no source, as of a notebook's cell, its loops are not known. A spin is short.
            return Sign(len(set(lately)) >= _MANY_PLACES)
        # A call into C from the job's own line may be a spin lock, and the training loop may poll.
        lines = set(map(_own_line, lately[-_ONE_CALL:]))
        is_in_a_library = classify.origin(stack[-1]) is not Origin.USER
        return Sign(is_in_a_library and len(lines) == 1 and not classify.is_a_wait(stack))

    def _computes(self, stack: Stack) -> bool:
        below = takewhile(lambda frame: classify.origin(frame) is not Origin.USER, stack[::-1])
        libraries = {*NUMERIC_LIBRARIES, "torch"}
        is_in_one = any(classify.package(frame) in libraries for frame in below)
        return is_in_one or bool(_COMPUTES.search(self._samples.frames.text(stack[-1])))

    def _waits_for_others(self, stack: Stack) -> bool:
        """Such a wait may spin, or wake all the time."""
        line, is_on_a_device = (
            self._samples.frames.text(stack[-1]),
            self._process.facts.device != "CPU",
        )
        is_for_workers = classify.activity(stack) is Activity.LOADER and classify.is_a_wait(stack)
        return (
            is_for_workers
            or classify.wakes_as_it_waits(stack)
            or classify.is_in_a_collective(stack, line)
            or (is_on_a_device and classify.may_wait_for_the_device(stack, line))
            or (is_on_a_device and classify.may_wait_for_ranks(stack, line))
        )

    def _loops(self, stack: Stack) -> list[Ends]:
        """Gives those of the job's own code within the training loop, the innermost first."""
        first_step, found = self._process.first_step, list[Ends]()
        stepping = [*self._stepping, *(first_step.loop if first_step else ())]
        for frame in (each for each in stack[::-1] if classify.origin(each) in _OWN):
            beside = (f for f in stepping if classify.function_of(f) == classify.function_of(frame))
            of_the_steps = {first for each in beside for first, _ in self._endings_around(each)}
            found += [Ends.WITH_ITS_ITEMS] * classify.is_anonymous(frame)
            for first, ends in self._endings_around(frame):
                if first in of_the_steps:
                    return found
                if first == frame.line and ends is not Ends.WITH_ITS_ITEMS:
                    found.clear()  # All within only tests its condition.
                found.append(ends)
        return found

    def _read_the_loops(self, frame: Frame) -> list[tuple[int, Ends]]:
        return self._samples.frames.outline(frame.file).endings_around(frame.line)

    def _by_the_counters(self) -> list[Work]:
        process, stack, now = self._process, self._stack, perf_counter()
        seconds, self._counted_at = now - self._counted_at, now
        children = processes.descendants(process.pid)[:_MOST_DESCENDANTS]
        counts = {pid: counters.of_a_process(pid) for pid in (process.pid, *children)}
        counts[0] = counters.of_a_thread(process.pid, process.thread)
        earlier, self._counts = self._counts, counts
        added = {pid: each.since(earlier.get(pid, each)) for pid, each in counts.items()}
        own = added.pop(0)
        self._has_run, self._runs = own.cpu_ns > 0, own.runs(seconds)
        paused_at = time.time() - now + process.ticked_at if process.ticked_at else 0
        self.new_children = [pid for pid in children if _started(pid) > paused_at - _TICK_S]
        grown = [pid for pid in added if self._has_grown(pid, counts[pid].resident_bytes)]
        if not stack or self._polls(stack):
            return []
        is_bounded = set(self._loops(stack)) <= {Ends.WITH_ITS_ITEMS}
        if _moves_bulk(own, _BULK) or own.pages_fetched:
            saves = own.stored_bytes > 0 or Purpose.CHECKPOINT in classify.purposes(stack)
            return [Work(Sign.SURE if is_bounded else Sign.LIKELY, SAVING if saves else BUSY)]
        if self._starts_workers(stack):
            return [Work(Sign.LIKELY, STARTING_WORKERS)]
        if not is_bounded or classify.wakes_as_it_waits(stack):
            return []
        if any(each.stored_bytes > _BULK_OF_OTHERS for each in added.values()):
            return [Work(Sign.SURE, SAVING)]
        added[process.pid] = added[process.pid].since(own)
        may_help = [process.pid] * classify.is_a_wait(stack) + self.new_children
        may_help += children * (classify.activity(stack) in (Activity.COMPILATION, Activity.LOADER))
        helps = any(added[pid].runs(seconds) and self._may_work(pid) for pid in may_help)
        moves = any(_moves_bulk(each, _BULK_OF_OTHERS) for each in added.values())
        if not process.ticked_at:  # Any start-up may take `hang_s`, so only a sure sign adds to it.
            waits = self._waits_for_others(stack) or classify.may_wait_for_ranks(stack)
            computes = self._runs and self._samples.lately[-1].state != State.BLOCKED and not waits
            return [Work(Sign.SURE)] * (computes or helps or moves or bool(grown))
        return [Work(Sign(helps or moves or bool(grown)))]

    def _has_grown(self, pid: int, resident_bytes: int) -> bool:
        most = self._most_resident.setdefault(pid, resident_bytes)
        if has_grown := resident_bytes > most + _GROWTH:
            self._most_resident[pid] = resident_bytes
        return has_grown

    def _polls(self, stack: Stack) -> bool:
        own = (frame for frame in stack[-1:] if classify.origin(frame) in _OWN)
        return any(frame.line in self._samples.frames.outline(frame.file).polls for frame in own)

    def _starts_workers(self, stack: Stack) -> bool:
        stacks = (each for pid in self.new_children for each in self.stacks_elsewhere.get(pid, ()))
        is_for_a_batch = classify.activity(stack) is Activity.LOADER
        return is_for_a_batch and bool(self.new_children) and not any(map(classify.fetches, stacks))

    def _may_work(self, pid: int) -> bool:
        """Tells a child, or the other threads, that run and are not known to spin."""
        if (stacks := self.stacks_elsewhere.get(pid)) is None:
            return True
        own = (classify.in_its_own_process(stack) for stack in stacks)
        return any(
            not classify.is_a_wait(each)
            and (not self._loops(each) or self._of(each, runs=True, moved=True).sign)
            for each in own
        )


def _own_line(stack: Stack) -> Frame | None:
    return next((frame for frame in stack[::-1] if classify.origin(frame) is Origin.USER), None)


def _moves_bulk(added: Counters, least: int) -> bool:
    return added.moved_bytes >= max(least, _BULK_IN_A_CALL * added.calls)


def _started(pid: int) -> float:
    with suppress(OSError, IndexError):
        return processes.started(pid)
    return 0
