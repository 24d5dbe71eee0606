"""Serves the config's requests, and those for stacks, in the processes that have no agent."""

from time import monotonic

from stepscope.channel.messages import ThreadFrames, Threads
from stepscope.config.request import Request
from stepscope.monitor import requests_without_steps as without_steps
from stepscope.monitor.config_file import ConfigFile
from stepscope.monitor.outsiders.outsider import Outsider
from stepscope.monitor.outsiders.readers import Readers
from stepscope.monitor.outsiders.timed_samples import TimedSamples
from stepscope.monitor.watch import thread_stacks
from stepscope.monitor.watch.stack_requests import StackRequests, write_stacks
from stepscope.runtime.context import Context

_STACKS_WITHIN_S, _STACKS_EVERY_S, _TRAINERS_EVERY_S = 10.0, 0.03, 2.0


class Requests:
    def __init__(self, context: Context, readers: Readers) -> None:
        self._file, self._stack_requests = ConfigFile(context), StackRequests(context.control)
        self._readers = readers
        self._waiting: Request | None = None
        self._read_at = self._tried_at = self._stacks_asked_at = 0.0
        # Those that have been told what becomes of the request, and those that it is for.
        self._asked: set[Outsider] = set()
        self._wanted: list[Outsider] = []
        self._samples: TimedSamples | None = None
        self._owe_stacks: dict[Outsider, str] = {}

    @property
    def due_at(self) -> float | None:
        """None unless the readers are needed here."""
        if self._samples is not None:
            return self._samples.due_at
        return monotonic() + _STACKS_EVERY_S if self._owe_stacks else None

    def poll(self, listed: list[Outsider], *, has_agents: bool) -> None:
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
                now = thread_stacks.ThreadStacks(thread_stacks.of_an_actor(found))
                write_stacks(process, process.writer, "asked.json", request, now)
            is_late = monotonic() > self._stacks_asked_at + _STACKS_WITHIN_S
            if threads or is_late or process.why_unread:
                del self._owe_stacks[process]

    def forget(self, process: Outsider) -> None:
        self._owe_stacks.pop(process, None)
        self._asked.discard(process)
        self._wanted = [each for each in self._wanted if each is not process]
        if self._samples is not None:
            self._samples.cut_short(process)

    def _try_to_begin(self, request: Request, listed: list[Outsider], *, has_agents: bool) -> None:
        """A process that is listed only later still takes part, for a few seconds."""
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
