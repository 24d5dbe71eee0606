"""Turns each saving of `profiler_config.json` into a request, or into a refusal."""

import os
import time
import zlib
from dataclasses import replace
from time import monotonic

from stepscope.classify.health import read_statuses
from stepscope.config import loader, text
from stepscope.config.loader import is_a_template, template
from stepscope.config.model import AS_SOON_AS_POSSIBLE, Config, Request
from stepscope.errors import ConfigError, StepscopeError, describe
from stepscope.monitor.process import JobProcess
from stepscope.monitor.writer import ControlWriter
from stepscope.protocol import messages
from stepscope.protocol.context import Context, EventLog
from stepscope.protocol.identity import Identity
from stepscope.store.control import CONFIG_NAME, ControlFolder
from stepscope.store.files import FileSnapshot, read_snapshot, write_atomically
from stepscope.store.outcome import WATCH_IS_SET
from stepscope.store.status import GONE, Status
from stepscope.util.environment import STEP
from stepscope.util.signal_errors import ignoring

_COARSEST_CLOCK_S = 3.0
# Whoever removed the folder may be about to put their own in its place.
_RECREATE_AFTER_S = 2.0
# For a job's first step. An older file was left by a `capture` that was killed.
_SINGLE_CAPTURE_WAITS_S = 3600.0


def prepare_folder(process: JobProcess) -> None:
    control = process.context.control
    try:
        control.create()
    except (OSError, StepscopeError) as error:
        raise StepscopeError(f"cannot use the control folder: {describe(error)}") from None
    if not os.path.lexists(control.config):
        content = template(on_ascend=process.hello.on_ascend)
        with ignoring(OSError):  # Another rank was first, or the folder is read-only.
            write_atomically(control.config, content, replace=False)


class ConfigFile:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._control = context.control
        self._folder, self._file = str(self._control.path), str(self._control.config)
        self._seen: FileSnapshot | None = None
        self._single_capture: FileSnapshot | None = None
        self._seen_at, self._began = 0.0, time.time()
        self._config: Config | None = None
        self._unsettled: ConfigError | None = None
        self._missing_since: float | None = None
        self._at_launch = True
        self._on_disk = True
        self._stamp = (0, 0, 0)
        self._stamped_at = 0.0
        # Why the file as it stands is refused.
        self.error: str | None = None

    def poll(self) -> Request | None:
        return self._poll_the_config() or self._poll_for_a_single_capture()

    def _poll_for_a_single_capture(self) -> Request | None:
        if self._config is None or not self._config.asks_for_a_series:
            return None
        try:
            snapshot = read_snapshot(self._control.single_capture, text.MAX_BYTES)
        except OSError:
            return None
        is_new, self._single_capture = snapshot != self._single_capture, snapshot
        if not is_new or snapshot.mtime_ns / 1e9 < self._began - _SINGLE_CAPTURE_WAITS_S:
            return None
        try:
            config = loader.from_bytes(snapshot.content)
        except ConfigError as error:
            self._context.event_log.outcome(snapshot.id, "refused", str(error))
            return None
        return Request(snapshot.id, config, "stepscope capture", config.start_step, interjects=True)

    def _poll_the_config(self) -> Request | None:
        at_launch, self._at_launch = self._at_launch, False
        if self._on_disk and self._is_untouched():
            return None
        snapshot = self._read()
        if snapshot is None:
            return None
        if snapshot == self._seen:
            error = self._unsettled
            if error is not None and monotonic() - self._seen_at >= error.settle_s:
                self._refuse(snapshot, error)
            return None
        self._seen, self._seen_at, self._unsettled = snapshot, monotonic(), None
        event_log = self._context.event_log
        try:
            config = loader.from_bytes(snapshot.content)
        except ConfigError as error:
            self._unsettled = error
            if not error.settle_s:
                self._refuse(snapshot, error)
            return None
        self.error = None
        earlier, self._config = self._config, config
        # Such an edit neither repeats nor cancels what an earlier one asked for at some step.
        if earlier and config.start_step >= 0 and config.changes_only_the_watch(earlier):
            event_log.outcome(snapshot.id, "ignored", WATCH_IS_SET)
            return Request(snapshot.id, config, CONFIG_NAME, 0, opens=False)
        # A watch is for each launch, since the bad step may come only after a restart.
        is_for_once = config.start_step == AS_SOON_AS_POSSIBLE and not config.watches_numerics
        if at_launch and is_for_once and self._served(snapshot):
            why = "an earlier run served this request. Save the file again to repeat it"
            event_log.outcome(snapshot.id, "ignored", f"nothing is captured: {why}")
            return Request(snapshot.id, config, CONFIG_NAME, 0, opens=False)
        if at_launch and is_a_template(snapshot.content):
            return None
        return Request(snapshot.id, config, CONFIG_NAME, config.start_step)

    def _is_untouched(self) -> bool:
        # On a local disk, one call can tell, once the clock has moved on from the last edit.
        try:
            info = os.stat(self._file)
        except OSError:
            return False
        last, self._stamp = self._stamp, (info.st_dev, info.st_ino, info.st_ctime_ns)
        if last != self._stamp:
            self._stamped_at = monotonic()
        settled = monotonic() - self._stamped_at > _COARSEST_CLOCK_S
        self._on_disk = os.major(info.st_dev) != 0  # Network file systems have no device.
        return settled and self._on_disk and not self._unsettled

    def _served(self, snapshot: FileSnapshot) -> bool:
        return self._control.served_by(snapshot.id) not in (None, self._context.run)

    def _read(self) -> FileSnapshot | None:
        try:
            # Opening the folder makes NFS forget that the name was missing, or another file's.
            with ignoring(PermissionError):
                os.close(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            self._folder_is_missing()
            return None
        except OSError as error:
            self._context.event_log.warn(f"cannot read the control folder: {describe(error)}")
            return None
        self._missing_since = None
        try:
            return read_snapshot(self._file, text.MAX_BYTES)
        except FileNotFoundError:
            return None
        except OSError as error:
            self._context.event_log.warn(f"cannot read the config: {describe(error)}")
            return None

    def _folder_is_missing(self) -> None:
        self._missing_since = self._missing_since or monotonic()
        if monotonic() - self._missing_since > _RECREATE_AFTER_S:
            self._context.event_log.warn(f"the control folder {self._folder} was deleted")
            with ignoring(OSError, StepscopeError):
                self._control.create()

    def _refuse(self, snapshot: FileSnapshot, error: ConfigError) -> None:
        self._unsettled = None
        message = self.error = f"{CONFIG_NAME}: {error} Nothing was changed."
        self._context.event_log.outcome(snapshot.id, "refused", message)


# What becomes of a request while the process has not stepped.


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
    """Adapts a request for a process that will never step, which is sampled while the
    trainers' window lasts.
    """
    config = request.config
    if not (trainers := [each for each in job if each.step and each.state not in GONE]):
        return None
    steps_s = (config.warmup + config.active + 1) * max(each.step_time_s or 0 for each in trainers)
    seconds = min(max(steps_s + config.sample_s, _SHORTEST_S), config.max_window_s)
    return replace(request, config=config.with_values(seconds=config.seconds or round(seconds, 1)))


def name_of_the_run(context: Context, request: Request) -> str:
    """Names the run for the capture's folder.

    Each group has one of its own, since each has a rank 0.
    """
    saved_at = time.gmtime(context.control.config.stat().st_mtime)
    group = zlib.crc32(os.fsencode(context.identity.peers))
    return f"{time.strftime('%Y%m%d-%H%M%S', saved_at)}-{request.id[:6]}{group:08x}"
