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
from stepscope.store.status import GONE, Status, read_statuses

# A process that has an optimizer, or may be about to make one, gets this long for its first step.
_FIRST_STEP_WITHIN_S = 10.0
_SHORTEST_S = 2.0
_NO_OPTIMIZER = (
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
        if is_a_server or monotonic() - since > _FIRST_STEP_WITHIN_S:
            self._waiting = None
            if request.config.seconds and self.its_job():
                self._begin(request, traces=True)
            elif not self._process.facts.has_an_optimizer:
                self._context.event_log.outcome(request.id, "delayed", _NO_OPTIMIZER)

    def _is_for_us(self, request: Request) -> bool:
        if (
            not request.opens
            or not request.start_step
            or request.id in self._process.hello.requests
        ):
            return False
        if not request.config.selects(self._context.identity.rank):
            self._context.event_log.outcome(request.id, "ignored", "not in rank_list")
            return False
        if why := request.config.why_not_for(self._process.context.identity.role):
            self._context.event_log.outcome(request.id, "ignored", why)
            return False
        return request.start_step == AS_SOON_AS_POSSIBLE

    def its_job(self) -> list[Status]:
        statuses = read_statuses(self._context.control)[0]
        ours = {each.whole_job for each in statuses if each.start_up_run == self._context.run}
        return [each for each in statuses if each.whole_job in ours]

    def _begin_beside_trainers(self, request: Request) -> bool:
        """Such a process will never step, so it is sampled for as long as their window lasts."""
        config = request.config
        if self._process.facts.has_an_optimizer or self._asked_about == request.id:
            return False
        self._asked_about = request.id
        trainers = [each for each in self.its_job() if each.step and each.state not in GONE]
        if trainers:
            step_s = max(each.step_time_s or 0 for each in trainers)
            steps_s = (config.warmup + config.active + 1) * step_s
            seconds = min(max(steps_s + config.sample_s, _SHORTEST_S), config.max_window_s)
            timed = config.model_copy(update={"seconds": config.seconds or round(seconds, 1)})
            self._begin(replace(request, config=timed), traces=bool(config.seconds))
        return bool(trainers)

    def _begin(self, request: Request, *, traces: bool) -> None:
        """Each group has a folder of its own, since each has a rank 0."""
        saved_at = time.gmtime(self._context.control.config.stat().st_mtime)
        group = zlib.crc32(os.fsencode(self._process.context.identity.peers))
        run = f"{time.strftime('%Y%m%d-%H%M%S', saved_at)}-{request.id[:6]}{group:08x}"
        packed = messages.PackedRequest.of(request)
        self._process.send(messages.CaptureByTheClock(packed, run, traces))
        self.has_captured = True
        self._writer.mark_served(request.id)
