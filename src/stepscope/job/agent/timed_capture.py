"""A capture by the clock, in a process that takes no steps.

Every thread is sampled for the whole time. torch traces only one, so the first that calls a module
opens a window, and all that it does until the time is up is that window's one step.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from stepscope.config.model import Request
from stepscope.job import patching
from stepscope.job.backends import user_profiler
from stepscope.job.capture import runner
from stepscope.job.capture.collectors import StackSamples
from stepscope.job.capture.runner import Runner
from stepscope.job.patching import Patch
from stepscope.job.step_counter import meter
from stepscope.protocol.context import Context, EventLog, why_unwritable
from stepscope.protocol.shared_memory import Word
from stepscope.store import capture
from stepscope.util import threads
from stepscope.util.guard import guarded
from stepscope.util.unpatched import RLock

_NEXT_CALL_WITHIN_S = 1.0
_SAVED_WITHIN_S = 5.0
_ONE_STEP = {"seconds": None, "active": 1, "warmup": 0, "repeat": 1, "every": None}
_TIME_IS_UP = "its time was up"


class TimedCapture:
    def __init__(self, context: Context, request: Request, run: str, *, traces: bool) -> None:
        # `run` is the same on every rank, and so is the capture's folder.
        self._event_log, self._request, self._config = context.event_log, request, request.config
        self._context = replace(context, event_log=EventLog(), run=run)
        self._runner = Runner(self._context)
        self._undo, self._traces = ExitStack(), traces
        # Held while the window opens, so that `end` never comes in between.
        self._opening = RLock()
        self._owner: threading.Thread | None = None
        self._ends_at = monotonic() + (request.config.seconds or 0)
        self._wanted, self._closing = True, False
        self.running = True
        self._thread = threads.Thread("stepscope-sampler", self._run)

    # On the job's threads.

    def end(self, reason: str) -> bool:
        """Returns whether the profiler is free."""
        with self._opening:
            self._wanted = False
        self._runner.drop_pending(reason, loud=False)
        self._runner.make_way(reason)
        return self._runner.state.open is None

    def finish(self) -> None:
        self._wanted = False
        runner.finish_windows(self._runner, self._event_log)
        self._thread.join(_SAVED_WITHIN_S)
        runner.park_stuck_threads()

    def forget(self) -> bool:
        """Drops the capture in the child of a fork.

        Returns whether the parent was using the profiler.
        """
        self._wanted, user_profiler.on_claim = False, None
        self._undo.close()
        return self._runner.forget()

    def _around_a_module(self, applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @patching.never_compiled
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not patching.is_tracing() and applied.on and (self._owner is None or self._closing):
                patching.outside_compiler(self._open_or_close)
            return original(module, *args, **kwargs)

        return call

    def _open_or_close(self) -> None:
        with self._opening, guarded(self._event_log.warn):
            if self._owner is None and self._wanted and not self._closing:
                self._owner, user_profiler.on_claim = threading.current_thread(), self._make_way
                limit_s = self._ends_at - monotonic() + self._config.max_window_s
                config = self._config.with_values(**_ONE_STEP, max_window_s=limit_s)
                self._runner.open_now(replace(self._request, config=config, without_steps=True))
            elif self._owner is threading.current_thread() and self._runner.state.open:
                self._runner.on_step()

    def _make_way(self, reason: str) -> None:
        with guarded(self._event_log.warn):
            self._runner.make_way(reason)

    # On its own thread.

    def _run(self) -> None:
        with guarded(lambda why: self._event_log.outcome(self._request.id, "failed", why)):
            self._capture()
        self.running = False
        self._event_log.on_news()

    def _capture(self) -> None:
        prof_dir = self._context.prof_dir(self._config)
        if why := why_unwritable(self._context, self._config):
            self._event_log.outcome(self._request.id, "refused", f"nothing is captured: {why}")
            return
        self._event_log.outcome(self._request.id, "opened", "recording by the clock")
        samples = StackSamples(self._config, (meter.thread, int(meter.words[Word.THREAD])))
        with self._undo:
            if self._traces and hasattr(sys.modules.get("torch"), "nn"):
                from stepscope.job.backends.ranges import patch_module_call

                patch_module_call(self._undo, self._around_a_module)
            try:
                samples.without_steps(lambda: self._wanted and monotonic() < self._ends_at)
            finally:
                self._close()
        self._save(samples, prof_dir)

    def _close(self) -> None:
        with self._opening:
            self._closing = True
        self._runner.drop_pending(_TIME_IS_UP, loud=False)
        cut_at = monotonic() + _NEXT_CALL_WITHIN_S
        for window in self._runner.unfinished:
            while not window.done.wait(0.05):
                if monotonic() > cut_at and not window.stopped:
                    self._runner.cut(_TIME_IS_UP)

    def _save(self, samples: StackSamples, prof_dir: Path) -> None:
        rank, name = self._context.identity.rank, capture.capture_name(self._context.run, 0)
        last = next(reversed(self._context.event_log.outcomes), None)
        trace = Path(last.trace) if last is not None and last.trace else None
        if trace is not None and self._owner is not None:
            folder = trace.parent
            note = f"The trace has the operators of one thread, {self._owner.name}."
        else:
            folder = capture.claim_folder(prof_dir, name, rank, self._context.control.access)
            if last is not None:
                why = last.message
            elif self._traces:
                why = "no module was called, so the job is idle or still starting"
            else:
                why = "a role that takes no steps gets one only with --seconds"
            note = f"There is no trace: {why}."
        samples.warnings.append(note)
        (saved,) = samples.save(folder / f"rank{rank}")
        message = f"saved {self._config.seconds:g} s to {trace or saved}"
        self._event_log.outcome(
            self._request.id, "saved", message, capture=name, trace=str(trace or saved)
        )
