"""Decides what the status says and when it is written, on the control thread."""

import time
from time import monotonic

from stepscope.backends.registry import current_backend
from stepscope.capture.runner import Runner
from stepscope.cluster.coordinator import Coordinator
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.steps.counter import counter
from stepscope.steps.selection import selection
from stepscope.store import status
from stepscope.watch.watcher import Watcher

HEARTBEAT_S = 2.0
_UNWATCHED_HEARTBEAT_S = 5.0
_ENDING = ("exiting", "exited")


class StatusReporter:
    def __init__(
        self,
        context: Context,
        runner: Runner,
        watcher: Watcher,
        writer: ControlWriter,
        coordinator: Coordinator | None,
    ) -> None:
        self._context = context
        self._runner = runner
        self._watcher = watcher
        self._step_times = context.step_times
        self._writer = writer
        self._coordinator = coordinator
        self._process_start = status.process_start(context.identity.pid)
        self._news: object = None
        self._beat_at = float("-inf")

    def report(self, ended: str | None, daemons: dict[str, str] | None) -> None:
        event_log, runner, phase = self._context.event_log, self._runner, self._runner.phase
        profiling = phase not in ("idle", "waiting")
        if slower := self._step_times.sample(runner.windows_opened, profiling=profiling):
            event_log.warn(". ".join(filter(None, [slower, current_backend().after_a_window])))
        for window in runner.unfinished:
            if why := window.delivery.stalled():
                event_log.warn(why)
        vitals = self._watcher.vitals
        vitals.out_of_memory.write(self._context, self._writer)
        stalled, crash = vitals.health.stalled, vitals.endings.crash(exiting=ended in _ENDING)
        busy = vitals.health.runs_the_model
        news = (ended or phase, event_log.revision, selection.name, stalled, crash, busy)
        lively = self._watcher.config.watch or self._coordinator is not None or phase != "idle"
        beat = monotonic() - self._beat_at >= (HEARTBEAT_S if lively else _UNWATCHED_HEARTBEAT_S)
        has_news = news != self._news
        if not has_news and not beat:
            return
        now = self._status(news[0], daemons)
        # With several ranks, the node's leader writes one heartbeat for all its ranks. In a stall,
        # the leader may be the one that is frozen.
        if has_news or self._coordinator is None or vitals.health.overdue:
            self._writer.publish(now)
        if beat or ended == "exited":
            self._beat_at = monotonic()
            self._flush_steps(leaving=ended == "exited")
            if self._coordinator is not None:
                self._coordinator.heartbeat(now, leaving=ended == "exited")
        elif self._coordinator is not None:
            self._coordinator.node_status.report(now)
        self._news = news
        if (beat or ended == "exited") and self._watcher.config.watch:
            self._flush_run_log(last=ended == "exited")

    def _flush_run_log(self, *, last: bool) -> None:
        memory = {n.removesuffix("_bytes"): b for n, b in self._watcher.steps.memory.items() if b}
        memory["workers"] = self._watcher.workers_bytes
        self._watcher.run_log.flush(self._writer, memory, last=last)
        if last:
            self._watcher.run_log.close()

    def _flush_steps(self, *, leaving: bool) -> None:
        lines, coordinator = self._watcher.steps.take_lines(), self._coordinator
        if coordinator is not None and (coordinator.node.leads or leaving):
            lines = coordinator.spool.collect() + lines
        elif coordinator is not None and lines:
            coordinator.spool.leave(lines)
            return
        if lines:
            self._writer.publish_steps(lines, self._watcher.config.step_log_mb)

    def _status(self, state: str, daemons: dict[str, str] | None) -> status.Status:
        identity, event_log = self._context.identity, self._context.event_log
        choice = event_log.choice
        recent = self._watcher.steps.recent() if self._watcher.config.watch else None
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
            mode="file" if daemons is None else "daemon",
            daemons=daemons or {},
            state=state,
            step=counter.count,
            global_step=selection.global_step(counter.count),
            step_time_s=recent.median["wall_us"] / 1e6 if recent else self._step_times.step_time,
            recent=recent,
            driver=selection.name,
            backend=None if choice is None else choice.profiler,
            close=None if choice is None else choice.close,
            config_error=event_log.config_error,
            outcomes=list(event_log.outcomes),
            warnings=list(event_log.warnings),
            device=current_backend().device,
            **self._watcher.vitals.for_the_status(exiting=state in _ENDING),
        )
