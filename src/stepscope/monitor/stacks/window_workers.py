"""Samples every DataLoader worker of a process, for as long as one of its windows asks for that."""

import os
import random
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

from stepscope.errors import StepscopeError
from stepscope.host.worker_folders import FROM_INSIDE
from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.outside import Outside
from stepscope.monitor.stacks.sampled_process import SampledProcess
from stepscope.monitor.stacks.workers import Workers
from stepscope.store.worker_journal import PERIOD_S, Journal

_BUSY = ("warm-up", "recording", "writing", "exiting")
# The period grows so that all ranks' workers take a tenth of a core, and a long window stays small.
_COST_S, _MOST_CPU, _SAMPLES_AT_FULL_RATE = 0.0004, 0.1, 2000
# Workers that cannot be read for this long sample themselves. Yama's leave takes them a batch.
_PATIENCE_S = 0.5


class WindowWorkers:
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
            sleep(PERIOD_S)

    def _sample_into(self, folder: str, sampled: "dict[int, _Worker]") -> None:
        """One sample in each slot of time, at a random moment of it."""
        began = slot = monotonic()
        inode, ranks = os.stat(folder).st_ino, self._process.context.identity.local_size
        while self._is_busy() and os.stat(folder).st_ino == inode:
            pids = self._workers.living()
            for pid in sampled.keys() - pids:
                sampled.pop(pid).close()
            cost_s, long_s = len(pids) * ranks * _COST_S, (slot - began) / _SAMPLES_AT_FULL_RATE
            period_s = max(PERIOD_S, cost_s / _MOST_CPU, long_s)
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
        self._process = SampledProcess(pid, "worker")
        self._journal = Journal(folder, self._process.record)
        self._outside: Outside | None = None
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
