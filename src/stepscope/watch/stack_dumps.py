"""Writes this rank's stacks when it hangs or is asked, on the control thread."""

import os
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from stepscope.base.signal_errors import ignoring
from stepscope.base.units import duration
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.store import stacks
from stepscope.store.files import write_atomically
from stepscope.watch import fatal_signals
from stepscope.watch.stack_requests import StackRequests
from stepscope.watch.stall_evidence import StallEvidence
from stepscope.watch.watcher import Watcher

_LOOK_EVERY_S = 1.9
_LEADER_MAY_BE_STUCK_S = 5.0
_MOST_FROZEN_BYTES = 1 << 20
_UNCOUNTED_S, _UNCOUNTED_STEPS = 60.0, 50
_UNCOUNTED = (
    "after step {}, the job went on with backward passes or graphs, but no step was counted. If "
    "those are its steps, name the function that takes one in STEPSCOPE_STEP"
)


class StackDumps:
    def __init__(self, context: Context, watcher: Watcher, writer: ControlWriter) -> None:
        self._context = context
        self._watcher = watcher
        self._writer = writer
        self._requests = StackRequests(context, writer)
        self._evidence = StallEvidence(context, writer, watcher.vitals.health)
        self._fatal_signals = ExitStack()
        self._looked_at = perf_counter()
        self._hung_at: int | None = None
        self._frozen: Path | None = None
        self._tried_frozen = False
        self._freezes = 0
        self._work, self._worked_at = (0.0, 0), 0.0
        self._said_uncounted = False

    def poll(self, *, leads: bool) -> str | None:
        """Returns the id of a new request, which the other ranks should hear of."""
        now, config = perf_counter(), self._watcher.config
        quiet_s = now - counter.ticked_at if counter.ticked_at else 0
        if config.watch:
            self._look_for_a_hang(now, quiet_s, config.hang_s)
            self._watcher.vitals.health.poll(self._watcher.steps.longest_s, config.hang_s)
            self._evidence.poll(lambda: self._requests.write("hang.json", "hang"))
        else:
            self._watcher.vitals.health.stalled = False
        if config.watch and not self._tried_frozen:
            self._tried_frozen = True
            self._writer.write(stacks.FOLDER, self._open_frozen)
        if now - self._looked_at < _LOOK_EVERY_S:
            return None
        self._looked_at = now
        self._notice_freeze()
        usual_s = (self._watcher.steps.usual_us or 0) / 1e6
        stalled = quiet_s > _LEADER_MAY_BE_STUCK_S + 2 * usual_s
        request = self._requests.read() if leads or stalled else None
        return request if self._requests.answer(request) else None

    def _look_for_a_hang(self, now: float, quiet_s: float, hang_s: float) -> None:
        """A job that runs backward or replays graphs is not hung."""
        steps, work = self._watcher.steps, (meter.backward_s, meter.replays)
        limit_s = max(hang_s, 2 * steps.recurring_us / 1e6)
        if work != self._work:
            self._work, self._worked_at = work, now
            overdue_s = max(_UNCOUNTED_S, _UNCOUNTED_STEPS * (steps.usual_us or 0) / 1e6)
            if quiet_s > min(limit_s, overdue_s) and not self._said_uncounted:
                self._said_uncounted = True
                self._context.event_log.warn(_UNCOUNTED.format(counter.count), loud=False)
        if min(quiet_s, now - self._worked_at) > limit_s and self._hung_at != counter.count:
            self._report_hang(quiet_s)

    def answer(self, request: str) -> None:
        self._requests.answer(request)

    def close(self) -> None:
        """After the watch has stopped."""
        self._evidence.close()
        self._fatal_signals.close()
        if self._frozen is not None:
            with ignoring(OSError):
                if self._frozen.read_bytes().count(b"\n") == 1:
                    self._frozen.unlink()

    def forget(self) -> None:
        """In the child of a fork."""
        self._fatal_signals.close()

    def _report_hang(self, quiet_s: float) -> None:
        first, self._hung_at = self._hung_at is None, counter.count
        self._requests.write("hang.json", "hang")
        self._watcher.steps.note("hang", counter.count, f"no step for {duration(quiet_s)}")
        self._context.event_log.warn(
            f"no step for {duration(quiet_s)}, at step {counter.count}. To see who waits for whom, "
            f"run: stepscope report {self._context.control.path}",
            loud=first,
        )

    def _open_frozen(self, home: Path) -> None:
        path = home / stacks.file_name(self._context.run, self._context.identity.rank, "frozen.txt")
        write_atomically(path, stacks.frozen_header(meter.thread))
        # Nothing will close or flush it when it matters.
        descriptor = os.open(path, os.O_WRONLY | os.O_DSYNC)
        os.lseek(descriptor, 0, os.SEEK_END)
        self._watcher.frozen_file, self._frozen = descriptor, path
        fatal_signals.write_to(descriptor, self._fatal_signals)

    def _notice_freeze(self) -> None:
        descriptor = self._watcher.frozen_file
        if descriptor is None or self._freezes == self._watcher.freezes:
            return
        self._freezes = self._watcher.freezes
        message = f"native code held the GIL for seconds; the stacks are in {self._frozen}"
        self._watcher.steps.note("hang", counter.count, message)
        self._context.event_log.warn(message, loud=False)
        with ignoring(OSError):
            if os.lseek(descriptor, 0, os.SEEK_CUR) > _MOST_FROZEN_BYTES:
                os.ftruncate(descriptor, len(stacks.frozen_header(meter.thread)))
                os.lseek(descriptor, 0, os.SEEK_END)
