"""A capture of processes with no agent: samples of their stacks, by the clock."""

import os
import random
import time
from contextlib import suppress
from math import ceil
from time import monotonic

from stepscope.config.request import Request
from stepscope.errors import StepscopeError, describe
from stepscope.host import cpu_use
from stepscope.monitor.outsiders import readers
from stepscope.monitor.outsiders.outsider import Outsider
from stepscope.monitor.requests_without_steps import name_of_the_run
from stepscope.monitor.stacks import looks
from stepscope.monitor.stacks.sampled_process import SampledProcess
from stepscope.runtime.output_check import why_unwritable
from stepscope.store import capture, samples
from stepscope.store.files import encode_document, write_atomically

# Between two samples of one process, and of any.
_PERIOD_S, _ANY_EVERY_S = 0.01, 0.004
_SHORTEST_TURN_S, _READER_STARTS_WITHIN_S = 0.5, 3.0
_NO_TRACE = "There is no trace: this process runs no model, so it was sampled from outside."


class TimedSamples:
    """More processes than there are readers take turns."""

    def __init__(self, request: Request, wanted: list[Outsider], source: readers.Readers) -> None:
        self._request, self._readers, config = request, source, request.config
        self._prof_dir = wanted[0].context.prof_dir(config)
        why = why_unwritable(wanted[0].context, config)
        for process in wanted:
            if why:
                process.event_log.outcome(request.id, "refused", f"nothing is captured: {why}")
            else:
                process.state = "recording"
                process.event_log.outcome(request.id, "opened", "recording by the clock")
        self._waiting = [] if why else wanted
        turns = ceil(len(wanted) / readers.MOST)
        self._turn_s = max((config.seconds or 0) / turns, _SHORTEST_TURN_S * (turns > 1))
        self._sampled: dict[Outsider, _Sampled] = {}
        self.due_at = self._turn_began = monotonic()

    @property
    def is_over(self) -> bool:
        return not self._waiting and not self._sampled

    def go_on(self) -> None:
        now = monotonic()
        if not self._sampled:
            turn, self._waiting = self._waiting[: readers.MOST], self._waiting[readers.MOST :]
            self._sampled, self._turn_began = {each: _Sampled(each.pid) for each in turn}, now
            self._readers.give([each for each in turn if not each.is_finished], turn)
        for process, sampled in list(self._sampled.items()):
            if threads := self._readers.read(process):
                sampled.add(threads)
            is_late = now > self._turn_began + self._turn_s + _READER_STARTS_WITHIN_S
            if is_late or sampled.seconds >= self._turn_s or process not in self._readers:
                self._save(process, self._sampled.pop(process))
        period_s = max(_PERIOD_S, len(self._sampled) * _ANY_EVERY_S)
        self.due_at = monotonic() + period_s * random.uniform(0.5, 1.5)

    def cut_short(self, process: Outsider) -> None:
        if (sampled := self._sampled.pop(process, None)) is not None:
            self._save(process, sampled)

    def _save(self, process: Outsider, sampled: "_Sampled") -> None:
        process.state = "idle" if process.state == "recording" else process.state
        try:
            if not sampled.seconds:
                raise StepscopeError(process.why_unread or "it has ended")
            name = capture.capture_name(name_of_the_run(process.context, self._request), 0)
            folder = capture.claim_folder(self._prof_dir, name, 0, process.context.control.access)
            path = folder / f"rank0{samples.SUFFIX}"
            write_atomically(path, encode_document(sampled.document()))
        except (OSError, StepscopeError) as error:
            process.event_log.outcome(self._request.id, "failed", f"no samples: {describe(error)}")
        else:
            message = f"saved {sampled.seconds:.1f} s to {path}"
            process.event_log.outcome(
                self._request.id, "saved", message, capture=name, trace=str(path)
            )


class _Sampled:
    def __init__(self, pid: int) -> None:
        self._pid, self._process = pid, SampledProcess(pid, "MainThread")
        self._began_ns = self._last_ns = 0
        self._first_cpu = cpu_use.so_far(pid, pid)
        self._cores = os.cpu_count() or 1
        with suppress(OSError):
            self._cores = len(os.sched_getaffinity(pid))

    @property
    def seconds(self) -> float:
        return (self._last_ns - self._began_ns) / 1e9

    def add(self, threads: dict[int, looks.Thread]) -> None:
        now = time.time_ns()
        if self._began_ns:
            self._process.add(dict(threads), (now - self._last_ns) / 1e9)
        else:
            self._began_ns, self._first_cpu = now, cpu_use.so_far(self._pid, self._pid)
        self._last_ns = now

    def document(self) -> samples.Samples:
        cpu = cpu_use.difference(self._first_cpu, cpu_use.so_far(self._pid, self._pid))
        cpu.process = max(cpu.process, 0)  # It may have ended.
        settings = samples.Settings("CPU", 1, self._cores, None, 1, {}, [], [])
        cpu_use.add_to(settings, str(self._pid))
        return samples.Samples(
            version=samples.VERSION,
            job=self._process.record,
            loop=[],
            periods=[samples.Period(False, self._began_ns, self._last_ns, 0, None, cpu)],
            collections_ns=[],
            workers=[],
            loaders=[],
            settings=settings,
            without_steps=True,
            notes=[_NO_TRACE],
        )
