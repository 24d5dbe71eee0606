"""Decides why a process takes no step, and saves the evidence if it has stalled."""

import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from stepscope import classify
from stepscope.classify import NUMERIC_LIBRARIES, Activity, Origin, Purpose, Stack
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess
from stepscope.monitor.stacks import requests, role_samples
from stepscope.monitor.stacks.samples import ProcessSampler
from stepscope.monitor.stacks.source import LoopEnd
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import blocking, processes
from stepscope.procfs.processes import Counters
from stepscope.protocol import identity, messages
from stepscope.protocol.shared_memory import Word
from stepscope.store import cann_log, trouble
from stepscope.store.files import encode_document
from stepscope.store.samples import Frame, ThreadState
from stepscope.store.status import (
    BUSY,
    DEBUGGING,
    IDLE,
    SAVING,
    STARTING_WORKERS,
    SUSPENDED,
    WAITING,
    WAITING_FOR_INPUT,
)
from stepscope.store.trouble import Stall, shortened_stack
from stepscope.util.redaction import redacted
from stepscope.util.wording import shortened

# The kernel gives the start of a process in these.
_TICK_S = 0.01
# So many samples in a row on one line of the job's are taken for a single call.
_ONE_CALL, _MANY_PLACES = 6, 5
_COUNT_EVERY_S, _MOST_DESCENDANTS, _MOST_FRAMES = 1.0, 200, 2000
# Between two counts. A log's lines and a poll's reads are smaller, and so is each of their calls.
_BULK, _BULK_OF_OTHERS, _BULK_IN_A_CALL, _GROWTH = 16 << 10, 1 << 20, 1024, 4 << 20
_COMPUTES = re.compile(r"\w\s*@\s*\w|\b(torch|np|numpy|F)\.\w|\.(matmul|mm|dot|sum|mean|sort)\(")
_OWN, _RUNNING = (Origin.USER, Origin.PACKAGE), (ThreadState.PYTHON, ThreadState.NATIVE)


class Sign(IntEnum):
    NONE = 0
    # A hang may look like that too, so it counts only for `hang_s`.
    LIKELY = 1
    SURE = 2


class ProgressSign(NamedTuple):
    sign: Sign
    pause: str = BUSY
    is_the_models: bool = False


NO_WORK = ProgressSign(Sign.NONE)


class Progress:
    """Signs that a process gets on with some work while it takes no step.

    Time on a core is none, since a thread may spin. What counts is work that comes to an end: calls
    of the model, the items of a `for` loop, and bytes that are moved.
    """

    def __init__(self, process: JobProcess, samples: ProcessSampler) -> None:
        self._process, self._samples = process, samples
        self._endings_around = lru_cache(_MOST_FRAMES)(self._read_the_loops)
        # The loops around these go round with the steps, and say nothing of a pause.
        self._stepping: set[Frame] = set()
        self.begin()

    def begin(self) -> None:
        """Starts to watch, as a pause may begin."""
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

    def look(self, *, is_stalled: bool) -> ProgressSign:
        """Gives the surest sign since the last look."""
        found, count = [NO_WORK], self._samples.count
        if perf_counter() - self._counted_at >= _COUNT_EVERY_S:
            found += self._by_the_counters()
        new, self._seen = min(count - self._seen, len(self._samples.lately)), count
        for sample in list(self._samples.lately)[-new:] if new else ():
            runs = self._runs if sample.state == ThreadState.UNKNOWN else sample.state in _RUNNING
            # A signal wakes even a thread that hangs, and so does the kill that ends it.
            runs = runs and (self._runs or not is_stalled)
            if sample.state != ThreadState.WAITING_FOR_GIL:
                found.append(self._of(sample.stack, runs=runs, moved=sample.stack != self._stack))
            self._stack = sample.stack
        return max(found, key=lambda work: (work.sign, work.is_the_models, work.pause != BUSY))

    def _of(self, stack: Stack, *, runs: bool, moved: bool) -> ProgressSign:
        if not (stack := classify.without_ours(stack)):
            return NO_WORK
        activity = classify.activity(stack)
        if moved and activity is Activity.COMPILATION:
            return ProgressSign(Sign.SURE, is_the_models=True)
        if moved and activity is Activity.MODEL:
            layer = max((n for n, f in enumerate(stack) if classify.is_a_layer(f)), default=0)
            if set(self._loops(stack[layer:])) <= {LoopEnd.WITH_ITS_ITEMS}:
                return ProgressSign(Sign.SURE, is_the_models=True)
        if self._waits_for_others(stack):
            return NO_WORK
        if Purpose.CHECKPOINT in classify.purposes(stack):
            waits_for_a_disk = processes.state(self._process.thread) == "D"
            return ProgressSign(Sign(runs or self._has_run or waits_for_a_disk), SAVING)
        return ProgressSign(self._by_its_loops(stack, runs=runs, moved=moved))

    def _by_its_loops(self, stack: Stack, *, runs: bool, moved: bool) -> Sign:
        loops = self._loops(stack)
        if LoopEnd.NEVER in loops:
            return Sign.NONE
        if not runs:
            # An event loop goes through its tasks as a `for` would.
            goes_round = bool(loops) or classify.package(stack[-2:][0]) == "asyncio"
            return Sign(goes_round and LoopEnd.ON_A_CONDITION not in loops and self._has_run)
        if moved and set(loops) == {LoopEnd.WITH_ITS_ITEMS}:
            return Sign.SURE
        if self._computes(stack):
            return Sign.LIKELY
        if loops:
            return Sign(loops[0] is not LoopEnd.ON_A_CONDITION)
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
        # Such a wait may spin, or wake all the time.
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

    def _loops(self, stack: Stack) -> list[LoopEnd]:
        """Gives those of the job's own code within the training loop, the innermost first."""
        first_step, found = self._process.first_step, list[LoopEnd]()
        stepping = [*self._stepping, *(first_step.loop if first_step else ())]
        for frame in (each for each in stack[::-1] if classify.origin(each) in _OWN):
            beside = (f for f in stepping if classify.function_of(f) == classify.function_of(frame))
            of_the_steps = {first for each in beside for first, _ in self._endings_around(each)}
            if classify.is_anonymous(frame):
                found.append(LoopEnd.WITH_ITS_ITEMS)
            for first, ends in self._endings_around(frame):
                if first in of_the_steps:
                    return found
                if first == frame.line and ends is not LoopEnd.WITH_ITS_ITEMS:
                    found.clear()  # All within only tests its condition.
                found.append(ends)
        return found

    def _read_the_loops(self, frame: Frame) -> list[tuple[int, LoopEnd]]:
        return self._samples.frames.outline(frame.file).endings_around(frame.line)

    def _by_the_counters(self) -> list[ProgressSign]:
        process, stack, now = self._process, self._stack, perf_counter()
        seconds, self._counted_at = now - self._counted_at, now
        children = processes.descendants(process.pid)[:_MOST_DESCENDANTS]
        counts = {pid: processes.process_counters(pid) for pid in (process.pid, *children)}
        counts[0] = processes.thread_counters(process.pid, process.thread)
        earlier, self._counts = self._counts, counts
        added = {pid: each.since(earlier.get(pid, each)) for pid, each in counts.items()}
        own = added.pop(0)
        self._has_run, self._runs = own.cpu_ns > 0, own.runs(seconds)
        paused_at = time.time() - now + process.ticked_at if process.ticked_at else 0
        self.new_children = [pid for pid in children if _started(pid) > paused_at - _TICK_S]
        grown = [pid for pid in added if self._has_grown(pid, counts[pid].resident_bytes)]
        if not stack or self._polls(stack):
            return []
        is_bounded = set(self._loops(stack)) <= {LoopEnd.WITH_ITS_ITEMS}
        if _moves_bulk(own, _BULK) or own.pages_fetched:
            saves = own.stored_bytes > 0 or Purpose.CHECKPOINT in classify.purposes(stack)
            return [
                ProgressSign(Sign.SURE if is_bounded else Sign.LIKELY, SAVING if saves else BUSY)
            ]
        if self._starts_workers(stack):
            return [ProgressSign(Sign.LIKELY, STARTING_WORKERS)]
        if not is_bounded or classify.wakes_as_it_waits(stack):
            return []
        if any(each.stored_bytes > _BULK_OF_OTHERS for each in added.values()):
            return [ProgressSign(Sign.SURE, SAVING)]
        added[process.pid] = added[process.pid].since(own)
        may_help = ([process.pid] if classify.is_a_wait(stack) else []) + self.new_children
        if classify.activity(stack) in (Activity.COMPILATION, Activity.LOADER):
            may_help += children
        helps = any(added[pid].runs(seconds) and self._may_work(pid) for pid in may_help)
        moves = any(_moves_bulk(each, _BULK_OF_OTHERS) for each in added.values())
        if not process.ticked_at:  # Any start-up may take `hang_s`, so only a sure sign adds to it.
            waits = self._waits_for_others(stack) or classify.may_wait_for_ranks(stack)
            computes = (
                self._runs and self._samples.lately[-1].state != ThreadState.BLOCKED and not waits
            )
            return [ProgressSign(Sign.SURE)] if computes or helps or moves or grown else []
        return [ProgressSign(Sign(helps or moves or bool(grown)))]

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


_SHORTEST_S, _WITH_NO_PACE_S = 3.0, 10.0
_STEPS, _PAUSES = 3, 2
_NOTED_FROM_S = 1.0
# After such a gap between two looks, the monitor was suspended itself, and likely with the job.
_NOT_LOOKING_S = 6.0
_MOST_PLACES = 2000
_BY_THE_KERNELS_STATE = {"T": SUSPENDED, "t": DEBUGGING}


class Health:
    """Why a process takes no step. It is stalled if it has no reason, and shows no progress."""

    def __init__(self, process: JobProcess, samples: ProcessSampler) -> None:
        self._process, self._samples = process, samples
        self.progress = Progress(process, samples)
        # The last sure sign of progress, the last of any kind, and the last in the model.
        self._began = self._moved_at = self._stirred_at = self._polled_at = perf_counter()
        self._in_model_at = float("-inf")
        self._ticked_at, self._marks, self._work = 0.0, (0.0, 0.0), NO_WORK
        # The longest standstill that each stack has come out of, and those of the present pause.
        self._pauses_s: dict[int, float] = {}
        self._places: set[int] = set()
        self._longest_still_s = 0.0
        # True from the usual limit on, and `stalled` only where nothing explains that.
        self.overdue = self.stalled = False
        self.pause: str | None = None
        # The evidence of a stall has shown a wait for a lock.
        self.waits_for_a_lock = False
        self._limit_s = _WITH_NO_PACE_S
        # In a pause, such as an evaluation, that other roles may be waiting out.
        self.runs_the_model = False

    @property
    def quiet_s(self) -> float:
        return perf_counter() - (self._process.ticked_at or self._began)

    @property
    def still_s(self) -> float:
        return perf_counter() - max(self._process.ticked_at, self._stirred_at)

    @property
    def limit_s(self) -> float:
        """Returns how long after the last step the process counts as stalled."""
        return self.quiet_s - self.still_s + self._limit_s

    def poll(self, longest_step_s: float | None, hang_s: float) -> None:
        now, stack, ticked_at = perf_counter(), self._samples.last_stack, self._process.ticked_at
        if ticked_at != self._ticked_at:
            self._learn(ticked_at)
        if now - self._polled_at > _NOT_LOOKING_S and not self.stalled:
            self._moved_at = self._stirred_at = now
        self._polled_at, usual_s = now, _WITH_NO_PACE_S
        if longest_step_s is not None:
            usual_s = max(_SHORTEST_S, _STEPS * longest_step_s)
        person = self._awaited_person(stack) if self.quiet_s > _NOTED_FROM_S else None
        if person is None and self.quiet_s > max(_NOTED_FROM_S, usual_s / 3):
            self._follow_the_work(hang_s)
            if len(self._places) < _MOST_PLACES:
                self._places.add(hash(stack))
        elif person is not None:
            # The others may hang on a rank that is suspended alone, and its evidence tells that.
            self._stirred_at, self._moved_at = now, self._moved_at if person == SUSPENDED else now
        known_s = max((self._pauses_s.get(place, 0) for place in self._places), default=0)
        self._limit_s = max(usual_s, _PAUSES * known_s + (_SHORTEST_S if known_s else 0.0))
        if not ticked_at and not self.waits_for_a_lock:  # A start-up has no pace to go by.
            self._limit_s = max(self._limit_s, hang_s - (self._stirred_at - self._moved_at))
        self.runs_the_model = now - self._in_model_at < min(usual_s, self.quiet_s)
        self.overdue = min(self.quiet_s, now - self._moved_at) > usual_s
        self.stalled = self.overdue and self.still_s > self._limit_s
        self.pause = person or (None if self.stalled else self._other_pause(stack, usual_s))

    def _awaited_person(self, stack: Stack) -> str | None:
        # To stop a job that hangs does not end its hang.
        process, state = self._process, processes.state(self._process.thread)
        if state in _BY_THE_KERNELS_STATE:
            return None if self.stalled else _BY_THE_KERNELS_STATE[state]
        if classify.is_in_a_debugger(stack):
            return DEBUGGING
        if classify.is_idle(stack):
            return IDLE
        if state != "S" or classify.activity(stack) is Activity.LOADER:
            return None
        if not stack:  # Python's own prompt has no frame.
            is_at_the_prompt = self._samples.count and process.hello.is_interactive
            return IDLE if is_at_the_prompt else None
        prompts = classify.prompts(stack, self._samples.frames.text(stack[-1]))
        reads = prompts or blocking.reads_standard_input(process.pid, process.thread)
        return WAITING_FOR_INPUT if reads else None

    def _follow_the_work(self, hang_s: float) -> None:
        now, words = perf_counter(), self._process.words
        work = self.progress.look(is_stalled=self.stalled)
        marks, self._marks = self._marks, (words[Word.BATCH_AT], words[Word.WORK_AT])
        if marks != self._marks and not work.is_the_models:
            work = ProgressSign(Sign.SURE)
        if work.sign is Sign.SURE or (
            work.sign and min(self.quiet_s, now - self._moved_at) < hang_s
        ):
            self._longest_still_s = max(self._longest_still_s, self.still_s)
            self._work, self._stirred_at = work, now
            self._moved_at = now if work.sign is Sign.SURE else self._moved_at
            self._in_model_at = now if work.is_the_models else self._in_model_at

    def _other_pause(self, stack: Stack, usual_s: float) -> str | None:
        if self.quiet_s <= usual_s:
            return None
        if self._process.ticked_at:
            return self._work.pause if self.still_s <= usual_s else BUSY
        if self.still_s <= usual_s:
            return STARTING_WORKERS if self._work.pause == STARTING_WORKERS else None
        # On a device, the first collective also sets up the links, which may take minutes. A job
        # may use one until its optimizer shows otherwise.
        facts = self._process.facts
        is_on_the_cpu = facts.device == "CPU" and facts.has_an_optimizer
        is_for_ranks = is_on_the_cpu and classify.may_wait_for_ranks(stack)
        return WAITING if is_for_ranks and self._process.context.identity.world_size > 1 else None

    def _learn(self, ticked_at: float) -> None:
        still_s = ticked_at - max(self._ticked_at or ticked_at, self._stirred_at)
        if len(self._pauses_s) > _MOST_PLACES:
            self._pauses_s.clear()
        longest_s = max(still_s, self._longest_still_s) if self._ticked_at else 0
        for place in self._places:
            self._pauses_s[place] = max(self._pauses_s.get(place, 0), longest_s)
        self._ticked_at, self._places, self._longest_still_s = ticked_at, set(), 0.0
        self._work, self.waits_for_a_lock = NO_WORK, False
        self.progress.begin()


def save_cann_errors(process: JobProcess, writer: ControlWriter) -> None:
    """Keeps what CANN has logged of a process, since that log stays on the node.

    An earlier process may have had the same id, as in a container.
    """
    if process.facts.device != "NPU":
        return
    folder, since = Path(process.hello.launch.cwd, process.hello.cann_logs), process.hello.started
    try:
        paths = sorted(folder.glob(f"*/plog/plog-{process.pid}_*.log"))
        recent = [path for path in paths if path.is_file() and path.stat().st_mtime >= since]
        lines = [line for path in recent for line in cann_log.telling_lines(path)]
    except OSError as error:
        process.event_log.warn(f"CANN's log cannot be read: {error}", loud=False)
        return
    if lines := [
        each._replace(text=redacted(each.text)) for each in lines if each.time >= since - 1
    ]:
        kept = cann_log.KeptLines(cann_log.VERSION, lines)
        writer.publish_evidence(cann_log.KEPT, encode_document(kept))


# Saves where a rank stands as soon as it is overdue, long before a time-out ends the job.


# A dump of 20,000 records, as torchtitan keeps, takes most of a second on an idle machine.
_RECORDER_ANSWERS_WITHIN_S = 5.0
_LAST_ENTRIES, _LONGEST_EXCEPTION, _MOST_CHILDREN = 200, 250, 4


class StallEvidence:
    def __init__(
        self, process: JobProcess, samples: ProcessSampler, writer: ControlWriter, health: Health
    ) -> None:
        self._process, self._samples, self._writer, self._health = process, samples, writer, health
        self._begun: tuple[float, float] | None = None
        self._saved_after: float | None = None
        self._was_stalled = False
        self._has_a_stack_after: float | None = None
        self._saving: threading.Thread | None = None
        self.also_save: Callable[[requests.ThreadStacks], None] = lambda now: None

    @property
    def is_saved(self) -> bool:
        """Tells whether the evidence is saved for the pause that the rank is in."""
        return self._saved_after == self._process.ticked_at

    def poll(self) -> None:
        """Saves the evidence again each time that the stall has doubled, since other ranks may have
        moved on.
        """
        ticked_at, quiet_s = self._process.ticked_at, self._health.quiet_s
        if not self._health.overdue:  # It may stall later in this pause, and somewhere else.
            self._begun = self._saved_after = self._has_a_stack_after = None
        begun = self._begun
        is_new = begun is None or begun[0] != ticked_at or quiet_s > 2 * begun[1]
        is_new |= self._health.stalled and not self._was_stalled
        if self._health.overdue and is_new and not (self._saving and self._saving.is_alive()):
            self._begun, self._was_stalled = (ticked_at, quiet_s), self._health.stalled
            self._saving = start_thread(lambda: self._save(ticked_at), self._warn)

    def _save(self, ticked_at: float) -> None:
        process, step, began = self._process, self._process.step, time.time()
        try:
            now = requests.read_thread_stacks(process, self._samples)
            if process.ticked_at != ticked_at or process.has_ended:
                return
            frames = shortened_stack(now.found.training)
            if frames:
                self._has_a_stack_after = ticked_at
            elif self._has_a_stack_after == ticked_at:
                return  # A kill has likely cut this reading short, and the earlier one still holds.
            line = redacted(self._samples.frames.text(frames[-1]).strip()) if frames else ""
            stall = Stall(trouble.VERSION, began, step, frames, line, now.found.peer)
            stall.handling = shortened(redacted(now.found.handling), _LONGEST_EXCEPTION)
            stall.frozen, workers = now.holds_the_gil or now.is_suspended, self._samples.workers
            if classify.activity(tuple(frames)) is classify.Activity.LOADER:
                stall.workers = workers.stacks(workers.living())
            stall.target = blocking.follow_wait(process.pid, self._samples.last_target)
            stall.on_behalf_of = redacted(now.found.on_behalf_of)
            stall.threads = [shortened_stack(each) for each in _others(now.found)[:_MOST_CHILDREN]]
            self._tell_the_health(stall, now.found)
            self._writer.publish_evidence(trouble.STALL, encode_document(stall))
            self.also_save(now)
            save_cann_errors(process, self._writer)
            if not stall.frozen and process.context.identity.world_size > 1:
                self._save_collectives(step)
        finally:
            self._saved_after = ticked_at
            process.on_news()

    def _tell_the_health(self, stall: Stall, found: messages.Threads) -> None:
        # Another thread or a child may do the work that the training thread waits for.
        progress = self._health.progress
        running = (pid for pid in progress.new_children if processes.state(pid) == "R")
        unread = [] if stall.workers else list(filter(_runs_python, running))[:_MOST_CHILDREN]
        children = [*stall.workers, *self._samples.workers.stacks(unread)]
        progress.stacks_elsewhere = {each.pid: [tuple(each.frames)] for each in children} | {
            self._process.pid: _others(found)
        }
        fetching = [each for each in stall.workers if classify.fetches(tuple(each.frames))]
        targets = [stall.target, *(each.target for each in fetching)]
        is_named = any(target is not None and target[0] == "lock" for target in targets)
        self._health.waits_for_a_lock = is_named or any(w.is_alone_after_a_fork for w in fetching)

    def _save_collectives(self, step: int) -> None:
        """Saves the collectives in the form of torch's own dumps."""
        found: messages.RecordedCollectives | None = self._process.call(
            messages.RecordedCollectives | None,
            _RECORDER_ANSWERS_WITHIN_S,
            messages.ReadCollectives,
        )
        if found is not None:
            dumps = list(map(json.loads, found.dumps))
            # HCCL has names of its own for the groups.
            groups = {n: g for each in dumps for n, g in (each.get("pg_config") or {}).items()}
            groups |= {name: {"ranks": json.dumps(r)} for name, r in found.groups.items()}
            dump = {
                "version": trouble.VERSION,
                "step": step,
                "pg_config": groups,
                "entries": telling_entries(_joined(dumps)),
            }
            self._writer.publish_evidence(trouble.COLLECTIVES, encode_document(dump))

    def _warn(self, why: str) -> None:
        self._process.event_log.warn(f"some evidence of a stall is missing: {why}", loud=False)


def _others(found: messages.Threads) -> list[classify.Stack]:
    stacks = (tuple(thread.frames) for thread in found.threads if not thread.training)
    return list(filter(role_samples.may_serve_the_job, stacks))


def _runs_python(pid: int) -> bool:
    with suppress(OSError):
        return identity.runs_python(pid)
    return False


def _joined(dumps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # An entry that a later dump has again, with its stack, keeps its place.
    entries = (entry for dump in dumps for entry in dump.get("entries", []))
    return list({(e["process_group"][0], e["record_id"]): e for e in entries}.values())


def telling_entries(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the last ones, the unfinished ones, each group's last, and those that end a batch."""
    last = {(e["process_group"][0], e.get("is_p2p")): index for index, e in enumerate(entries)}
    kept = {*last.values(), *range(len(entries))[-_LAST_ENTRIES:]}
    kept |= {n for n, e in enumerate(entries) if e["profiling_name"].endswith("coalesced")}
    return [e for index, e in enumerate(entries) if index in kept or not e.get("retired")]
