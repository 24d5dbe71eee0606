"""Writes a rank's stacks when it hangs, and gives it the file for the stack of a fatal signal."""

import os
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from stepscope.base.units import duration
from stepscope.channel import messages
from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.watch import thread_stacks
from stepscope.monitor.watch.stack_requests import StackAnswers
from stepscope.monitor.watch.watcher import Watcher
from stepscope.monitor.writer import ControlWriter
from stepscope.steps.shared_memory import Word
from stepscope.store import stacks
from stepscope.store.files import append, write_atomically
from stepscope.store.status_record import DEBUGGING, IDLE, SUSPENDED, WAITING_FOR_INPUT

_MOST_FROZEN_BYTES = 1 << 20
_UNCOUNTED_S, _UNCOUNTED_STEPS = 60.0, 50
_UNCOUNTED = (
    "after step {}, the job went on with backward passes or graphs, but no step was counted. If "
    "those are its steps, name the function that takes one in STEPSCOPE_STEP"
)


class StackDumps:
    def __init__(self, process: JobProcess, watcher: Watcher, writer: ControlWriter) -> None:
        self._process, self._watcher, self._writer = process, watcher, writer
        self._answers = StackAnswers(process, watcher.vitals.samples, writer)
        self.answer = self._answers.answer
        watcher.vitals.evidence.also_save = self._write_hang
        self._hung_at: int | None = None
        self._froze_at: int | None = None
        self._frozen: Path | None = None
        self._tried_frozen = False
        self._work, self._worked_at = 0.0, 0.0
        self._said_uncounted = False

    def poll(self) -> None:
        config, vitals = self._watcher.config, self._watcher.vitals
        if not config.watch:
            vitals.health.stalled, vitals.health.pause = False, None
            return
        if not self._tried_frozen:
            self._tried_frozen = True
            self._writer.write(stacks.FOLDER, self._open_frozen)
        vitals.poll_the_health(self._watcher.steps.longest_s, config.hang_s)
        self._look_for_a_hang(config.hang_s)

    def close(self) -> None:
        if self._frozen is not None:
            with suppress(OSError):
                if self._frozen.read_bytes().count(b"\n") == 1:
                    self._frozen.unlink()

    def _look_for_a_hang(self, hang_s: float) -> None:
        """A job that runs backward or replays graphs is not hung."""
        process, steps, now = self._process, self._watcher.steps, perf_counter()
        quiet_s = now - process.ticked_at if process.ticked_at else 0
        limit_s = max(hang_s, 2 * steps.recurring_us / 1e6)
        if (work := process.words[Word.WORK_AT]) != self._work:
            self._work, self._worked_at = work, now
            overdue_s = max(_UNCOUNTED_S, _UNCOUNTED_STEPS * (steps.usual_us or 0) / 1e6)
            if quiet_s > min(limit_s, overdue_s) and not self._said_uncounted:
                self._said_uncounted = True
                process.event_log.warn(_UNCOUNTED.format(process.step), loud=False)
        if self._watcher.vitals.health.pause in (IDLE, WAITING_FOR_INPUT, DEBUGGING, SUSPENDED):
            self._worked_at = now
        if min(quiet_s, now - self._worked_at) > limit_s and self._hung_at != process.step:
            self._report_hang(quiet_s)

    def _report_hang(self, quiet_s: float) -> None:
        process, samples = self._process, self._watcher.vitals.samples
        first, self._hung_at = self._hung_at is None, process.step
        start_thread(
            lambda: self._write_hang(thread_stacks.read(process, samples)), lambda why: None
        )
        self._watcher.steps.note("hang", process.step, f"no step for {duration(quiet_s)}")
        process.event_log.warn(
            f"no step for {duration(quiet_s)}, at step {process.step}. To see who waits for whom, "
            f"run: stepscope report {process.context.control.path}",
            loud=first,
        )

    def _write_hang(self, now: thread_stacks.ThreadStacks) -> None:
        process, path = self._process, self._frozen
        self._answers.write("hang.json", "hang", now)
        if not now.holds_the_gil or self._froze_at == process.step:
            return
        self._froze_at, message = process.step, "native code held the GIL for seconds"
        if path is not None and now.found.threads and path.stat().st_size < _MOST_FROZEN_BYTES:
            append(path, stacks.frozen_text([(t.training, t.frames) for t in now.found.threads]))
            message += f"; the stacks are in {path}"
        self._watcher.steps.note("hang", process.step, message)
        process.event_log.warn(message, loud=False)

    def _open_frozen(self, home: Path) -> None:
        context = self._process.context
        path = home / stacks.file_name(context.run, context.identity.rank, "frozen.txt")
        with suppress(FileExistsError):  # The job holds the one that an earlier monitor has made.
            write_atomically(path, stacks.FROZEN_HEADER, replace=False)
        # Nothing will close or flush it when it matters.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_DSYNC | os.O_NONBLOCK)
        self._frozen = path
        self._process.send(messages.FatalFile(), descriptor)
