"""The agent: all that a process of the job holds, from its first model to its exit."""

import os
import re
import shutil
import sys
import time
import warnings
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

from stepscope.config.model import AS_SOON_AS_POSSIBLE, Request
from stepscope.errors import StepscopeError, describe
from stepscope.job.agent import reporter
from stepscope.job.agent.link import MonitorLink
from stepscope.job.agent.reporter import Reporter
from stepscope.job.agent.timed_capture import TimedCapture
from stepscope.job.backends import ascend, user_profiler
from stepscope.job.backends.registry import ACCELERATORS, current_backend
from stepscope.job.capture import runner
from stepscope.job.capture.runner import Runner
from stepscope.job.native import signals
from stepscope.job.numerics.first_step import FirstStepLook
from stepscope.job.sampling import settings, stacks
from stepscope.job.step_counter import counter, meter
from stepscope.job.step_selection import selection
from stepscope.job.watch.job_watch import JobWatch
from stepscope.procfs import processes
from stepscope.protocol import messages
from stepscope.protocol.context import Context, EventLog, can_write
from stepscope.protocol.identity import identify, new_run_name
from stepscope.protocol.notes import workers_folder
from stepscope.protocol.shared_memory import Word
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder, make_private
from stepscope.util import gc_hooks, libc, threads
from stepscope.util.environment import ALERT_URL, MIRROR, Mode
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring
from stepscope.util.stderr import say
from stepscope.util.threads import Flag
from stepscope.util.unpatched import RLock, get_ident, get_native_id, sleep

_filters: list[Any] = []


def _native_ids() -> set[int | None]:
    return set(map(int, os.listdir("/proc/self/task")))


@cache
def _silence_our_fork_warning() -> None:
    """Silences the warning that a fork gives from Python 3.12, where the only threads are ours.

    It must not warn for ours alone.

    Native threads from before the first model are NumPy's, which it ends before each fork.
    """
    if sys.version_info >= (3, 12):
        numpys = _native_ids() - {thread.native_id for thread in threads.of_the_job()}
        signals.at_fork("before", lambda: _decide(numpys))


def _decide(numpys: set[int | None]) -> None:
    # It changes the list in place: `filterwarnings` would make the job's warnings show again.
    filters: Any = warnings.filters
    with ignoring(OSError, ValueError):
        while _filters:
            filters.remove(_filters.pop())
    ours = {thread.native_id for thread in threads.running()}
    with ignoring(OSError):
        if ours and _native_ids() <= ours | numpys | {get_native_id()}:
            text = re.compile(rf"This process \(pid={os.getpid()}\) is multi-threaded")
            _filters.append(("ignore", text, DeprecationWarning, None, 0))
            filters.insert(0, _filters[0])


# Collections wait for a step while a thread of ours is busy, as it is with a trace.
_CHORES_EVERY_S, _CHORES_WHILE_WRITING_S = 1.0, 0.05
_MONITOR_STARTS_WITHIN_S, _FIRST_READ_S, _LAST_WRITE_S = 2.0, 4.0, 3.0


class Agent:
    def __init__(self, mode: Mode, config: bytes, *, blocked: str | None) -> None:
        """Starts on the thread that will train, as far as is known. `config` is not validated."""
        self._first_step_look = FirstStepLook(config)
        self.mode = mode
        self.event_log = EventLog(self._say, self.publish)
        control = ControlFolder(mode.folder or daemon_folder())
        identity = identify(os.environ, trains=False)
        self._context = context = Context(
            identity, self.event_log, control, Path(mode.cwd), new_run_name()
        )
        self.runner = Runner(context, blocked=blocked)
        self._watch = JobWatch(self.event_log, context.identity.local_size)
        self._reporter = Reporter(mode, context, self.runner, self._watch, self._state)
        self._link = MonitorLink(context, self._reporter.hello, self._take)
        self._link.on_connection = self._connected
        self._store = reporter.JobStore()
        # What `init_process_group` was told, as a launcher's variables.
        self._told: dict[str, str] = {}
        self._timed: TimedCapture | None = None
        # Held while a capture by the clock begins, so that none does after the first step.
        self._beginning = RLock()
        self._ready = Flag()
        self._published: object = None
        self._ended: str | None = None
        self.has_stepped = False

    # On the job's threads.

    def start(self) -> None:
        meter.trains_on(get_ident(), get_native_id())
        with ignoring(OSError, StepscopeError):  # Then its workers are not seen.
            make_private(folder := Path(workers_folder(os.getpid())), folder.parent)
        self._reporter.note_the_first_model()
        _silence_our_fork_warning()
        self._watch.endings.on_exit_at_once = self._exit_at_once
        self._watch.endings.watch_exits(on=True)
        self._watch.out_of_memory.attach_when_initialised()
        self._link.start(_MONITOR_STARTS_WITHIN_S)

    def notice(self, told: dict[str, str], *, will_train: bool) -> None:
        """Notes that the process has made an optimizer or a process group, before its
        first step.
        """
        self._told |= told
        self._reporter.will_train |= will_train
        self._identify()
        self._watch.out_of_memory.attach()
        if selection.has_an_optimizer:
            self._first_step_look.begin()
        self.publish()

    def note_exit(self, status: object, handling: BaseException | None) -> None:
        self._watch.endings.note_exit(status, handling)

    def _identify(self) -> None:
        with self._beginning:
            if not self.has_stepped:
                trains = self._reporter.will_train
                self._context.identity = identify(os.environ | self._told, trains=trains)

    def begin_to_step(self) -> None:
        with self._beginning:
            self.has_stepped = self._reporter.will_train = True
        if self._timed is not None and not self._timed.end("the job began to step"):
            self.runner.blocked = "a window from before the first step is still open on a thread"
        self._first_step_look.end()
        context, backend = self._context, current_backend()
        context.identity, context.run = identify(os.environ), new_run_name()
        meter.trains_on(get_ident(), get_native_id())
        counter.on_wake = self._on_step
        user_profiler.watch(ACCELERATORS)
        user_profiler.on_claim = self._make_way
        self._reporter.first_step = messages.FirstStep(
            time=time.time(),
            step=counter.count,
            run=context.run,
            settings=settings.of_the_training_thread(backend.device, context.identity.local_size),
            loop=stacks.of_this_thread(),
            device_bytes=backend.memory_bytes(),
            device_address=backend.address(),
            store=reporter.store_kind(),
        )
        meter.words[Word.CHORES_AT] = 0
        self.publish()
        self._wait_for_the_config()
        with guarded(self.event_log.warn):
            self._watch.do_chores()

    def _wait_for_the_config(self) -> None:
        # A file that is present at launch may ask for the very next step.
        deadline = monotonic() + _FIRST_READ_S
        while not self._link.cannot_start and not self._ready.wait(0.01):
            if monotonic() > deadline:
                path = self._context.control.path
                self.event_log.warn(f"{path}, or the monitor, does not answer; training goes on")
                return

    def _on_step(self) -> None:
        gc_hooks.collect_if_due()
        if counter.ticked_at >= meter.words[Word.CHORES_AT]:
            is_writing = self.runner.phase == "writing"
            wait_s = _CHORES_WHILE_WRITING_S if is_writing else _CHORES_EVERY_S
            meter.words[Word.CHORES_AT] = perf_counter() + wait_s
            with guarded(lambda why: self.event_log.warn(f"the step watch failed: {why}")):
                self._do_chores()
        if counter.count >= counter.wake_at:
            with guarded(self.switch_off):
                self.runner.on_step()
            if self._published != (news := (self.runner.phase, self.runner.windows_opened)):
                self._published, meter.words[Word.CHORES_AT] = news, 0
                self.publish()

    def _do_chores(self) -> None:
        self._link.check()
        self._first_step_look.tidy_up()
        for window in self.runner.unfinished:
            if why := window.delivery.stalled():
                self.event_log.warn(why)
        self._watch.do_chores()
        if not (self.runner.has_the_profiler or user_profiler.running()):
            with guarded(self._npu_monitor_failed):
                ascend.pass_to_npu_monitor()
        self.publish()

    def _npu_monitor_failed(self, why: str) -> None:
        self.event_log.warn(f"dyno npu-monitor has failed: {why}")

    def _make_way(self, reason: str) -> None:
        with guarded(self.switch_off):
            self.runner.make_way(reason)

    def start_window(self, config_path: str | os.PathLike[str] | None) -> None:
        if self._ended:
            return
        # The job has called our API, so this may load pydantic, and as the job itself would.
        loader = import_module("stepscope.config.loader")
        config = loader.load(config_path or self._context.control.config)
        request = Request(os.urandom(6).hex(), config, "stepscope.start()", AS_SOON_AS_POSSIBLE)
        if can_write(request, self._context):
            self.runner.open_now(request)

    def switch_off(self, why: str) -> None:
        if self._ended is None:
            self._ended = "off"
            self.event_log.warn(f"switched off: {why.rstrip('.')}. The job runs unprofiled.")
            with guarded(self.event_log.warn):
                self._watch.configure(watch=False, device_time=False)
                self.runner.drop_pending("stepscope is switched off", loud=False)
                self.runner.cut("stepscope is switched off")

    def forget(self) -> bool:
        """Drops the parent's state in the child of a fork.

        Returns whether the parent was using the profiler.
        """
        user_profiler.on_claim = None
        self._link.forget()
        self._first_step_look.end()
        ascend.forget_npu_monitor()
        self._watch.close()
        return (self._timed is not None and self._timed.forget()) | self.runner.forget()

    def finish(self) -> None:
        if self._ended == "exited":
            return
        self._watch.endings.note_the_exception_in_flight()
        self._watch.endings.note_the_last_cell()
        with self._beginning:
            self._ended = self._ended or "exiting"
        self._identify()
        if meter.values is not None and self._watch.values is not None:
            self._watch.values.collect()
        self.publish()  # A launcher may end this rank at any moment, once another has failed.
        with runner.ignoring_sigterm() if self.runner.unfinished else nullcontext():
            try:
                if self._timed is not None:
                    self._timed.finish()
                runner.finish_windows(self.runner, self.event_log)
                with guarded(self._npu_monitor_failed):
                    ascend.finish_npu_monitor()
            finally:
                user_profiler.on_claim = None  # A close that was halted never frees the profiler.
                self._ended = "exited"
                self._leave()

    def _leave(self) -> None:
        # It waits for the last status, since a container's end would take the monitor along.
        deadline = monotonic() + _LAST_WRITE_S
        try:
            self._watch.close()
            self.publish()
            if self.has_stepped or self._timed or self._watch.endings.crash(exiting=True):
                self._link.hurry()
                while not (meter.words[Word.MAY_EXIT] or self._link.cannot_start):
                    if monotonic() > deadline:
                        break
                    sleep(0.002)
                    self._link.check()
                    self.publish()
            if self._may_take_the_monitor_along():
                self._link.hold_the_exit()
        finally:
            self._link.close()
            runner.park_stuck_threads()
            shutil.rmtree(workers_folder(os.getpid()), ignore_errors=True)

    def _may_take_the_monitor_along(self) -> bool:
        # The end of a container or of a scheduler's job kills all that is left in it.
        is_enclosed = processes.is_in_a_container() or "SLURM_JOB_ID" in os.environ
        sends = any(map(os.environ.get, (ALERT_URL, MIRROR)))
        is_awaited = self._reporter.will_train or not self._context.identity.is_a_worker
        return is_enclosed and is_awaited and (sends or 1 in (os.getpid(), os.getppid()))

    # On any thread.

    def _exit_at_once(self, code: int) -> None:
        # The job is in a hurry, so it waits only if its container ends with it.
        if code and sys.exc_info()[1] is not None:
            self._watch.endings.note_the_exception_in_flight()
            self.publish()
        is_first = 1 in (os.getpid(), os.getppid()) and not self._context.identity.is_a_worker
        self._link.exit_at_once(code, waits=is_first and processes.is_in_a_container())

    def publish(self) -> None:
        with guarded(lambda why: None):  # The next call sends it all the same.
            self._reporter.publish(self._link.send)

    def _say(self, message: str) -> None:
        identity = self._context.identity
        say((f"rank {identity.rank}: " if identity.world_size > 1 else "") + message)

    def _state(self) -> str:
        is_timed = not self.has_stepped and self._timed is not None and self._timed.running
        return self._ended or ("recording" if is_timed else self.runner.phase)

    # On the link's thread.

    def _connected(self) -> None:
        self._reporter.start_over()
        self.publish()

    def _take(self, message: messages.Message, file: int | None) -> None:
        match message:
            case messages.Question():
                self._answer(message)
            case messages.Say():
                self._say(message.text)
            case messages.Joined():
                self._context.run = self._reporter.joined = message.run
            case messages.Identify():
                with ignoring(AttributeError):  # The job is just importing torch.
                    self._identify()
                self.publish()
            case messages.BetweenCells():
                self._watch.endings.note_the_last_cell()
                self.publish()
            case messages.Ready():
                self._ready.set()
            case messages.AllowReading():
                libc.allow_reading_by(message.pid)
            case messages.FatalFile() if file is not None:
                self._watch.take_fatal_file(file)
            case messages.Configure() if self._ended is None:
                self._reporter.requests += filter(None, [message.request])
                self._reporter.config = message.config
                self._watch.configure(watch=message.watch, device_time=message.device_time)
            case messages.Submit() if self._ended is None:
                self._reporter.requests.append(message.request.id)
                self.runner.submit(message.request)
            case messages.NpuMonitor():
                ascend.ask_npu_monitor(message.options)
            case messages.CaptureByTheClock():
                self._capture_by_the_clock(message)

    def _capture_by_the_clock(self, asked: messages.CaptureByTheClock) -> None:
        request = asked.request
        with self._beginning:
            if not self.has_stepped and self._state() == "idle":
                self._reporter.requests.append(request.id)
                self._timed = TimedCapture(self._context, request, asked.run, traces=asked.traces)
        self.publish()

    def _answer(self, question: messages.Question) -> None:
        answer = messages.StoreAnswer(question.number)
        try:
            answer.value = self._find_out(question)
        except Exception as error:
            answer.error = describe(error)
        self._link.send(answer)

    def _find_out(self, question: messages.Question) -> Any:
        if isinstance(question, messages.ReadThreads):
            return reporter.read_threads(only_training=question.only_training)
        if isinstance(question, messages.CallStore):
            call = partial(self._store.call, question.method, question.arguments)
            return self._link.call_that_may_block(call)
        return self._link.call_that_may_block(reporter.dump_flight_recorders)
