"""One window, and the thread that watches its budget, closes it and delivers its trace."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic

from stepscope.config.model import SWITCHES, Choice, Config, Request
from stepscope.errors import StepscopeError
from stepscope.job.backends import profile_hook, user_profiler
from stepscope.job.backends.backend import Backend, Export
from stepscope.job.backends.registry import current_backend
from stepscope.job.capture.collectors import Collectors
from stepscope.job.capture.delivery import Delivery
from stepscope.job.capture.state_machine import Prepare, Stop
from stepscope.job.step_counter import counter, meter
from stepscope.procfs.memory import free_bytes, headroom_bytes, resident_bytes
from stepscope.protocol.context import Context, StepRange
from stepscope.protocol.shared_memory import NEVER, Word
from stepscope.store.files import make_private
from stepscope.util import threads
from stepscope.util.guard import guarded
from stepscope.util.libc import return_freed_memory
from stepscope.util.threads import Flag

# The memory and time that a window may take.


_OVERRUN_FACTOR = 3
_SHORTEST_OVERRUN_S = 1.0


class WindowGrowth:
    """How much the process has grown since a window opened, apart from the job's activations.

    Those come and go within a step, so it compares the ends of steps. In mid-step it counts only
    what exceeds the job's own peak.
    """

    def __init__(self, usual_step_s: float | None) -> None:
        """Starts to measure, on the training thread, between two steps."""
        self._at_opening = self._at_step_end = self._peak = resident_bytes()
        self._headroom = headroom_bytes()
        self._step_began = monotonic()
        self._step_s = usual_step_s or float("inf")

    def step_ended(self) -> None:
        began, self._step_began = self._step_began, monotonic()
        self._step_s = self._step_began - began
        self._at_step_end = resident_bytes()

    def bytes(self) -> int:
        now, at_step_end = resident_bytes(), self._at_step_end
        usual_s = max(_OVERRUN_FACTOR * self._step_s, _SHORTEST_OVERRUN_S)
        ceiling = self._peak
        if monotonic() - self._step_began < usual_s:
            # A step's own peak may lie between two of our samples.
            ceiling, self._peak = at_step_end + self._headroom, max(self._peak, now)
        return max(at_step_end - self._at_opening, 0) + max(now - max(ceiling, at_step_end), 0)


class Budget:
    def __init__(self, config: Config, local_ranks: int, needed_bytes: Callable[[], int]) -> None:
        self._started = monotonic()
        self._seconds = config.max_window_s + (config.seconds or 0)
        if config.watches_numerics and "max_window_s" not in config.changed:
            self._seconds = float("inf")
        self._needed_bytes = needed_bytes
        free = free_bytes()
        share_mb = float("inf") if free is None else free / 4 / local_ranks / 2**20
        self._memory_mb = config.max_memory_mb or share_mb

    def out_of_time(self) -> str | None:
        if monotonic() - self._started > self._seconds:
            return f"it passed its time limit of {self._seconds:g} s (max_window_s)"
        return None

    def out_of_memory(self) -> str | None:
        if (needed_mb := self._needed_bytes() / 2**20) > self._memory_mb:
            return (
                f"it needs about {needed_mb:.0f} MB to close, over its memory budget of "
                f"{self._memory_mb:.0f} MB (max_memory_mb)"
            )
        return None


_WATCH_EVERY_S = 0.05
# A window that has to end gets this long to do so with a whole step.
_CUT_AFTER_S = 0.5
_CLEAR_OF_THE_NEXT_S = 2.0
_SHORT_STEP_S = 0.001
# A device gets this long, and a few steps' time, to finish what the host has launched.
_DEVICE_FINISHES_WITHIN_S, _STEPS_AHEAD = 5.0, 3
_NEVER_IDLE = (
    "the device does not finish its work between two steps, as when a receive is posted ahead, "
    "and torch_npu's stop would wait for ever"
)
_OF_VALUES = Choice("numerics", (), "stock", "it looks at values, and has no profiler")
_NO_STEP = "the training thread does not answer with a step"


class Window:
    def __init__(
        self,
        opening: Prepare,
        context: Context,
        cut: Callable[["Window", str], None],
        on_full: Callable[[str], None],
    ) -> None:
        self._backend = backend = current_backend()
        config, hook_notes = _leave_python_hook(_as_served(opening.request), backend)
        self.request = replace(opening.request, config=config)
        self.owner = threading.current_thread()
        self._collectors = Collectors(config, samples=not opening.request.without_steps)
        opening = replace(opening, request=self.request)
        self.delivery = Delivery(opening, context, backend, self._collectors)
        # Set by any thread, through `ask_to_end`.
        self.cut_reason: str | None = None
        self.hurried = self.owner_has_ended = False
        self.profiler_free = Flag()
        self.delivered = Flag()
        self.done = Flag()
        self._context = context
        self._cut = cut
        self._on_full = on_full
        self._stopped = Flag()
        self._failure: str | None = None
        self._stop = Stop(0, began=False)
        # An exception of the job's may interrupt the opening anywhere.
        self._has_thread = self._records = False
        self.steps_recorded = self._steps_held_open = 0
        self._ends_at = float("inf")
        self._step_s = meter.words[Word.FASTEST_STEP_S] or _SHORT_STEP_S
        self._growth = WindowGrowth(meter.words[Word.STEP_S] or None)
        # They stay until the profiler is free.
        self._patches = ExitStack()

        choice = _OF_VALUES if config.numerics else backend.choose(config)
        notes = (*choice.notes, *hook_notes, *config.ignored_switches)
        self.choice = context.choice = replace(choice, notes=notes)
        name = f"{context.identity.name}-{time.time_ns()}"
        self._staging = context.control.local_root / "staging" / name
        self._numerics = None
        if config.numerics:
            from stepscope.job.numerics.recorder import NumericsRecorder

            self._numerics = NumericsRecorder(config, self._staging, context.identity.rank)
        self.recorder = self._numerics or backend.recorder(self.choice, config, self._staging)
        for note in self.choice.notes:
            context.event_log.warn(note, loud=False)
        self._profiled = StepRange(opening.step)
        if not config.watches_numerics:
            context.profiled_steps.append(self._profiled)

    # On the training thread.

    def prepare(self, step: int) -> None:
        threads.Thread("stepscope-window", self._run)
        self._has_thread = True
        config = self.request.config
        if self._numerics is not None:
            return
        meter.is_traced = True
        if not self._device_finishes():
            raise StepscopeError(_NEVER_IDLE)
        self._collectors.before_start()
        if self._backend.writes_while_recording:
            self._make_staging()
        if self._collectors.take_python_hook or self._backend.python_tracing(config):
            profile_hook.yield_to_the_job(self._patches, user_profiler.make_way)
        user_profiler.yield_to_tensor_swaps(self._patches)
        self.recorder.prepare(step + config.warmup)

    def record(self, step: int) -> None:
        self._growth.step_ended()
        self.delivery.first_step = step
        if seconds := self.request.config.seconds:
            self._ends_at = monotonic() + seconds
        self.recorder.record(step)
        self._records = True
        self._collectors.start()

    def mark(self, step: int) -> None:
        self._growth.step_ended()
        self.steps_recorded += 1
        self.recorder.mark(step)

    def can_stop(self) -> bool:
        """Tells, between two steps, whether the window can stop.

        Each try costs the job a wait, so they come ever more seldom.
        """
        held = self._steps_held_open
        if held.bit_count() <= 1 and self._device_finishes():
            if held:
                note = f"the last step also holds the next {held}, since the device was never idle"
                self.choice = replace(self.choice, notes=(*self.choice.notes, note))
            return True
        self._steps_held_open += 1
        self._context.event_log.warn(f"the window stays open: {_NEVER_IDLE}")
        return False

    def _device_finishes(self) -> bool:
        wait_s = _DEVICE_FINISHES_WITHIN_S + _STEPS_AHEAD * meter.words[Word.STEP_S]
        return not self._backend.stop_waits_for_the_device or self.recorder.can_cut(wait_s)

    def undo_late_start(self) -> None:
        """Undoes a start that went on after a signal's handler had stopped the window."""
        self._patches.close()
        self._collectors.stop()
        meter.is_traced = False
        self.recorder.stop(between_steps=False)
        self.recorder.export(keep=False)

    def leave_thread(self) -> None:
        self._collectors.stop()
        self.recorder.leave_thread()

    # On the training thread, or on one where the recorder `can_cut`.

    def stop(self, stop: Stop, *, between_steps: bool) -> None:
        if self.stopped:
            return
        self._stop = stop
        began = time.perf_counter()
        self._collectors.stop()
        with guarded(lambda why: self.fail(f"stopping the profiler failed: {why}")):
            self.recorder.stop(between_steps=between_steps)
        meter.is_traced = False
        if between_steps:
            self._collectors.after_stop()
        self.delivery.pause_s = time.perf_counter() - began
        self._stopped.set()
        if not self._has_thread:
            self.delivery.report_failure(f"no trace: the window ended as it opened: {stop.reason}")
            self.profiler_free.set()
            self._end()

    def forget(self) -> None:
        """Leaves the profiler unfinished: in the child of a fork, or at exit."""
        self._patches.close()
        self._collectors.forget()
        if not self.stopped:
            self.recorder.forget()

    # On any thread.

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def has_run_its_course(self) -> bool:
        """Tells whether the window is done. Call it on the training thread, between two steps."""
        has_its_answer = self._numerics is not None and self._numerics.judge_the_step()
        return has_its_answer or monotonic() >= self._ends_at

    def fail(self, why: str) -> None:
        self._failure = self._failure or why

    def ask_to_end(self, reason: str) -> None:
        """Asks the window to end. The first reason stands, and none is ever taken back."""
        self.cut_reason = self.cut_reason or reason

    # On the window's own thread.

    def _run(self) -> None:
        try:
            with guarded(
                lambda why: self._context.event_log.warn(f"no limits on the window: {why}")
            ):
                self._watch()
            self._stopped.wait()
            self._close()
        finally:
            # What has not gone on, for want of a saved trace, still has requests to withdraw.
            self._collectors.go_on(lambda: False)
            self._end()

    def _end(self) -> None:
        self._profiled.last = counter.count + 1
        self._clear_staging()
        self.delivered.set()
        self.done.set()
        self._context.event_log.on_news()

    def _clear_staging(self) -> None:
        """Removes the staging folder before the outcome is reported, since an exit waits
        no longer.
        """
        if not self.delivery.keeps_staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _watch(self) -> None:
        budget = Budget(
            self.request.config,
            self._context.identity.local_size,
            lambda: self.recorder.bytes_to_close(self._growth.bytes()),
        )
        asked_at = None
        while not self._stopped.wait(_WATCH_EVERY_S):
            profile_hook.leave_trace()
            if why := self.cut_reason or budget.out_of_memory() or budget.out_of_time():
                self.ask_to_end(why)
                asked_at = asked_at or monotonic()
                if self.owner_has_ended:
                    self._cut(self, why)
                elif monotonic() - asked_at > _CUT_AFTER_S:
                    self._cut(self, f"{self.cut_reason}, and {_NO_STEP}")

    def _close(self) -> None:
        export = None
        with guarded(lambda why: self.fail(f"no local folder for the trace: {why}")):
            self._make_staging()
        try:
            with guarded(lambda why: self.fail(f"exporting the trace failed: {why}")):
                keep = self._records and not self._failure
                # A window that was interrupted as this thread started has been ended without it.
                # The threads that an export stops may be the next window's by now.
                if self._has_thread:
                    export = self.recorder.export(keep=keep)
        finally:
            self._patches.close()
            self.profiler_free.set()
        return_freed_memory()
        self._collectors.after_close()
        self._profiled.last = counter.count + 1  # The delivery may never end.
        self._context.event_log.on_news()
        if export is not None:
            self._deliver(export)
        elif not self.delivery.reported:
            when = "as it opened" if self._stop.began else "in its warm-up"
            why = self._failure or f"the window ended {when}: {self._stop.reason}"
            self._clear_staging()
            self.delivery.report_failure(f"no trace: {why}")

    def _go_on(self) -> None:
        """Records what follows the window.

        That takes seconds, in which the job may be killed, so the capture is saved whole before.
        """
        if self._may_go_on():
            self._profiled.last = NEVER
            self.delivery.report_going_on()
        self._collectors.go_on(self._may_go_on)
        self._profiled.last = counter.count + 1
        self._context.event_log.on_news()
        self.delivery.save_again()

    def _may_go_on(self) -> bool:
        """Tells whether sampling may go on: not after a cut, nor ahead of an exit or the next
        window.
        """
        steps_to_next = counter.wake_at - counter.count
        return (
            self._stop.reason is None
            and not self.hurried
            and steps_to_next * self._step_s > _CLEAR_OF_THE_NEXT_S
        )

    def _deliver(self, export: Export) -> None:
        with guarded(self.delivery.report_failure):
            try:
                self.delivery.copy(export, self.choice, self._stop)
            finally:
                self._clear_staging()
            if self._collectors.going_on:
                self._go_on()
            if why := self.delivery.why_unwritable():
                self._on_full(why)
            self.delivered.set()
            self.delivery.analyse_and_report()

    def _make_staging(self) -> None:
        make_private(self._staging, self._context.control.local_root)


def _as_served(request: Request) -> Config:
    # A look at values needs steps, and leaves no trace to describe or to parse.
    config = request.config
    if config.numerics and request.without_steps:
        return config.with_values(numerics=False, save_tensors=False)
    if config.numerics:
        return config.with_values(**dict.fromkeys((*SWITCHES, "analyse"), False))
    return config


def _leave_python_hook(config: Config, backend: Backend) -> tuple[Config, list[str]]:
    """Drops the switches that cannot have Python's profile hook, with a note for each."""
    switches = backend.python_tracing(config)
    if not switches:
        return config, []
    why = backend.why_no_python_tracing()
    if profile_hook.in_use():
        why = "the job's own Python profiler is running"
    if why is None:
        return config, []
    notes = [f"{name} is ignored: {why}" for name in switches]
    return config.with_values(**dict.fromkeys(switches, False)), notes
