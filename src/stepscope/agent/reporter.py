"""Decides what the status says and when it is written, on the control thread."""

import time
from time import monotonic

from stepscope.agent.context import Context
from stepscope.agent.counter import counter
from stepscope.agent.drivers import drivers
from stepscope.agent.publisher import Publisher
from stepscope.agent.runner import Runner
from stepscope.agent.team import Team
from stepscope.agent.watcher import Watcher
from stepscope.store import status

HEARTBEAT_S = 2.0
_UNWATCHED_HEARTBEAT_S = 5.0


class Reporter:
    def __init__(
        self,
        context: Context,
        runner: Runner,
        watcher: Watcher,
        publisher: Publisher,
        team: Team | None,
    ) -> None:
        self._context = context
        self._runner = runner
        self._watcher = watcher
        self._pace = context.pace
        self._publisher = publisher
        self._team = team
        self._process_start = status.process_start(context.identity.pid)
        self._news: object = None
        self._beat_at = float("-inf")

    def report(self, ended: str | None, daemons: dict[str, str] | None) -> None:
        ledger, runner, phase = self._context.ledger, self._runner, self._runner.phase
        profiling = phase not in ("idle", "waiting")
        if slower := self._pace.sample(runner.windows_opened, profiling=profiling):
            ledger.warn(slower)
        for window in runner.unfinished:
            if stalled := window.delivery.stalled():
                ledger.warn(stalled)
        news = (ended or phase, ledger.revision, drivers.name)
        lively = self._watcher.config.watch or self._team is not None or phase != "idle"
        beat = monotonic() - self._beat_at >= (HEARTBEAT_S if lively else _UNWATCHED_HEARTBEAT_S)
        has_news = news != self._news
        if not has_news and not beat:
            return
        now = self._status(news[0], daemons)
        # In a team, the node's leader writes one heartbeat for all its ranks.
        if has_news or self._team is None:
            self._publisher.publish(now)
        if beat or ended == "exited":
            self._beat_at = monotonic()
            self._flush_steps(leaving=ended == "exited")
            if self._team is not None:
                self._team.heartbeat(now, leaving=ended == "exited")
        elif self._team is not None:
            self._team.census.report(now)
        self._news = news

    def _flush_steps(self, *, leaving: bool) -> None:
        lines, team = self._watcher.book.take_lines(), self._team
        if team is not None and (team.node.leads or leaving):
            lines = team.spool.collect() + lines
        elif team is not None and lines:
            team.spool.leave(lines)
            return
        if lines:
            self._publisher.publish_steps(lines, self._watcher.config.step_log_mb)

    def _status(self, state: str, daemons: dict[str, str] | None) -> status.Status:
        identity, ledger = self._context.identity, self._context.ledger
        choice = ledger.choice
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
            global_step=drivers.global_step(counter.count),
            step_time_s=self._pace.step_time,
            recent=self._watcher.book.recent() if self._watcher.config.watch else None,
            driver=drivers.name,
            backend=None if choice is None else choice.backend,
            close=None if choice is None else choice.close,
            config_error=ledger.config_error,
            outcomes=list(ledger.outcomes),
            warnings=list(ledger.warnings),
        )
