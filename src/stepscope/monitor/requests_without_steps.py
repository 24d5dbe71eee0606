"""What becomes of a request while the process has not stepped."""

import os
import time
import zlib
from dataclasses import replace
from time import monotonic

from stepscope.base.environment import STEP
from stepscope.channel import messages
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.monitor.config_file import ConfigFile
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.writer import ControlWriter
from stepscope.runtime.context import Context
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import Identity
from stepscope.store.control import ControlFolder
from stepscope.store.status import GONE, Status, read_statuses

# A process that has an optimizer, or may be about to make one, gets this long for its first step.
FIRST_STEP_WITHIN_S = 10.0
_SHORTEST_S = 2.0
NO_OPTIMIZER = (
    "the job has no optimizer so far, and takes no steps. If it never will, capture with "
    f"--seconds, or name its step in {STEP}"
)


class RequestsWithoutSteps:
    def __init__(self, process: JobProcess, context: Context, writer: ControlWriter) -> None:
        self._process, self._context, self._writer = process, context, writer
        self.file = ConfigFile(self._context)
        self._waiting: tuple[Request, float] | None = None
        self._asked_about: str | None = None
        self.has_captured = bool(process.hello.requests)

    @property
    def state(self) -> str:
        state = self._process.facts.state
        return "waiting" if state == "idle" and self._waiting is not None else state

    def poll(self, *, has_settled: bool) -> None:
        if (request := self.file.poll()) is not None:
            self._waiting = (request, monotonic()) if self._is_for_us(request) else None
        if self._waiting is None or self.state == "recording":
            return
        request, since = self._waiting
        if self._begin_beside_trainers(request):
            self._waiting = None
            return
        is_a_server = has_settled and not self._process.facts.has_an_optimizer
        if is_a_server or monotonic() - since > FIRST_STEP_WITHIN_S:
            self._waiting = None
            if request.config.seconds and self.its_job():
                self._begin(request, traces=True)
            elif not self._process.facts.has_an_optimizer:
                self._context.event_log.outcome(request.id, "delayed", NO_OPTIMIZER)

    def _is_for_us(self, request: Request) -> bool:
        is_known = request.id in self._process.hello.requests
        return not is_known and is_for(
            self._process.context.identity, request, self._context.event_log
        )

    def its_job(self) -> list[Status]:
        return job_of(self._context.control, self._context.run)

    def _begin_beside_trainers(self, request: Request) -> bool:
        if self._process.facts.has_an_optimizer or self._asked_about == request.id:
            return False
        self._asked_about = request.id
        if (timed := beside_trainers(request, self.its_job())) is not None:
            self._begin(timed, traces=bool(request.config.seconds))
        return timed is not None

    def _begin(self, request: Request, *, traces: bool) -> None:
        run = name_of_the_run(self._context, request)
        self._process.send(messages.CaptureByTheClock(request, run, traces))
        self.has_captured = True
        self._writer.mark_served(request.id)


def is_for(identity: Identity, request: Request, event_log: EventLog) -> bool:
    if not request.opens or not request.start_step:
        return False
    config = request.config
    why = config.why_not_for(identity.role) if config.selects(identity.rank) else "not in rank_list"
    if why:
        event_log.outcome(request.id, "ignored", why)
    return not why and request.start_step == AS_SOON_AS_POSSIBLE


def job_of(control: ControlFolder, start_up_run: str) -> list[Status]:
    statuses = read_statuses(control)[0]
    ours = {each.whole_job for each in statuses if each.start_up_run == start_up_run}
    return [each for each in statuses if each.whole_job in ours]


def beside_trainers(request: Request, job: list[Status]) -> Request | None:
    """A process that will never step is sampled for as long as their window lasts."""
    config = request.config
    if not (trainers := [each for each in job if each.step and each.state not in GONE]):
        return None
    steps_s = (config.warmup + config.active + 1) * max(each.step_time_s or 0 for each in trainers)
    seconds = min(max(steps_s + config.sample_s, _SHORTEST_S), config.max_window_s)
    return replace(request, config=config.with_values(seconds=config.seconds or round(seconds, 1)))


def name_of_the_run(context: Context, request: Request) -> str:
    """For the capture's folder. Each group has one of its own, since each has a rank 0."""
    saved_at = time.gmtime(context.control.config.stat().st_mtime)
    group = zlib.crc32(os.fsencode(context.identity.peers))
    return f"{time.strftime('%Y%m%d-%H%M%S', saved_at)}-{request.id[:6]}{group:08x}"
