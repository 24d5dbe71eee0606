"""The samples of one process: from outside where that works, and otherwise from its own thread."""

import json
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import msgspec

from stepscope import classify
from stepscope.classify import Purpose
from stepscope.errors import StepscopeError, describe
from stepscope.monitor.process import JobProcess
from stepscope.monitor.stacks import role_samples
from stepscope.monitor.stacks.readers import StackReader
from stepscope.monitor.stacks.source import CallSite, Frames
from stepscope.procfs import blocking, processes, resources
from stepscope.procfs.blocking import OWN_LOCK, Target
from stepscope.procfs.processes import process_start
from stepscope.procfs.resources import ReopenedFiles
from stepscope.protocol import messages, notes
from stepscope.protocol.shared_memory import GilLayout, Word
from stepscope.store.role_log import RoleSample
from stepscope.store.run_log import COLLECTING, Stack
from stepscope.store.samples import MISSES_SHORT_CALLS, ThreadState
from stepscope.store.trouble import WorkerStack, shortened_stack
from stepscope.util.guard import Backoff


class Workers:
    """The DataLoader workers of one process, as they have made themselves known."""

    def __init__(self, folder: str, frames: Frames) -> None:
        self._folder, self._frames = folder, frames

    def living(self) -> list[int]:
        """Lists the living workers, and clears away the files of those that have ended."""
        pids = []
        with suppress(OSError):
            for pid in map(int, filter(str.isdecimal, os.listdir(self._folder))):
                if process_start(pid) is None:
                    Path(self._folder, str(pid)).unlink(missing_ok=True)
                else:
                    pids.append(pid)
        return sorted(pids)

    def request_ptrace_permission(self) -> None:
        """Yama has turned us away from their parent, so each of them must let us in too."""
        link = Path(self._folder, notes.MONITOR)
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(str(os.getpid()))

    def reader(self, pid: int) -> StackReader:
        gil = None
        with suppress(ValueError, TypeError):  # It has none, or is just writing it.
            gil = GilLayout(*json.loads(Path(self._folder, str(pid)).read_text()))
        return StackReader(pid, gil, self._frames)

    def stacks(self, pids: list[int]) -> list[WorkerStack]:
        """Reads the stacks of those that can be read. They may also be other children."""
        found = []
        for pid in pids:
            with suppress(OSError, StepscopeError), closing(self.reader(pid)) as outside:
                if (calls := outside.calls(pid)) is not None:
                    target, stack = outside.activity(pid).target, outside.stack(calls[pid])
                    # The thread that hands batches over frees no lock of the user's.
                    others = [c for t, c in calls.items() if t != pid and c and not _feeds(c)]
                    is_alone = target == OWN_LOCK and not others and processes.is_a_fork(pid)
                    awaited = blocking.follow_wait(pid, outside.awaited(target, pid, calls))
                    found.append(WorkerStack(pid, shortened_stack(stack), awaited, is_alone))
        return found


def _feeds(calls: list[CallSite]) -> bool:
    return any(call.file.endswith("multiprocessing/queues.py") for call in calls)


PERIOD_S = 0.1
# As a step overruns, it is sampled this often at first, and less as it drags on.
_OVERRUN_PERIOD_S = 0.02
_MOST_WAITING, _MOST_LOOKS = 50_000, 2000
# A reader knows code by its address, and an import's is soon another's.
NEW_READER_EVERY_S = 120.0
# To begin to read a process costs as much as dozens of samples.
_SAMPLES_OF_A_WORKER = 50
_MOST_UNREAD = 3
# Native code may begin to run Python on a thread that no sample has met.
_REPEATS_FOR_S = 2.0
FORBIDDEN = "this system does not let the monitor read the job's memory"
_UNREADABLE = "they cannot be read from outside, perhaps for a path or a name that is not ASCII"
# The kernel gives the start of a process in these.
_TICK_S = 0.01
_IN_A_MODEL = ("forward", "_call_impl")


class StackSample(NamedTuple):
    us: int
    # None before the first step has ended.
    step: int | None
    state: int
    stack: Stack = ()
    # Of the thread for whose GIL it waits.
    holder: Stack | None = None
    target: Target | None = None


@dataclass
class _Asked:
    answer: "Future[Any]"
    sample: StackSample


class _Asleep(NamedTuple):
    sample: StackSample
    look: RoleSample
    threads: tuple[int, ...]
    time_on_a_core: bytes
    until: float


def _time_on_a_core(pid: int, threads: tuple[int, ...]) -> bytes | None:
    """Returns a mark that stays the same for as long as none of those threads runs."""
    with suppress(OSError):
        files = (f"/proc/{pid}/task/{thread}/schedstat" for thread in threads)
        return found if (found := b"".join(map(_read, files)))[:2] != b"0 " else None
    return None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(100)


class ProcessSampler:
    def __init__(self, process: JobProcess, frames: Frames, on_change: Callable[[], None]) -> None:
        self._process, self.frames, self._on_change = process, frames, on_change
        self.workers = Workers(process.workers_folder, frames)
        self.unsummed: deque[StackSample] = deque(maxlen=_MOST_WAITING)
        self.of_workers: deque[StackSample] = deque(maxlen=_MOST_WAITING)
        # Workers are counted as they are sampled, since they may end before the samples are summed.
        self.most_workers = 0
        self.looks: deque[RoleSample] = deque(maxlen=_MOST_LOOKS)
        self.last_look: RoleSample | None = None
        self.last_stack: Stack = ()
        self.lately: deque[StackSample] = deque(maxlen=16)
        self.last_target: Target | None = None
        self.count = 0
        self.started: float | None = None
        self.caveat: str | None = None
        self.saw_a_model_run = False
        self.saves_to: str | None = None
        self.batches_before_a_step = 0
        self.reopened, self.reopened_in_workers = ReopenedFiles(), ReopenedFiles()
        # The watch sets these.
        self.on_sample: Callable[[StackSample], None] = lambda sample: None
        self.overrun_after_s = float("inf")
        self.wants_workers = self.has_roles = False
        self.is_on = self.is_closed = False
        self.due_at = self._slot_began = self._slot_ends = 0.0
        self._outside: StackReader | None = None
        self._worker: StackReader | None = None
        self._renew_at, self._worker_samples, self._unsampled_us = 0.0, 0, 0
        self._has_stepped = self._has_asked_for_leave = False
        self._backoff = Backoff()
        self._unread, self._why_inside, self._inside_share = 0, _UNREADABLE, 0.0
        self._asked: _Asked | None = None
        self._asleep: _Asleep | None = None
        self._threads: tuple[int, ...] = ()

    # On any thread.

    @property
    def ticked_at(self) -> float:
        return self._process.ticked_at

    @property
    def is_one_of_many(self) -> bool:
        return self._process.is_one_of_many

    def start(self) -> None:
        if not self.is_on and not self.is_closed:
            self.started = self.started or time.time()
            self.due_at = self._slot_began = self._slot_ends = monotonic()
            self.is_on = True
            self._on_change()

    def stop(self) -> None:
        self.is_on = False
        self._on_change()

    def close(self) -> None:
        self.is_closed = True
        self.stop()

    def give_up(self, why: str) -> None:
        self.caveat = f"sampling has stopped: {why}"
        self.close()

    def new_reader(self) -> StackReader:
        try:
            return StackReader(self._process.pid, self._process.hello.gil, self.frames)
        except PermissionError:
            # Only now, since a process has one such grant, and MPI libraries use it too.
            if not self._has_asked_for_leave:
                self._has_asked_for_leave = True
                self._process.send(messages.AllowReading(os.getpid()))
                self.workers.request_ptrace_permission()
            raise StepscopeError(FORBIDDEN) from None

    # On the sampler's thread.

    def take(self, period_s: float, ranks: int) -> None:
        """Takes one sample. Time is cut into slots, with a sample at a random moment in each."""
        process, now = self._process, monotonic()
        # The last slot may not have begun yet, and with roles the next is chosen by the clock.
        began, self._slot_began = self._slot_began, max(self._slot_began, self._slot_ends, now)
        if process.connection is not None and not process.has_ended:
            step = process.step if process.ticked_at else None
            self._sample(
                StackSample(int(1e6 * (self._slot_began - began)), step, ThreadState.UNKNOWN)
            )
            self._sample_a_worker(int(1e6 * (self._slot_began - began)))
        if self.has_roles:
            self.due_at = self._slot_ends = monotonic() + role_samples.until_the_next_moment_s(
                period_s
            )
            return
        if (overrun_s := perf_counter() - process.ticked_at - self.overrun_after_s) > 0:
            period_s = min(period_s, max(_OVERRUN_PERIOD_S * ranks, overrun_s / 20))
        self._slot_ends = self._slot_began + period_s
        self.due_at = self._slot_began + random.random() * period_s

    def close_readers(self) -> None:
        self._close_the_reader()
        self._close_the_workers_reader()

    def _close_the_reader(self) -> None:
        outside, self._outside = self._outside, None
        if outside is not None:
            outside.close()

    def _close_the_workers_reader(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def _sample(self, sample: StackSample) -> None:
        self._collect_the_answer()
        if self.has_roles and self._repeat_if_asleep(sample):
            return
        sample, self._unsampled_us = sample._replace(us=sample.us + self._unsampled_us), 0
        if self._waits_for_a_reader(sample):
            self._unsampled_us = sample.us
            return
        sample, is_whole = self._from_outside(sample)
        self._inside_share += (int(not is_whole) - self._inside_share) / 20
        if self._inside_share > 0.3:
            self.caveat = (
                f"the job samples its own stacks, since {self._why_inside}. So "
                f"{MISSES_SHORT_CALLS}, and there are none while native code holds the GIL"
            )
        elif self._inside_share < 0.1:
            self.caveat = None
        if is_whole:
            self._keep(sample)
        elif self._asked is None:
            is_starting = sample.step is None
            self._asked = _Asked(self._process.ask(messages.ReadThreads, not is_starting), sample)
        else:  # The one sample that the job owes stands for this one too.
            owed = self._asked.sample
            self._asked.sample = owed._replace(us=owed.us + sample.us)

    def _repeat_if_asleep(self, sample: StackSample) -> bool:
        # Most processes of a job with roles are waiting, and that is far cheaper to find out.
        if (asleep := self._asleep) is None or monotonic() > asleep.until:
            return False
        if _time_on_a_core(self._process.pid, asleep.threads) != asleep.time_on_a_core:
            return False
        self._keep(asleep.sample._replace(us=sample.us))
        self.looks.append(asleep.look._replace(time=time.time()))
        return True

    def _waits_for_a_reader(self, sample: StackSample) -> bool:
        if not self._backoff.due:
            return False
        is_first_step = sample.step is not None and not self._has_stepped
        self._has_stepped |= is_first_step
        if is_first_step or monotonic() > self._renew_at:
            self._renew_at = monotonic() + NEW_READER_EVERY_S
            self._close_the_reader()
        try:
            self._outside = self._outside or self.new_reader()
            return not self._outside.is_ready()
        except (OSError, StepscopeError) as error:
            self._cannot_read(error)
            return False

    def _cannot_read(self, error: Exception) -> None:
        self._close_the_reader()
        self._why_inside = describe(error)
        self._backoff.failed()

    def _from_outside(self, sample: StackSample) -> tuple[StackSample, bool]:
        """Samples from outside, and also returns whether the sample has a stack."""
        process, outside = self._process, self._outside
        if outside is None or not self._backoff.due:
            return sample, False
        thread = process.thread
        if not os.access(f"/proc/{process.pid}/task/{thread}", os.F_OK):
            thread = process.pid
        self._asleep, threads = None, self._threads
        before = _time_on_a_core(process.pid, threads) if self.has_roles else None
        try:
            state, holder, target = outside.activity(thread)
            collects = process.words[Word.COLLECTING] and state is not ThreadState.NATIVE
            sample = sample._replace(state=COLLECTING if collects else int(state))
            # In a pool of native threads, one that is idle has no Python stack.
            calls = outside.calls(process.pid if self.has_roles else thread)
        except (OSError, StepscopeError) as error:
            self._cannot_read(error)
            return sample, False
        if calls is None:
            self._unread, self._why_inside = self._unread + 1, _UNREADABLE
            if self._unread >= _MOST_UNREAD:
                self._backoff.failed()
            return sample, False
        self._unread = 0
        self._backoff.succeeded()
        if sample.step is not None:  # The reader may have taken long, and the stack is of now.
            sample = sample._replace(step=process.step)
        else:
            self._look_for_a_model([call.name for its in calls.values() for call in its])
        held_by = None
        if state is ThreadState.WAITING_FOR_GIL and holder is not None and calls.get(holder):
            held_by = outside.stack(calls[holder])
        is_ours = held_by is not None and held_by[0].module.startswith("stepscope.")
        thread = thread if calls.get(thread) or process.pid not in calls else process.pid
        stack = outside.stack(calls[thread])
        sample = sample._replace(stack=stack, target=outside.awaited(target, thread, calls))
        if sample.step is not None:
            self.reopened.look(process.pid, stack)
        if (
            state is ThreadState.BLOCKED
            and sample.target is None
            and self._workers_are_starting(stack)
        ):
            sample = sample._replace(target=blocking.STARTING_WORKERS)
        if state is ThreadState.BLOCKED and self._sleeps_for_the_device(stack, target):
            sample = sample._replace(state=int(ThreadState.NATIVE))
        if self.has_roles or sample.step is None:
            self._threads = tuple(calls)
            others = (
                role_samples.ThreadSnapshot(its, outside.activity(other).state)
                for other in calls
                if other != thread
                and role_samples.may_serve_the_job(its := outside.stack(calls[other]))
            )
            look = self._look(role_samples.ThreadSnapshot(stack, state), others)
            if before and state is ThreadState.BLOCKED and threads == self._threads:
                self._asleep = _Asleep(sample, look, threads, before, monotonic() + _REPEATS_FOR_S)
        if Purpose.CHECKPOINT in classify.purposes(stack):
            with suppress(OSError):
                self.saves_to = resources.folder_being_written(process.pid) or self.saves_to
        return sample._replace(holder=None if is_ours else held_by), True

    def _workers_are_starting(self, stack: Stack) -> bool:
        # A worker makes itself known once it has imported everything.
        if not any(frame.function.endswith("._try_get_data") for frame in stack):
            return False
        process, known = self._process, self.workers.living()
        last_batch_at = time.time() - perf_counter() + process.words[Word.BATCH_AT]
        with suppress(OSError):
            since = max([last_batch_at, *map(processes.started, known)]) - _TICK_S
            unknown = set(processes.children(process.pid)) - set(known)
            return any(processes.started(pid) > since for pid in unknown)
        return False

    def _sleeps_for_the_device(self, stack: Stack, target: Target | None) -> bool:
        # Such a wait counts as time in an operator, just as one that spins does.
        if not stack or self._process.facts.device in (None, "CPU"):
            return False
        line = self.frames.text(stack[-1])
        if target is blocking.TIMER:  # A driver may poll.
            return bool(line) and classify.may_poll_the_device(stack, line)
        is_unnamed = target is None or target is blocking.OWN_LOCK
        return target is blocking.DRIVER or (is_unnamed and classify.reads_values(stack, line))

    def _collect_the_answer(self) -> None:
        if (asked := self._asked) is None or not asked.answer.done():
            return
        self._asked = None
        with suppress(StepscopeError):
            found: messages.Threads = msgspec.convert(asked.answer.result(), messages.Threads)
            self._look_for_a_model([f.function for thread in found.threads for f in thread.frames])
            self._keep(asked.sample._replace(stack=tuple(found.training)))
            if self.has_roles:
                others = (each.frames for each in found.threads if not each.training)
                main = role_samples.ThreadSnapshot(tuple(found.training), asked.sample.state)
                self._look(
                    main,
                    (
                        role_samples.ThreadSnapshot(tuple(its), ThreadState.UNKNOWN)
                        for its in others
                    ),
                )

    def _look(
        self, main: role_samples.ThreadSnapshot, others: Iterable[role_samples.ThreadSnapshot]
    ) -> RoleSample:
        now, ticked_at = time.time(), self._process.ticked_at
        began = now - max(perf_counter() - ticked_at, 0) if ticked_at else None
        found = role_samples.at_work(main, others, self.frames, takes_steps=began is not None)
        self.looks.append(look := RoleSample(now, *found, began))
        self.last_look = look
        return look

    def _look_for_a_model(self, functions: list[str]) -> None:
        self.saw_a_model_run = any(name.rpartition(".")[2] in _IN_A_MODEL for name in functions)

    def _keep(self, sample: StackSample) -> None:
        if sample.stack == self.last_stack:
            sample = sample._replace(stack=self.last_stack)
        self.lately.append(sample)
        self.last_stack, self.count = sample.stack, self.count + 1
        self.last_target = sample.target
        self.unsummed.append(sample)
        self.on_sample(sample)

    def _sample_a_worker(self, us: int) -> None:
        # Workers are alike, so one at a time stands for all.
        if not self.wants_workers or self._worker_samples >= _SAMPLES_OF_A_WORKER:
            self._close_the_workers_reader()
        if not self.wants_workers or self._backoff.failures:
            return
        try:
            if self._worker is None and (pids := self.workers.living()):
                self._worker = self.workers.reader(random.choice(pids))
                self._worker_samples, self.most_workers = 0, max(self.most_workers, len(pids))
            self._worker_samples += 1
            worker = self._worker
            if worker is not None and worker.is_ready() and (calls := worker.calls(worker.pid)):
                (state, _, target), stack = (
                    worker.activity(worker.pid),
                    worker.stack(calls[worker.pid]),
                )
                self.reopened_in_workers.look(worker.pid, stack)
                target = worker.awaited(target, worker.pid, calls)
                self.of_workers.append(StackSample(us, None, int(state), stack, None, target))
        except (OSError, StepscopeError):
            self._close_the_workers_reader()
