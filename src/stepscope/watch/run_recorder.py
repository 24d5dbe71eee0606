"""Keeps the run log, on the control thread."""

import os
import sys
import time
from collections import deque
from pathlib import Path
from traceback import walk_stack

from stepscope.backends.registry import current_backend
from stepscope.base.host_memory import free_bytes
from stepscope.base.signal_errors import ignoring
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.sampling import cpu_use, settings, stacks
from stepscope.sampling.continuous import ContinuousSampler
from stepscope.steps.counter import counter
from stepscope.steps.selection import selection
from stepscope.store import run_log
from stepscope.store.run_log import Header, Period
from stepscope.store.samples import ANOMALY_DETECTION
from stepscope.watch.period_builder import PeriodBuilder
from stepscope.watch.periods import merged
from stepscope.watch.ring import Steps
from stepscope.watch.run_file import RunFile
from stepscope.watch.worker_samples import WorkerSamples

# A new period lasts this share of the run so far, within these bounds.
_SHARE_OF_THE_RUN, _SHORTEST_S, _LONGEST_S = 0.01, 1.5, 60.0
_WORKERS_EVERY_S = 6.0


class RunRecorder:
    def __init__(self, context: Context, sampler: ContinuousSampler, steps: deque[Steps]) -> None:
        """On the training thread, at its first step."""
        self._context, self._sampler = context, sampler
        identity = context.identity
        self.header = Header(
            version=run_log.VERSION,
            rank=identity.rank,
            world_size=identity.world_size,
            host=identity.host,
            pid=identity.pid,
            program=os.path.join(context.cwd, getattr(sys, "argv", [""])[0]),
            started=round(min(process_started(), sampler.started), 3),
            sampled_from=round(sampler.started, 3),
            first_step_at=round(time.time(), 3),
            settings=settings.of_the_training_thread(current_backend().device, identity.local_size),
            loop=[
                stacks.describe(frame.f_code, frame.f_lasti, frame.f_globals.get("__name__"))
                for frame, _ in walk_stack(sys._getframe())
            ][::-1],
        )
        self._builder = PeriodBuilder(self.header.sampled_from, sampler.sightings, steps)
        self._first_step = counter.count
        self._workers = WorkerSamples()
        self._file = RunFile(context.run, self.header)
        self._open: Period | None = None
        self._cpu = cpu_use.so_far(sampler.native_id)
        self._captures: set[str] = set()
        self._has_settings = False
        self._device_bytes = current_backend().memory_bytes()

    def flush(self, writer: ControlWriter, memory: dict[str, int], *, last: bool) -> None:
        """With `last`, nothing is kept back."""
        self._complete_header()
        if (new := self._builder.build(self._file.tree, last=last)) is None:
            return
        age_s = new.end - self.header.started
        length_s = min(max(_SHARE_OF_THE_RUN * age_s, _SHORTEST_S), _LONGEST_S)
        new.memory, new.captures = memory, self._new_captures()
        self._workers.add_to(new, self._file.tree, max(length_s, _WORKERS_EVERY_S))
        period = self._open = new if self._open is None else merged(self._open, new)
        if last or period.end - period.start >= length_s:
            self._open, cpu = None, cpu_use.so_far(self._sampler.native_id)
            period.cpu, self._cpu = cpu_use.difference(self._cpu, cpu), cpu
            period.memory |= self._free_memory(memory)
            self._file.run = self._context.run
            self._file.add(period)
            writer.write(run_log.FOLDER, self._file.write)

    def close(self) -> None:
        self._workers.close()

    def _complete_header(self) -> None:
        header = self.header
        header.caveat = self._sampler.caveat
        if header.first_global_step is None:
            header.first_global_step = selection.global_step(self._first_step)
        if header.settings is not None and counter.ticked_at:
            modes = header.settings.debug_modes
            if self._sampler.saw_anomaly_detection and ANOMALY_DETECTION not in modes:
                modes.append(ANOMALY_DETECTION)
            if not self._has_settings:
                self._has_settings = True
                settings.complete(header.settings)

    def _free_memory(self, used: dict[str, int]) -> dict[str, int]:
        on_device = self._device_bytes and self._device_bytes - used.get("device", 0)
        free = {"host_free": free_bytes(), "device_free": on_device}
        return {name: amount for name, amount in free.items() if amount is not None}

    def _new_captures(self) -> list[str]:
        outcomes = list(self._context.event_log.outcomes)
        saved = {os.path.dirname(o.trace) for o in outcomes if o.kind == "saved" and o.trace}
        new, self._captures = saved - self._captures, saved
        return sorted(new)


def process_started() -> float:
    with ignoring(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age_s
    return time.time()
