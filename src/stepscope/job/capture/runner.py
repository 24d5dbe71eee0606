"""Feeds the state machine, and carries out its actions."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic

from stepscope.config.model import Request
from stepscope.errors import StepscopeError
from stepscope.job.backends import ascend, user_profiler
from stepscope.job.backends.registry import current_backend
from stepscope.job.capture import state_machine
from stepscope.job.capture.window import Window
from stepscope.job.native import close_thread, gate_trust, signals
from stepscope.job.step_counter import counter
from stepscope.protocol.context import Context, EventLog
from stepscope.store.control import CONFIG_NAME
from stepscope.util import threads
from stepscope.util.environment import STEP
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import RLock

# A window that is asked for at an exact step is worth this long a wait for the one before it.
_GRACE_S = 0.5
_MAKE_WAY_S = 30.0
_DEVICE_WAIT_S = 5.0
_MOST_STALLED = 4
_USER_PROFILER = "the job's own profiler is running"
_NPU_MONITOR = "dyno npu-monitor has the profiler, until --npu-monitor-stop"
_INTERRUPTED = "the job was interrupted"
_GATE_CHECK = "this build of torch is new to stepscope, and a helper is trying a window on it"
_WATCHING = "the numerics watch is on"
_WRITING = "the last window is still being written"


def _hint() -> str:
    hint = f". For a server with many threads, leave out {STEP} and capture with --seconds"
    return hint if os.environ.get(STEP) else ""


class _ThreadExit:
    """Kept in a thread's local storage, it runs on that thread as the thread ends."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._pid = os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._pid:  # A fork frees it too, in a child that has no such thread.
            self._callback()


class Runner:
    def __init__(self, context: Context, *, blocked: str | None = None) -> None:
        self._context = context
        # Why no window can open in this process.
        self.blocked = blocked
        self._state = state_machine.State()
        # Held only around the pure machine, so the training thread never waits on I/O for it.
        self._lock = RLock()
        # Held by whoever starts, marks or stops a window.
        self._turn = RLock()
        self._acting = False
        # It was stopped in mid-step, and has left something on the training thread.
        self._cut_window: Window | None = None
        self._local = threading.local()
        self._forgotten = False
        self._window: Window | None = None
        self._windows: list[Window] = []
        self.windows_opened = 0

    # On any thread.

    def submit(self, request: Request) -> None:
        rank, window = self._context.identity.rank, self._window
        if window is not None and window.request.config.watches_numerics:
            if request.trigger is not None:
                self._context.event_log.outcome(request.id, "ignored", _WATCHING)
                return
            window.ask_to_end("a newer request replaced it")
        self._apply(lambda state: state_machine.on_request(state, counter.count, request, rank))

    def renumbered(self) -> None:
        self._apply(lambda state: state_machine.on_renumber(state, counter.count))

    def drop_pending(self, why: str, *, loud: bool, of: Request | None = None) -> None:
        def drop(state: state_machine.State) -> state_machine.Result:
            if of is None or (state.pending is not None and state.pending.request is of):
                return state_machine.drop_pending(state, why, loud=loud)
            return state, []

        self._apply(drop)

    @property
    def unfinished(self) -> list[Window]:
        return [window for window in self._windows if not window.done.is_set()]

    @property
    def state(self) -> state_machine.State:
        return self._state

    @property
    def phase(self) -> str:
        state = self._state
        if state.open is not None and state.open.request.config.watches_numerics:
            return "watching"
        if state.open is not None:
            return "warm-up" if state.open.warmup_left else "recording"
        if self._writing():
            return "writing"
        return "waiting" if state.pending is not None else "idle"

    @property
    def has_the_profiler(self) -> bool:
        return any(not window.profiler_free.is_set() for window in self._windows)

    def _writing(self) -> list[Window]:
        return [w for w in self._windows if not w.delivered.is_set() and not w.delivery.stalled()]

    def make_way(self, reason: str) -> None:
        """Ends the window, since the job needs something that it holds."""
        self.cut(reason, wait_s=_DEVICE_WAIT_S)
        if (window := self._window) is not None and window.owner is not threading.current_thread():
            deadline = monotonic() + _MAKE_WAY_S
            while not window.stopped and monotonic() < deadline:
                window.profiler_free.wait(0.01)
        if window is not None and not window.stopped:
            window.fail(f"{reason}, and the profiler could not be stopped there")
        for closing in self._windows:
            if closing.stopped:
                closing.profiler_free.wait(10 * _MAKE_WAY_S)

    def cut(self, reason: str, *, wait_s: float = 0.0) -> None:
        """Ends the open window now, or else with its step. `wait_s` is for a busy device."""
        with self._turn:
            if (window := self._window) is not None:
                window.ask_to_end(reason)
                self._cut(window, window.cut_reason or reason, wait_s)

    def _cut(self, window: Window, reason: str, wait_s: float = 0.0) -> None:
        with self._turn:
            if window is not self._window or self._forgotten or not window.recorder.can_cut(wait_s):
                return
            self._cut_window = window
            self._apply(partial(state_machine.cut, reason=reason))
            # The machine may have moved on already, if this has interrupted our own step.
            self._stop(state_machine.Stop(window.steps_recorded, reason=reason))

    # On the training thread.

    def on_step(self) -> None:
        if not current_backend().unsafe_to_switch():
            self._take_turn(self._step)

    def open_now(self, request: Request) -> None:
        if self._window is not None:
            raise StepscopeError("a window is already open")
        self.submit(request)
        if not current_backend().unsafe_to_switch():
            self._take_turn(partial(self._open_if_due, counter.count, exact=True))

    def forget(self) -> bool:
        """Drops the windows in the child of a fork.

        Returns whether the parent was using the profiler.
        """
        self._forgotten = True
        if self.windows_opened:
            atexit.register(close_thread.cancel_torchs_exit_handlers)
        for window in self.unfinished:
            window.forget()
        return self.has_the_profiler

    def _take_turn(self, act: Callable[[], None]) -> None:
        with self._turn:
            if self._acting:
                return
            try:
                self._acting = True
                act()
            except BaseException:
                # Such as Ctrl-C between two of our calls. The job may catch it and train on.
                self.cut(_INTERRUPTED, wait_s=_DEVICE_WAIT_S)
                if self._window is None:
                    self._apply(partial(state_machine.cut, reason=_INTERRUPTED))
                raise
            finally:
                self._acting = False

    def _step(self) -> None:
        step, window, cut = counter.count, self._window, self._cut_window
        if cut is not None:
            self._cut_window = None
            self._apply(lambda state: (state, []))  # The next steps need not wake us for it.
            cut.leave_thread()
        if window is not None and window.owner is not threading.current_thread():
            self.cut("the job's steps moved to another thread" + _hint())
            return
        if window is not None and self._state.open is None:
            self._stop(state_machine.Stop(window.steps_recorded, reason=_INTERRUPTED))
        elif window is not None:
            advance = partial(
                state_machine.advance,
                step=step,
                cut_reason=window.cut_reason,
                time_is_up=window.has_run_its_course(),
            )
            if advance(self._state)[0].open is not None or window.can_stop():
                self._apply(advance)
        self._open_if_due(step)

    def _open_if_due(self, step: int, *, exact: bool = False) -> None:
        state = self._state
        if state.pending is None or not state_machine.is_due(state, step):
            return
        if exact or state.pending.start == step:
            for window in self._writing():
                window.delivered.wait(_GRACE_S)
        if why := self.blocked or self._too_many_stalled():
            self.drop_pending(why, loud=True)
            return
        obstacle = self._obstacle()
        self._apply(lambda state: state_machine.try_open(state, step, obstacle))

    def _obstacle(self) -> str | None:
        if user_profiler.running():
            return _USER_PROFILER
        if ascend.npu_monitor_has_the_profiler():
            return _NPU_MONITOR
        if gate_trust.is_being_checked() and current_backend().needs_the_gate:
            return _GATE_CHECK
        return _WRITING if self._writing() else None

    def _too_many_stalled(self) -> str | None:
        stalled = sum(bool(window.delivery.stalled()) for window in self.unfinished)
        return f"{stalled} traces still wait for a folder" if stalled >= _MOST_STALLED else None

    def _apply(self, change: Callable[[state_machine.State], state_machine.Result]) -> None:
        with self._lock:
            self._state, actions = change(self._state)
            counter.wake_at = 0 if self._cut_window else state_machine.wake_step(self._state)
        for action in actions:
            if isinstance(action, state_machine.Note):
                self._context.event_log.outcome(
                    action.request.id, action.kind, action.message, loud=action.loud
                )
            elif isinstance(action, state_machine.Stop):
                self._stop(action)
            else:
                with guarded(partial(self._failed, action)):
                    self._drive(action)

    def _drive(
        self, action: state_machine.Prepare | state_machine.Record | state_machine.Mark
    ) -> None:
        if isinstance(action, state_machine.Prepare):
            self._open(action)
        if (window := self._window) is None:
            return
        drive = {state_machine.Prepare: window.prepare, state_machine.Record: window.record}
        try:
            drive.get(type(action), window.mark)(action.step)
        finally:
            if window.profiler_free.is_set():
                window.undo_late_start()

    def _open(self, opening: state_machine.Prepare) -> None:
        event_log, request = self._context.event_log, opening.request
        late = f", not {opening.planned} as planned" if opening.step != opening.planned else ""
        if request.origin == CONFIG_NAME:
            self._context.last_opened = request.id
        event_log.outcome(request.id, "opened", f"the window opens at step {opening.step}{late}")
        on_full = partial(self.drop_pending, loud=True, of=request)
        window = Window(opening, self._context, self._cut, on_full)
        self._windows, self._window = [*self.unfinished, window], window
        self.windows_opened += 1
        if user_profiler.running():  # A signal's handler has started it since we looked.
            self.cut(user_profiler.OWN_PROFILER)
        if window.owner is not threading.main_thread() and not hasattr(self._local, "exit"):
            self._local.exit = _ThreadExit(partial(self._thread_ended, window.owner))

    def _thread_ended(self, thread: threading.Thread) -> None:
        # Python is taking this thread apart. From 3.13, much work here can corrupt its heap.
        if (window := self._window) is not None and window.owner is thread:
            reason = "the training thread ended" + _hint()
            if sys.version_info >= (3, 13) and window.recorder.any_thread_can_cut:
                window.ask_to_end(reason)
                window.owner_has_ended = True
                return
            with guarded(self._context.event_log.warn):
                self.cut(reason, wait_s=_DEVICE_WAIT_S)

    def _stop(self, stop: state_machine.Stop) -> None:
        if (window := self._window) is not None:
            window.stop(stop, between_steps=window is not self._cut_window)
            self._window = None

    def _failed(
        self, action: state_machine.Prepare | state_machine.Record | state_machine.Mark, why: str
    ) -> None:
        why = f"the profiler failed at step {action.step}: {why}"
        if self._window is not None:
            self._window.fail(why)
        elif isinstance(action, state_machine.Prepare):
            self._context.event_log.outcome(action.request.id, "failed", f"no trace: {why}")
        self._apply(partial(state_machine.cut, reason=why))


# The end of the job: save what was recorded, within a bounded wait.


WAIT_SETTING = "STEPSCOPE_EXIT_WAIT"
_DEFAULT_WAIT_S = 60.0
_STOP_WITHIN_S = 5.0


@contextmanager
def ignoring_sigterm() -> Iterator[None]:
    """Ignores SIGTERM meanwhile.

    When a rank dies, its launcher terminates the others, which are leaving already.

    A handler of the job's own stays in place.
    """
    on_main = threading.current_thread() is threading.main_thread()
    unhandled = on_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if unhandled:
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        if unhandled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def finish_windows(runner: Runner, event_log: EventLog) -> None:
    """Saves the open windows at exit, within a bounded wait.

    Whatever a signal's handler raises meanwhile, such as a second Ctrl-C, means now.
    """
    why = "the job ended, and the wait for the trace was interrupted"
    try:
        limit = _wait_limit(event_log)
        if not limit:
            close_thread.halt()  # Before the cut, so that no close begins.
        _wait(runner, monotonic(), limit)
        why = f"the job ended and {limit:g} s ({WAIT_SETTING}) passed"
    finally:
        _halt_the_close()
        for window in runner.unfinished:
            if not window.stopped:
                window.forget()
                why = "the job ended in mid-step, where the profiler could not be stopped safely"
            if not window.delivery.reported:
                window.delivery.give_up(window.delivery.stalled() or why)


def park_stuck_threads() -> None:
    """Puts our stuck threads to sleep for good.

    One that came back from torch while the interpreter ends would abort the process.
    """
    for thread in threads.end_calls_with_a_timeout():
        signals.put_to_sleep_for_good(thread.ident)


def _wait(runner: Runner, began: float, limit: float) -> None:
    runner.drop_pending("the job ended", loud=False)
    for window in runner.unfinished:
        window.hurried = True
    runner.cut("the job ended", wait_s=min(limit, _STOP_WITHIN_S))
    for window in runner.unfinished:
        while _worth_waiting(window, monotonic() - began, limit):
            window.done.wait(0.02)


def _worth_waiting(window: Window, waited: float, limit: float) -> bool:
    if window.done.is_set() or window.delivery.reported or window.delivery.stalled():
        return False
    return waited < (limit if window.stopped else min(limit, _STOP_WITHIN_S))


def _halt_the_close() -> None:
    # It takes milliseconds, and to leave it half done could abort the process.
    while True:
        with suppress(KeyboardInterrupt, SystemExit):
            return close_thread.halt()


def _wait_limit(event_log: EventLog) -> float:
    setting = os.environ.get(WAIT_SETTING, "").strip()
    with ignoring(ValueError):
        if not setting or float(setting) >= 0:
            return float(setting or _DEFAULT_WAIT_S)
    event_log.warn(f"{WAIT_SETTING} is {setting!r}, expected seconds; using {_DEFAULT_WAIT_S:g}")
    return _DEFAULT_WAIT_S
