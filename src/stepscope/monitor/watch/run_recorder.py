"""Keeps a rank's run log."""

import os
import time
from contextlib import suppress
from functools import lru_cache

from stepscope.base import processes
from stepscope.errors import StepscopeError
from stepscope.host import cpu_use
from stepscope.host.memory import free_bytes
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch.conditions import Conditions
from stepscope.monitor.watch.inference_loops import InferenceLoops
from stepscope.monitor.watch.period_builder import PeriodBuilder
from stepscope.monitor.watch.periods import merged
from stepscope.monitor.watch.run_file import RunFile
from stepscope.monitor.watch.step_buffer import StepBuffer
from stepscope.monitor.writer import ControlWriter
from stepscope.steps.shared_memory import Word
from stepscope.store import run_log
from stepscope.store.conditions import Wait
from stepscope.store.run_log import Header, Kind, Period
from stepscope.store.samples import ANOMALY_DETECTION

# A new period lasts this share of the run so far, within these bounds.
_SHARE_OF_THE_RUN, _SHORTEST_S, _LONGEST_S = 0.01, 1.5, 60.0
# A node with many ranks has longer ones, since its monitor writes them all.
_SHORTEST_FOR_A_RANK_S, _SUM_EVERY_S = 0.9, 10.0
# The workers are sampled only while training waits for them for this share of a step.
_SMALLEST_WAIT = 0.1


@lru_cache(1)
def _free_bytes(second: int) -> int | None:
    """Read once for all the ranks whose periods end together."""
    return free_bytes()


class RunRecorder:
    def __init__(self, process: JobProcess, samples: Samples, steps: StepBuffer) -> None:
        assert process.first_step is not None
        self._process, self._samples, self._first_step = process, samples, process.first_step
        identity, started = process.context.identity, process.hello.started
        sampled_from = round(samples.started or time.time(), 3)
        with suppress(OSError):
            started = min(processes.started(process.pid), started)
        cpu_use.add_to(self._first_step.settings, str(process.pid))
        # The job has named these modules itself, which is surer than to go by their files.
        samples.frames.modules |= {f.file: f.module for f in self._first_step.loop if f.module}
        self._header = Header(
            version=run_log.VERSION,
            rank=identity.rank,
            world_size=identity.world_size,
            host=identity.host,
            pid=identity.pid,
            program=process.hello.program,
            started=round(started, 3),
            sampled_from=sampled_from,
            first_step_at=round(self._first_step.time, 3),
            settings=self._first_step.settings,
            loop=self._first_step.loop,
            before_the_model=process.hello.before_the_model,
            batches_before_a_step=samples.batches_before_a_step,
        )
        self._builder = PeriodBuilder(process, sampled_from, samples, steps)
        self._loops = InferenceLoops(samples.frames, self._header.inference_loops)
        self.conditions = Conditions(process, samples, self._header)
        self._file = RunFile(process.context.run, self._header)
        self._open: Period | None = None
        self._summed_at = 0.0
        self._cpu = cpu_use.so_far(process.thread, process.pid)
        self._captures: set[str] = set()
        if process.hello.run is not None:
            self._resume()

    def _resume(self) -> None:
        context = self._process.context
        with suppress(KeyError, OSError, StepscopeError):
            log = run_log.read(run_log.paths(context.control)[context.run][self._header.rank])
            self._header.sampled_from = log.header.sampled_from
            self._header.inference_loops += log.header.inference_loops
            self._file.resume(log)
            self._new_captures()

    def flush(self, writer: ControlWriter, memory: dict[str, int], *, last: bool) -> None:
        """With `last`, nothing is kept back."""
        now, ranks = time.time(), self._process.context.identity.local_size
        length_s = min(_SHARE_OF_THE_RUN * (now - self._header.started), _LONGEST_S)
        length_s = max(length_s, _SHORTEST_S, min(ranks * _SHORTEST_FOR_A_RANK_S, _SUM_EVERY_S))
        every_s = min(length_s, _SUM_EVERY_S) * (1 + self._process.is_one_of_many)
        if not last and now - self._summed_at < every_s:
            return
        self._complete_header()
        for sample in list(self._samples.unsummed):
            self._loops.observe(sample.stack)
        if (new := self._builder.build(self._file.tree, last=last)) is None:
            return
        self._summed_at = now
        new.memory, new.captures = memory, self._new_captures()
        self._add_the_workers(new)
        period = self._open = new if self._open is None else merged(self._open, new)
        if last or period.end - period.start >= 0.8 * length_s:
            self._open, process = None, self._process
            cpu = cpu_use.so_far(process.thread, process.pid)
            if cpu.process >= self._cpu.process and process.gone_at is None:
                period.cpu, self._cpu = cpu_use.difference(self._cpu, cpu), cpu
            period.memory |= self._free_memory(memory)
            self.conditions.add_to(period)
            self._file.add(period)
            writer.write(run_log.FOLDER, self._file.write)

    def _add_the_workers(self, period: Period) -> None:
        samples, seen = self._samples, self._samples.of_workers
        if unsummed := [seen.popleft() for _ in range(len(seen))]:
            period.workers = max(len(samples.workers.living()), 1)
            period.samples += [
                (self._file.tree.node(each.stack), int(Kind.WORKER), each.state, each.us)
                for each in unsummed
            ]
            period.waits += [
                Wait(self._file.tree.node(each.stack), *each.target.unfollowed(), each.us)
                for each in unsummed
                if each.target is not None
            ]
        if times := period.ordinary_us:
            samples.wants_workers = times["data_us"] > _SMALLEST_WAIT * times["wall_us"]

    def _complete_header(self) -> None:
        header, process, settings = self._header, self._process, self._first_step.settings
        header.caveat = self._samples.caveat or header.caveat
        if header.first_global_step is None:
            header.first_global_step = process.global_step(self._first_step.step)
        settings.dtypes = process.facts.dtypes or {}
        self.conditions.complete_header()
        if process.words[Word.DETECTS_ANOMALIES] and ANOMALY_DETECTION not in settings.debug_modes:
            settings.debug_modes.append(ANOMALY_DETECTION)

    def _free_memory(self, used: dict[str, int]) -> dict[str, int]:
        total = self._first_step.device_bytes
        free = {
            "host_free": _free_bytes(int(time.time())),
            "device_free": total and total - used.get("device", 0),
        }
        return {name: amount for name, amount in free.items() if amount is not None}

    def _new_captures(self) -> list[str]:
        outcomes = list(self._process.event_log.outcomes)
        saved = {os.path.dirname(o.trace) for o in outcomes if o.kind == "saved" and o.trace}
        new, self._captures = saved - self._captures, saved
        return sorted(new)
