"""The agent: its parts, and the control thread that does their reading and writing."""

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from time import monotonic

from stepscope.agent.config_file import prepare_folder
from stepscope.agent.dispatcher import Dispatcher, can_write
from stepscope.agent.status_reporter import StatusReporter
from stepscope.backends import python_hook, user_profiler
from stepscope.backends.registry import ACCELERATORS
from stepscope.base import threads
from stepscope.base.backoff import Backoff
from stepscope.base.environment import Mode
from stepscope.base.guard import guarded
from stepscope.base.threads import Flag
from stepscope.capture import shutdown
from stepscope.capture.runner import Runner
from stepscope.cluster.coordinator import Coordinator
from stepscope.config import loader
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.errors import describe
from stepscope.runtime.context import Context
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import identify, new_run_name
from stepscope.runtime.writer import ControlWriter
from stepscope.steps.counter import counter
from stepscope.store.control import ControlFolder
from stepscope.store.local import daemon_folder
from stepscope.watch.stack_dumps import StackDumps
from stepscope.watch.vitals import Vitals
from stepscope.watch.watcher import Watcher

# Waking up is most of what idling costs. Among ranks, a request takes two more polls.
POLL_S, _POLL_ALONE_S = 0.25, 0.4
_FIRST_READ_S = 2.0
_LAST_WRITE_S = 2.0
_SLOW_TURN_S = 5.0


class Agent:
    def __init__(self, mode: Mode, vitals: Vitals, *, blocked: str | None) -> None:
        identity = identify(os.environ)
        self.event_log = EventLog(f"rank {identity.rank}: " if identity.world_size > 1 else "")
        control = ControlFolder(mode.folder or daemon_folder())
        self._daemon_mode = mode.folder is None
        self._context = Context(identity, self.event_log, control, Path(mode.cwd), new_run_name())
        self.runner = Runner(self._context, blocked=blocked)
        self._watcher = Watcher(self._context, vitals)
        self._coordinator: Coordinator | None = None
        self._dispatcher: Dispatcher | None = None
        self._ended: str | None = None
        self._first_read = Flag()
        # A bare lock is the cheapest thing to wait on, and this thread wakes for the whole job.
        self._stop = threading.Lock()
        self._stop.acquire()
        self._thread: threads.Thread | None = None

    # On the job's threads.

    def start(self) -> None:
        counter.on_wake = self._on_step
        user_profiler.watch(ACCELERATORS)
        user_profiler.on_claim = self._make_way
        self._thread = threads.Thread("stepscope-control", self._run)
        # A file that is present at launch may ask for the very next step.
        if not self._first_read.wait(_FIRST_READ_S):
            self.event_log.warn(f"{self._context.control.path} does not answer; training goes on")

    def _on_step(self) -> None:
        with guarded(self.switch_off):
            self.runner.on_step()

    def _make_way(self, reason: str) -> None:
        with guarded(self.switch_off):
            self.runner.make_way(reason)

    def start_window(self, config_path: str | os.PathLike[str] | None) -> None:
        if self._ended:
            return
        config = loader.load(config_path or self._context.control.config)
        request = Request(os.urandom(6).hex(), config, "stepscope.start()", AS_SOON_AS_POSSIBLE)
        if can_write(request, self._context):
            self.runner.open_now(request)

    def switch_off(self, why: str) -> None:
        if self._ended is None:
            self._ended = "off"
            self.event_log.warn(f"switched off: {why.rstrip('.')}. The job runs unprofiled.")
            with guarded(self.event_log.warn):
                self.runner.drop_pending("stepscope is switched off", loud=False)
                self.runner.cut("stepscope is switched off")

    def forget(self) -> bool:
        """In the child of a fork. Returns whether the parent was using the profiler."""
        user_profiler.on_claim = None
        self._watcher.forget()
        if self._dispatcher is not None:
            self._dispatcher.close()
            self._stacks.forget()
        if self._coordinator is not None:
            self._coordinator.node.leave()
        return self.runner.forget()

    def finish(self) -> None:
        if self._ended == "exited":
            return
        self._ended = self._ended or "exiting"
        with shutdown.ignoring_sigterm() if self.runner.unfinished else nullcontext():
            try:
                shutdown.finish_windows(self.runner, self.event_log)
            finally:
                user_profiler.on_claim = None  # A close that was halted never frees the profiler.
                self._stop.release()
                if self._thread is not None:
                    self._thread.join(_LAST_WRITE_S)
                self._watcher.stop()  # The control thread may be stuck on its folder.
                shutdown.park_stuck_threads()
                self._ended = "exited"

    # On the control thread.

    def _run(self) -> None:
        with guarded(self.switch_off):
            self._serve()
        self._first_read.set()

    def _serve(self) -> None:
        starting, polling, reporting = Backoff(), Backoff(), Backoff()
        while not self._attempt(self._set_up, starting):
            self._first_read.set()
            if self._stop.acquire(timeout=starting.wait_s):
                return
        running = True
        while running:
            python_hook.leave_trace()
            began = monotonic()
            self._attempt(self._poll, polling)
            self._first_read.set()
            self._attempt(lambda: self._report(self._ended), reporting)
            if (took := monotonic() - began) > _SLOW_TURN_S:
                self.event_log.warn(f"{self._context.control.path} did not answer for {took:.0f} s")
            running = not self._stop.acquire(timeout=POLL_S if self._coordinator else _POLL_ALONE_S)
        assert self._dispatcher is not None
        # A launcher may end this rank at any moment, once another has failed.
        if self._watcher.vitals.endings.crash(exiting=True):
            self._attempt(lambda: self._report("exiting"), Backoff())
        self._dispatcher.close()
        self._watcher.stop()
        self._stacks.close()
        self._report("exited")

    def _attempt(self, work: Callable[[], None], backoff: Backoff) -> bool:
        """Most errors pass: a folder comes back, or the job closes some of its files."""
        if not backoff.due:
            return False
        try:
            work()
        except Exception as error:
            if not backoff.failures:
                self.event_log.warn(
                    f"{describe(error).rstrip('.')}. The job goes on; trying again."
                )
            backoff.failed()
            return False
        backoff.succeeded()
        return True

    def _set_up(self) -> None:
        context, runner, watcher = self._context, self.runner, self._watcher
        prepare_folder(context.control)
        writer = ControlWriter(context)
        if context.identity.world_size > 1 and self._coordinator is None:
            self._coordinator = Coordinator(context, writer.publish_node)
            context.run = self._coordinator.node.run
        coordinator, stacks = self._coordinator, StackDumps(context, watcher, writer)
        self._stacks, self._reporter = (
            stacks,
            StatusReporter(context, runner, watcher, writer, coordinator),
        )
        self._dispatcher = Dispatcher(
            context, runner, coordinator, watcher, stacks, daemon=self._daemon_mode
        )
        self.event_log.log(f"watching {context.control.config}")

    def _poll(self) -> None:
        if self._ended is None and self._dispatcher is not None:
            self._dispatcher.poll()
        elif self._ended == "off":
            self._watcher.stop()

    def _report(self, ended: str | None) -> None:
        daemon = None if self._dispatcher is None else self._dispatcher.daemon
        self._reporter.report(ended, None if daemon is None else daemon.states)
