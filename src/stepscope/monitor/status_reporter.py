"""Decides when the status and the logs of a run's ranks are written."""

from time import monotonic

from stepscope.monitor.cluster import Coordinator
from stepscope.monitor.process import LocalRun
from stepscope.monitor.rank import Rank
from stepscope.monitor.writer import ControlWriter
from stepscope.protocol.shared_memory import Word
from stepscope.store.status import Status

HEARTBEAT_S, HEARTBEAT_OF_MANY_S = 2.0, 3.9
_LOGS_OF_MANY_S = 6.0
MIRRORED_WITHIN_S = 2.0


class StatusReporter:
    def __init__(
        self,
        local: LocalRun,
        ranks: list[Rank],
        writer: ControlWriter,
        coordinator: Coordinator | None,
    ) -> None:
        self._local, self._ranks, self._writer = local, ranks, writer
        self._coordinator = coordinator
        self._news: dict[Rank, object] = {}
        self._statuses: dict[Rank, Status] = {}
        self._stopped: set[Rank] = set()
        self._beat_at = self._logged_at = float("-inf")

    def report(self) -> None:
        ranks = [rank for rank in self._ranks if not rank.process.is_finished]
        ended = [rank for rank in ranks if rank.process.has_ended]
        gone = [rank for rank in ended if rank.process.gone_at is not None]
        leaving = [rank for rank in ended if rank not in self._stopped]
        now, are_many = monotonic(), self._local.first.is_one_of_many
        beats = now - self._beat_at >= (HEARTBEAT_OF_MANY_S if are_many else HEARTBEAT_S)
        logs = beats and now - self._logged_at >= (_LOGS_OF_MANY_S if are_many else 0.0)
        self._beat_at = now if beats else self._beat_at
        self._logged_at = now if logs else self._logged_at
        for rank in leaving:
            self._stopped.add(rank)
            rank.stop()
        # The logs come first, since a reader takes the last status to mean that all is there.
        self._write_logs(leaving, last=True)
        self._write_logs([rank for rank in ranks if logs and rank not in self._stopped], last=False)
        for rank in ranks:
            self._report(rank, beats=beats)
        if self._coordinator is not None and (beats or leaving or gone):
            self._coordinator.heartbeat(list(self._statuses.values()), wait=bool(leaving or gone))
        troubles = {rank: rank.process.trouble for rank in ranks}
        for rank in ranks:
            rank.process.note(self._statuses[rank], rank.writer.status_file)
        changed = [rank for rank in ranks if rank.process.trouble != troubles[rank]]
        for rank in [*leaving, *changed][:1]:
            # The end of its container would take the monitor along.
            is_last = any(each in ended for each in [*leaving, *changed])
            rank.process.copy_to_the_mirror(MIRRORED_WITHIN_S if is_last else 0.0)
        for rank in ended:
            rank.process.words[Word.MAY_EXIT] = 1
        for rank in gone:
            rank.process.finish()

    def _report(self, rank: Rank, *, beats: bool) -> None:
        # With several ranks, one file has the heartbeat for all on the node.
        process, vitals, facts = rank.process, rank.vitals, rank.process.facts
        vitals.poll()
        news = (
            (facts.state, facts.signal, facts.driver, process.event_log.revision, process.gone_at),
            (vitals.is_stalled, vitals.health.pause, vitals.health.runs_the_model),
            (vitals.crash, vitals.samples.caveat, rank.watcher.values.lasting),
        )
        has_news = news != self._news.get(rank)
        if has_news or beats:
            self._statuses[rank] = self._status(rank)
        if has_news or (beats and self._coordinator is None):
            rank.writer.publish(self._statuses[rank])
            rank.writer.mark_served(facts.last_opened)
        self._news[rank] = news

    def _write_logs(self, ranks: list[Rank], *, last: bool) -> None:
        for rank in ranks:
            rank.watcher.read_steps(last=last)
        if lines := b"".join(rank.watcher.steps.take_lines() for rank in ranks):
            self._writer.publish_steps(lines, ranks[0].watcher.config.step_log_mb)
        for rank in ranks:
            rank.watcher.write_run_log(rank.writer, last=last)

    def _status(self, rank: Rank) -> Status:
        status, watcher = rank.vitals.status(rank.process.facts.state), rank.watcher
        status.recent = recent = watcher.steps.recent() if watcher.config.watch else None
        status.values = watcher.values.summary if watcher.config.watch else None
        status.step_time_s = recent.median["wall_us"] / 1e6 if recent else rank.step_times.step_time
        status.daemons = {} if rank.daemon is None else rank.daemon.states
        status.config_error = self._local.config_error
        return status
