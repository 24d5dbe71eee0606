"""What becomes of a request while the process has not stepped. On the start-up thread."""

import threading
import time
from time import monotonic

from stepscope.agent.config_file import ConfigFile
from stepscope.agent.timed_capture import TimedCapture
from stepscope.base.environment import STEP
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.steps.selection import selection
from stepscope.store.control import mark_served
from stepscope.store.status import read_statuses

# A process that has an optimizer, or may be about to make one, gets this long for its first step.
_FIRST_STEP_WITHIN_S = 10.0
_NO_OPTIMIZER = (
    "the job has no optimizer so far, and takes no steps. If it never will, capture with "
    f"--seconds, or name its step in {STEP}"
)


class RequestsWithoutSteps:
    def __init__(self, context: Context, writer: ControlWriter) -> None:
        self._context, self._writer = context, writer
        self._file = ConfigFile(context)
        self._waiting: tuple[Request, float] | None = None
        self._starting, self._open = threading.Lock(), True
        self.capture: TimedCapture | None = None

    @property
    def state(self) -> str:
        if self.capture is not None and self.capture.running:
            return "recording"
        return "idle" if self._waiting is None else "waiting"

    def close(self) -> TimedCapture | None:
        """On any thread. No later capture begins."""
        with self._starting:
            self._open = False
            return self.capture

    def poll(self, *, has_settled: bool) -> None:
        if (request := self._file.poll()) is not None:
            self._waiting = (request, monotonic()) if self._is_for_us(request) else None
        if self._waiting is None or self.state == "recording":
            return
        request, since = self._waiting
        is_a_server = has_settled and not selection.optimizers()
        if is_a_server or monotonic() - since > _FIRST_STEP_WITHIN_S:
            self._waiting = None
            if request.config.seconds and self._is_listed():
                self._begin(request)
            elif not selection.optimizers():
                self._context.event_log.outcome(request.id, "delayed", _NO_OPTIMIZER)

    def _is_for_us(self, request: Request) -> bool:
        if not request.opens or not request.start_step:
            return False
        if not request.config.selects(self._context.identity.rank):
            self._context.event_log.outcome(request.id, "ignored", "not in rank_list")
            return False
        return request.start_step == AS_SOON_AS_POSSIBLE

    def _is_listed(self) -> bool:
        """A helper of a job that trains is not."""
        statuses = read_statuses(self._context.control)[0]
        return any(status.start_up_run == self._context.run for status in statuses)

    def _begin(self, request: Request) -> None:
        saved_at = time.gmtime(self._context.control.config.stat().st_mtime)
        run = f"{time.strftime('%Y%m%d-%H%M%S', saved_at)}-{request.id[:6]}"
        with self._starting:
            if not self._open:
                return
            self.capture = TimedCapture(self._context, request, run)
        self._writer.write("status", lambda home: mark_served(home, request.id, self._context.run))
