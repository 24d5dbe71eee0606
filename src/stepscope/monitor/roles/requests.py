"""Serves the config's requests, and those for stacks, in the processes that have no agent."""

import os
import random
import time
from contextlib import suppress
from math import ceil
from time import monotonic

from stepscope.config.model import Request
from stepscope.errors import StepscopeError, describe
from stepscope.monitor import requests as without_steps
from stepscope.monitor.requests import ConfigFile, name_of_the_run
from stepscope.monitor.roles.process import MOST_READERS, AgentlessProcess, Readers
from stepscope.monitor.stacks import requests, role_samples
from stepscope.monitor.stacks.requests import StackRequests, write_stacks
from stepscope.monitor.stacks.sampler import SampledProcessBuilder
from stepscope.procfs import cpu_use
from stepscope.protocol.context import Context, why_unwritable
from stepscope.protocol.messages import ThreadFrames, Threads
from stepscope.store import capture, samples
from stepscope.store.files import encode_document, write_atomically

# Between two samples of one process, and of any.
_PERIOD_S, _ANY_EVERY_S = 0.01, 0.004
_SHORTEST_TURN_S, _READER_STARTS_WITHIN_S = 0.5, 3.0
_NO_TRACE = "There is no trace: this process runs no model, so it was sampled from outside."


class TimedSamples:
    """A capture of processes with no agent: samples of their stacks, by the clock.

    More processes than there are readers take turns.
    """

    def __init__(self, request: Request, wanted: list[AgentlessProcess], source: Readers) -> None:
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
        turns = ceil(len(wanted) / MOST_READERS)
        self._turn_s = max((config.seconds or 0) / turns, _SHORTEST_TURN_S if turns > 1 else 0.0)
        self._sampled: dict[AgentlessProcess, _Sampled] = {}
        self.due_at = self._turn_began = monotonic()

    @property
    def is_over(self) -> bool:
        return not self._waiting and not self._sampled

    def go_on(self) -> None:
        now = monotonic()
        if not self._sampled:
            turn, self._waiting = self._waiting[:MOST_READERS], self._waiting[MOST_READERS:]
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

    def cut_short(self, process: AgentlessProcess) -> None:
        if (sampled := self._sampled.pop(process, None)) is not None:
            self._save(process, sampled)

    def _save(self, process: AgentlessProcess, sampled: "_Sampled") -> None:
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
        self._pid, self._process = pid, SampledProcessBuilder(pid, "MainThread")
        self._began_ns = self._last_ns = 0
        self._first_cpu = cpu_use.so_far(pid, pid)
        self._cores = os.cpu_count() or 1
        with suppress(OSError):
            self._cores = len(os.sched_getaffinity(pid))

    @property
    def seconds(self) -> float:
        return (self._last_ns - self._began_ns) / 1e9

    def add(self, threads: dict[int, role_samples.ThreadSnapshot]) -> None:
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
            periods=[samples.SampledSteps(False, self._began_ns, self._last_ns, 0, None, cpu)],
            collections_ns=[],
            workers=[],
            loaders=[],
            settings=settings,
            without_steps=True,
            notes=[_NO_TRACE],
        )


_STACKS_WITHIN_S, _STACKS_EVERY_S, _TRAINERS_EVERY_S = 10.0, 0.03, 2.0


class Requests:
    def __init__(self, context: Context, readers: Readers) -> None:
        self._file, self._stack_requests = ConfigFile(context), StackRequests(context.control)
        self._readers = readers
        self._waiting: Request | None = None
        self._read_at = self._tried_at = self._stacks_asked_at = 0.0
        # Those that have been told what becomes of the request, and those that it is for.
        self._asked: set[AgentlessProcess] = set()
        self._wanted: list[AgentlessProcess] = []
        self._samples: TimedSamples | None = None
        self._owe_stacks: dict[AgentlessProcess, str] = {}

    @property
    def due_at(self) -> float | None:
        """Returns when the readers are next needed here, if at all."""
        if self._samples is not None:
            return self._samples.due_at
        return monotonic() + _STACKS_EVERY_S if self._owe_stacks else None

    def poll(self, listed: list[AgentlessProcess], *, has_agents: bool) -> None:
        if (request := self._file.poll()) is not None:
            self._waiting, self._asked, self._wanted = request, set(), []
            self._read_at, self._tried_at = monotonic(), 0.0
        if (asked := self._stack_requests.poll()) is not None:
            self._owe_stacks, self._stacks_asked_at = dict.fromkeys(listed, asked), monotonic()
        if self._waiting is not None and self._samples is None:
            self._try_to_begin(self._waiting, listed, has_agents=has_agents)

    def go_on(self) -> None:
        if self._samples is not None and monotonic() >= self._samples.due_at:
            self._samples.go_on()
            self._samples = None if self._samples.is_over else self._samples
        if self._samples is None and self._owe_stacks:
            self._readers.give(self._owe_stacks, self._owe_stacks)
        for process, request in list(self._owe_stacks.items()):
            if threads := self._readers.read(process):
                found = Threads(
                    [
                        ThreadFrames(f"thread {number}", number == process.pid, list(each.stack))
                        for number, each in threads.items()
                    ]
                )
                now = requests.ThreadStacks(requests.stacks_of_an_actor(found))
                write_stacks(process, process.writer, "asked.json", request, now)
            is_late = monotonic() > self._stacks_asked_at + _STACKS_WITHIN_S
            if threads or is_late or process.why_unread:
                del self._owe_stacks[process]

    def forget(self, process: AgentlessProcess) -> None:
        self._owe_stacks.pop(process, None)
        self._asked.discard(process)
        self._wanted = [each for each in self._wanted if each is not process]
        if self._samples is not None:
            self._samples.cut_short(process)

    def _try_to_begin(
        self, request: Request, listed: list[AgentlessProcess], *, has_agents: bool
    ) -> None:
        # A process that is listed only later still takes part, for a few seconds.
        if monotonic() < self._read_at + without_steps.FIRST_STEP_WITHIN_S:
            for process in (each for each in listed if each not in self._asked):
                self._asked.add(process)
                if without_steps.is_for(process.context.identity, request, process.event_log):
                    self._wanted.append(process)
        elif not self._wanted:
            self._waiting = None
        if not self._wanted or monotonic() < self._tried_at + _TRAINERS_EVERY_S:
            return
        self._tried_at, first = monotonic(), self._wanted[0]
        job = without_steps.job_of(first.context.control, first.start_up_run)
        timed = request if request.config.seconds else without_steps.beside_trainers(request, job)
        if timed is not None:
            self._samples, self._wanted = TimedSamples(timed, self._wanted, self._readers), []
            first.writer.mark_served(request.id)
        elif not has_agents and all(status.takes_no_steps for status in job):
            for process in self._wanted:
                process.event_log.outcome(request.id, "delayed", without_steps.NO_OPTIMIZER)
            self._wanted = []
