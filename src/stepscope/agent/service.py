"""The agent: its parts, and the control thread that does their reading and writing."""

import os
import sys
import threading
import time
from pathlib import Path
from time import monotonic

from stepscope.agent import leaving, room
from stepscope.agent.config_file import ConfigFile
from stepscope.agent.context import Context
from stepscope.agent.counter import counter
from stepscope.agent.daemon_source import DaemonSource
from stepscope.agent.drivers import drivers
from stepscope.agent.guard import guarded
from stepscope.agent.ledger import Ledger
from stepscope.agent.pace import Pace
from stepscope.agent.publisher import Publisher
from stepscope.agent.runner import Runner
from stepscope.backends import rivals
from stepscope.boot.environment import Mode
from stepscope.cluster.identity import identify, new_run_name
from stepscope.config import loader
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.errors import StepscopeError, describe
from stepscope.store import status
from stepscope.store.control import ControlFolder
from stepscope.store.local import daemon_folder

POLL_S = 0.25
HEARTBEAT_S = 2.0
_FIRST_READ_S = 2.0
_LAST_WRITE_S = 2.0
_SLOW_TURN_S = 5.0
_FORKED = "this process was forked while its parent was profiling"


class Agent:
    def __init__(self, mode: Mode, *, forked_mid_window: bool) -> None:
        identity = identify(os.environ)
        self.ledger = Ledger(f"rank {identity.rank}: " if identity.world_size > 1 else "")
        control = ControlFolder(mode.folder or daemon_folder())
        self._context = Context(identity, self.ledger, control, Path(mode.cwd), new_run_name())
        self.runner = Runner(self._context, blocked=_FORKED if forked_mid_window else None)
        self._source = ConfigFile(self._context)
        self._daemon = None if mode.folder else DaemonSource(self._context, lambda text: -1)
        self._publisher = Publisher(self._context)
        self._pace = Pace()
        self._process_start = status.process_start(identity.pid)
        self._ended: str | None = None
        self._published: object = None
        self._published_at = 0.0
        self._first_read = threading.Event()
        # A bare lock is the cheapest thing to wait on, and this thread wakes for the whole job.
        self._stop = threading.Lock()
        self._stop.acquire()
        self._thread = threading.Thread(target=self._run, name="stepscope", daemon=True)

    # On the job's threads.

    def start(self) -> None:
        counter.on_wake = self._on_step
        rivals.watch()
        rivals.make_way = self._make_way
        self._thread.start()
        # A file that is present at launch may ask for the very next step.
        if not self._first_read.wait(_FIRST_READ_S):
            self.ledger.warn(f"{self._context.control.path} does not answer; training goes on")

    def _on_step(self) -> None:
        with guarded(self.switch_off):
            self.runner.on_step()

    def _make_way(self) -> None:
        with guarded(self.switch_off):
            self.runner.make_way()

    def start_window(self, config_path: str | os.PathLike[str] | None) -> None:
        if self._ended:
            return
        config = loader.load(config_path or self._context.control.config)
        request = Request(os.urandom(6).hex(), config, "stepscope.start()", AS_SOON_AS_POSSIBLE)
        if self._has_room(request):
            self.runner.open_now(request)

    def switch_off(self, why: str) -> None:
        if self._ended is None:
            self._ended = "off"
            self.ledger.warn(f"switched off: {why}. The job runs unprofiled.")
            with guarded(self.ledger.warn):
                self.runner.drop_pending("stepscope is switched off", loud=False)
                self.runner.cut("stepscope is switched off")

    def forget(self) -> bool:
        rivals.make_way = None
        if self._daemon is not None:
            self._daemon.close()
        return self.runner.forget()

    def finish(self) -> None:
        if self._ended == "exited":
            return
        self._ended = self._ended or "exiting"
        leaving.finish_windows(self.runner, self.ledger)
        self._ended = "exited"
        self._stop.release()
        self._thread.join(_LAST_WRITE_S)

    # On the control thread.

    def _run(self) -> None:
        try:
            self._source.open()
        except (OSError, StepscopeError) as error:
            self.switch_off(f"cannot use the control folder: {describe(error).rstrip('.')}")
            self._first_read.set()
            return
        self.ledger.log(f"watching {self._context.control.config}")
        self._turn()
        self._first_read.set()
        while not self._stop.acquire(timeout=POLL_S):
            self._turn()
        if self._daemon is not None:
            self._daemon.close()
        self._turn()

    def _turn(self) -> None:
        if sys.getprofile() is not None:
            sys.setprofile(None)  # Keeps this thread out of a trace with stacks.
        began = monotonic()
        try:
            if self._ended is None:
                self._take(self._source.poll())
                if self._daemon is not None:
                    self._take(self._daemon.poll(self.runner.state))
            self._report()
        except Exception as error:
            self.switch_off(describe(error))
        if (took := monotonic() - began) > _SLOW_TURN_S:
            self.ledger.warn(f"{self._context.control.path} did not answer for {took:.0f} s")

    def _take(self, request: Request | None) -> None:
        if request is not None and self._has_room(request):
            self.runner.submit(request)

    def _has_room(self, request: Request) -> bool:
        config = request.config
        if request.start_step == 0 or not config.selects(self._context.identity.rank):
            return True
        if why := room.why_no_room(self._context.prof_dir(config), config.disk_cap_mb):
            self.ledger.outcome(request.id, "refused", f"no window opens: {why}")
        return why is None

    def _report(self) -> None:
        phase = self.runner.phase
        profiling = phase not in ("idle", "waiting")
        if slower := self._pace.sample(self.runner.windows_opened, profiling=profiling):
            self.ledger.warn(slower)
        for window in self.runner.unfinished:
            if stalled := window.delivery.stalled():
                self.ledger.warn(stalled)
        news = (self._ended or phase, self.ledger.revision, drivers.name)
        if news != self._published or monotonic() - self._published_at >= HEARTBEAT_S:
            self._published, self._published_at = news, monotonic()
            self._publisher.publish(self._status(news[0]))

    def _status(self, state: str) -> status.Status:
        identity, ledger, choice = self._context.identity, self.ledger, self.ledger.choice
        return status.Status(
            version=status.VERSION,
            updated=time.time(),
            host=identity.host,
            pid=identity.pid,
            process_start=self._process_start,
            job=identity.job,
            run=self._context.run,
            rank=identity.rank,
            world_size=identity.world_size,
            mode="file" if self._daemon is None else "daemon",
            daemons={} if self._daemon is None else self._daemon.states,
            state=state,
            step=counter.count,
            step_time_s=self._pace.step_time,
            driver=drivers.name,
            backend=None if choice is None else choice.backend,
            close=None if choice is None else choice.close,
            config_error=ledger.config_error,
            outcomes=list(ledger.outcomes),
            warnings=list(ledger.warnings),
        )
