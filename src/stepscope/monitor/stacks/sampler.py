"""The thread that samples the training thread of every rank, all through the run, at a low rate."""

import os
import random
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from time import monotonic, perf_counter, sleep, thread_time

from stepscope.errors import StepscopeError
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import EARLY_S, JobProcess
from stepscope.monitor.stacks.readers import StackReader
from stepscope.monitor.stacks.samples import PERIOD_S, ProcessSampler, Workers
from stepscope.monitor.stacks.source import Frames
from stepscope.protocol.notes import FROM_INSIDE
from stepscope.store.run_log import Stack
from stepscope.store.samples import JOURNAL_PERIOD_S, Frame, Journal, Process, SampledThread
from stepscope.util.guard import guarded

# The period grows so that all ranks together take at most this share of a core.
_MOST_CPU, _MORE_WHEN_ALONE, _MOST_CPU_OF_FEW = 0.0017, 0.019, 0.008
# So that there is an answer soon, it takes more for a while after the first step. In a job with
# roles, the samples are all that tells what most of its processes do.
_MOST_CPU_OF_RANKS_EARLY, _MOST_CPU_EARLY = 0.007, 0.06
# With Austin and the wake-ups, a sample costs about this many times what we can measure of it.
WITH_AUSTIN = 2.5
_USUAL_COST_S = 0.0004


class SamplerThread:
    def __init__(self) -> None:
        self._all: list[ProcessSampler] = []
        self._frames: dict[str, Frames] = {}
        self._changed = threading.Event()
        self._cost_s, self._first_step_at = _USUAL_COST_S, 0.0
        self._began = perf_counter()
        # Of one look at all those that have no agent.
        self.cost_of_outsiders_s = 0.0
        start_thread(self._run, lambda why: None)

    def add(self, process: JobProcess) -> ProcessSampler:
        """Adds a process, on any thread. Ranks run the same code, so they share its frames."""
        cwd, has_class_names = process.hello.launch.cwd, sys.version_info >= (3, 11)
        self._frames = {c: f for c, f in self._frames.items() if self._is_in_use(f)}
        frames = self._frames.setdefault(
            cwd, Frames(Path("/"), Path(cwd), has_class_names=has_class_names)
        )
        if process.hello.script is not None:
            frames.modules[process.hello.script] = "__main__"
        self._all.append(samples := ProcessSampler(process, frames, self._changed.set))
        return samples

    def wait_for_its_readers(self, seconds: float) -> None:
        """Waits for the stack readers to end.

        They would end with us anyway, but a container's first process may never reap them.
        """
        deadline = monotonic() + seconds
        while self._all and monotonic() < deadline:
            sleep(0.005)

    def _is_in_use(self, frames: Frames) -> bool:
        return any(samples.frames is frames for samples in list(self._all))

    def _run(self) -> None:
        while True:
            self._changed.clear()
            for samples in [each for each in list(self._all) if not each.is_on]:
                samples.close_readers()
                if samples.is_closed:
                    self._all.remove(samples)
            active = [each for each in list(self._all) if each.is_on]
            if (first := min(active, key=lambda each: each.due_at, default=None)) is None:
                self._changed.wait()
            elif not self._changed.wait(max(first.due_at - monotonic(), 0)):
                self._sample(first, len(active))

    def period_with_roles_s(self) -> float:
        """Returns the time between samples in a job with roles, on any thread.

        All processes of such a job are looked at in the same moments.
        """
        is_early = perf_counter() < (self._first_step_at or self._began) + EARLY_S
        active = [each for each in list(self._all) if each.is_on]
        cost_s = len(active) * self._cost_s + self.cost_of_outsiders_s
        most_cpu = _MOST_CPU if any(each.is_one_of_many for each in active) else _MOST_CPU_OF_FEW
        return max(PERIOD_S, cost_s / (_MOST_CPU_EARLY if is_early else most_cpu))

    def _sample(self, samples: ProcessSampler, ranks: int) -> None:
        began = thread_time()
        self._first_step_at = self._first_step_at or samples.ticked_at
        # A rank that is alone may take as much as the whole monitor may with many.
        most_cpu = _MOST_CPU + _MORE_WHEN_ALONE / ranks**2
        if perf_counter() < (self._first_step_at or self._began) + EARLY_S:
            most_cpu = max(most_cpu, _MOST_CPU_OF_RANKS_EARLY)
        period_s = max(PERIOD_S, ranks * self._cost_s / most_cpu)
        with guarded(samples.give_up):
            samples.take(self.period_with_roles_s() if samples.has_roles else period_s, ranks)
        # Bounded, since the first sight of a stack costs far more than later ones.
        cost_s = WITH_AUSTIN * (thread_time() - began)
        cost_s = min(cost_s, max(2 * self._cost_s, 4 * _USUAL_COST_S if samples.has_roles else 0.0))
        self._cost_s += (cost_s - self._cost_s) / 20


class SampledProcessBuilder:
    """Builds the record of a process that a window samples from outside."""

    def __init__(self, pid: int, main_name: str) -> None:
        self._threads = {pid: SampledThread(main_name, main=True)}
        self.record = Process(pid, threads=[*self._threads.values()])
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[Stack, int] = {}

    def add(self, threads: dict[int, tuple[Stack, int]], period_s: float) -> None:
        """Takes the stack and the state of each thread, by the kernel's number for it."""
        for number, (stack, state) in threads.items():
            if number not in self._threads:
                self._threads[number] = SampledThread(f"thread {number}", main=False)
                self.record.threads.append(self._threads[number])
            thread = self._threads[number]
            thread.sample.append(len(self.record.time_ns))
            thread.stack.append(self._number(stack))
            thread.state.append(int(state))
        self.record.time_ns.append(time.time_ns())
        self.record.weight_us.append(int(period_s * 1e6))

    def _number(self, stack: Stack) -> int:
        record, frames = self.record, self._frames
        if stack not in self._stacks:
            self._stacks[stack] = len(record.stacks)
            for frame in stack:
                if frames.setdefault(frame, len(frames)) == len(record.frames):
                    record.frames.append(frame)
            record.stacks.append([frames[frame] for frame in stack])
        return self._stacks[stack]


_BUSY = ("warm-up", "recording", "writing", "exiting")
# The period grows so that all ranks' workers take a tenth of a core, and a long window stays small.
_COST_S, _MOST_CPU_FOR_WORKERS, _SAMPLES_AT_FULL_RATE = 0.0004, 0.1, 2000
# Workers that cannot be read for this long sample themselves. Yama's leave takes them a batch.
_PATIENCE_S = 0.5


class WindowWorkers:
    """Samples every DataLoader worker of a process, for as long as one of its windows asks for
    that.
    """

    def __init__(self, process: JobProcess, workers: Workers) -> None:
        self._process, self._workers = process, workers
        self._thread: threading.Thread | None = None
        self._pruned_at = 0.0

    def poll(self) -> None:
        if self._is_busy() and not (self._thread and self._thread.is_alive()):
            self._thread = start_thread(self._run, self._warn)
        elif monotonic() - self._pruned_at > 10:
            self._pruned_at = monotonic()
            self._workers.living()

    def _is_busy(self) -> bool:
        return self._process.gone_at is None and self._process.facts.state in _BUSY

    def _warn(self, why: str) -> None:
        self._process.event_log.warn(f"no samples of DataLoader workers: {why}", loud=False)

    def _run(self) -> None:
        folder = self._process.request_folder
        while self._is_busy():
            if os.access(folder, os.W_OK) and not os.access(f"{folder}/{FROM_INSIDE}", os.F_OK):
                sampled: dict[int, _Worker] = {}
                try:
                    with suppress(FileNotFoundError):  # The window has taken its samples.
                        self._sample_into(folder, sampled)
                finally:
                    for worker in sampled.values():
                        worker.close()
            sleep(JOURNAL_PERIOD_S)

    def _sample_into(self, folder: str, sampled: "dict[int, _Worker]") -> None:
        """Takes one sample in each slot of time, at a random moment of it."""
        began = slot = monotonic()
        inode, ranks = os.stat(folder).st_ino, self._process.context.identity.local_size
        while self._is_busy() and os.stat(folder).st_ino == inode:
            pids = self._workers.living()
            for pid in sampled.keys() - pids:
                sampled.pop(pid).close()
            cost_s, long_s = len(pids) * ranks * _COST_S, (slot - began) / _SAMPLES_AT_FULL_RATE
            period_s = max(JOURNAL_PERIOD_S, cost_s / _MOST_CPU_FOR_WORKERS, long_s)
            sleep(max(slot + random.random() * period_s - monotonic(), 0))
            period_s = max(period_s, monotonic() - slot)
            slot += period_s
            for pid in pids:
                if pid not in sampled:
                    sampled[pid] = _Worker(pid, self._workers, folder)
                sampled[pid].sample(period_s)
            if any(worker.unread_s > _PATIENCE_S for worker in sampled.values()):
                Path(folder, FROM_INSIDE).touch()
                return


class _Worker:
    def __init__(self, pid: int, workers: Workers, folder: str) -> None:
        self._workers = workers
        self._process = SampledProcessBuilder(pid, "worker")
        self._journal = Journal(folder, self._process.record)
        self._outside: StackReader | None = None
        self.unread_s = 0.0

    def sample(self, period_s: float) -> None:
        pid = self._process.record.pid
        self.unread_s += period_s
        with suppress(OSError, StepscopeError):
            self._outside = outside = self._outside or self._workers.reader(pid)
            if (calls := outside.calls(pid)) is not None:
                found = outside.stack(calls[pid]), outside.activity(pid).state
                self._process.add({pid: found}, period_s)
                self.unread_s = 0
        self._journal.write()

    def close(self) -> None:
        with suppress(OSError):
            self._journal.write(last=True)
        if self._outside is not None:
            self._outside.close()
