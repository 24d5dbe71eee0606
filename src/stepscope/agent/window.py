"""One window, and the thread that watches its budget, closes it and delivers its trace."""

import ctypes
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from stepscope.agent import budget, main_thread
from stepscope.agent.context import Context
from stepscope.agent.counter import counter
from stepscope.agent.delivery import Delivery
from stepscope.agent.guard import guarded
from stepscope.agent.machine import Prepare, Stop
from stepscope.backends import choose, devices
from stepscope.backends.protocol import Export
from stepscope.store.local import make_private

_WATCH_EVERY_S = 0.05
_NUDGE_AFTER_S = 0.5
_HUNG_AFTER_S = 3.0


class Window:
    def __init__(
        self,
        opening: Prepare,
        context: Context,
        cut_now: Callable[[], None],
        on_full: Callable[[str], None],
    ) -> None:
        self.request = opening.request
        self.owner = threading.current_thread()
        self.delivery = Delivery(opening, context)
        # Set by any thread, through `ask_to_end`; the training thread acts on it.
        self.cut_reason: str | None = None
        self.profiler_free = threading.Event()
        self.delivered = threading.Event()
        self.done = threading.Event()
        self._context = context
        self._cut_now = cut_now
        self._on_full = on_full
        self._stopped = threading.Event()
        self._rescue_now = False
        self._rescued = False
        self._failure: str | None = None
        self._stop = Stop(0, began=False)
        self._recorded = 0
        self._ends_at = float("inf")

        config = self.request.config
        self.choice = context.ledger.choice = choose.choose(config, devices.accelerator_in_use())
        name = f"{context.identity.name}-{time.time_ns()}"
        self._staging = context.control.local_root / "staging" / name
        self.recorder = choose.make_recorder(self.choice, config, self._staging)
        for note in self.choice.notes:
            context.ledger.warn(note, loud=False)
        self._disturbed = context.disturbances.begin(opening.step)
        threading.Thread(target=self._run, name="stepscope-window", daemon=True).start()

    # On the training thread.

    def prepare(self, step: int) -> None:
        if self.choice.backend == "ascend":
            self._make_staging()  # torch_npu writes from the start.
        self.recorder.prepare(step + self.request.config.warmup)

    def record(self, step: int) -> None:
        self.delivery.first_step = step
        if self.request.duration_s is not None:
            self._ends_at = monotonic() + self.request.duration_s
        self.delivery.collections.start()
        self.recorder.record(step)
        self.delivery.calls.start()

    def mark(self, step: int) -> None:
        self._recorded += 1
        self.recorder.mark(step)

    def stop(self, stop: Stop) -> None:
        self._stop = stop
        self.delivery.stop_listening()
        began = time.perf_counter()
        try:
            with guarded(lambda why: self.fail(f"stopping the profiler failed: {why}")):
                self.recorder.stop()
        finally:
            self.delivery.pause_s = time.perf_counter() - began
            self._stopped.set()

    # On any thread.

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    @property
    def time_is_up(self) -> bool:
        return monotonic() >= self._ends_at

    def fail(self, why: str) -> None:
        self._failure = self._failure or why

    def ask_to_end(self, reason: str) -> None:
        """The first reason stands, and none is ever taken back."""
        self.cut_reason = self.cut_reason or reason

    def abandon(self, reason: str) -> None:
        """The training thread will not come back; save what can be saved without it."""
        self.ask_to_end(reason)
        self._rescue_now = True

    # On the window's own thread.

    def _run(self) -> None:
        try:
            with guarded(lambda why: self._context.ledger.warn(f"no limits on the window: {why}")):
                self._watch()
            self._stopped.wait()
            self._close()
        finally:
            self._end()

    def _end(self) -> None:
        self._disturbed.last = counter.count + 1
        self._clear_staging()
        self.delivered.set()
        self.done.set()

    def _clear_staging(self) -> None:
        """Before the outcome is reported, since an exit waits no longer than that."""
        if not self.delivery.keeps_staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _watch(self) -> None:
        factor = budget.CLOSE_FACTOR if self.choice.backend == "kineto" else 1
        limits = budget.Budget(self.request.config, self._context.identity.local_size, factor)
        asked_at = None
        while not self._stopped.wait(_WATCH_EVERY_S):
            sys.setprofile(None)  # Keeps this loop out of a trace with stacks.
            if why := self.cut_reason or limits.out_of_memory() or limits.out_of_time():
                self.ask_to_end(why)
            if self.cut_reason is None:
                continue
            asked_at = asked_at or monotonic()
            waited = monotonic() - asked_at
            if waited > _NUDGE_AFTER_S and self.owner is threading.main_thread():
                main_thread.call_soon(self._cut_now)
            if self._rescue_now or (waited > _HUNG_AFTER_S and limits.out_of_time()):
                self._rescue(f"{self.cut_reason}, and the training thread does not answer")
                return

    def _rescue(self, reason: str) -> None:
        export = None
        with guarded(lambda why: self._context.ledger.warn(f"cannot copy the window: {why}")):
            self._make_staging()
            export = self.recorder.rescue()
        if export is None:
            self._context.ledger.warn(
                f"the window cannot be saved until the job takes another step: {reason}"
            )
        else:
            self._rescued = True
            self._deliver(export, Stop(self._recorded, reason=reason))
        if self._rescue_now:
            self._end()

    def _close(self) -> None:
        export = None
        with guarded(lambda why: self.fail(f"no local folder for the trace: {why}")):
            self._make_staging()
        try:
            with guarded(lambda why: self.fail(f"exporting the trace failed: {why}")):
                keep = self._stop.began and not self._failure and not self._rescued
                export = self.recorder.export(keep=keep)
        finally:
            self.profiler_free.set()
        _return_freed_memory()
        self._disturbed.last = counter.count + 1  # The delivery may never end.
        if export is not None:
            self._deliver(export, self._stop)
        elif not self._rescued:
            why = self._failure or f"the window ended in its warm-up: {self._stop.reason}"
            self._clear_staging()
            self.delivery.report_failure(f"no trace: {why}")

    def _deliver(self, export: Export, stop: Stop) -> None:
        with guarded(self.delivery.report_failure):
            try:
                self.delivery.copy(export, self.choice, stop)
            finally:
                self._clear_staging()
            if why := self.delivery.why_no_room():
                self._on_full(why)
            self.delivered.set()
            self.delivery.analyse_and_report()

    def _make_staging(self) -> None:
        make_private(self._staging, self._context.control.local_root)


def _return_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that the close has just freed."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
