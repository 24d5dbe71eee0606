"""The thread that does one run's reading and writing on this node."""

import threading
from time import monotonic, sleep

from stepscope.base.backoff import Backoff
from stepscope.channel import messages
from stepscope.monitor.background import attempt, start_thread
from stepscope.monitor.cluster.coordinator import Coordinator
from stepscope.monitor.dispatcher import Dispatcher
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.local_run import LocalRun
from stepscope.monitor.rank import Rank
from stepscope.monitor.status_reporter import StatusReporter
from stepscope.monitor.watch.vitals import Vitals
from stepscope.monitor.writer import ControlWriter

POLL_S, _POLL_WITH_MANY_S = 0.25, 0.5
# News wakes the thread at once, but back-to-back windows have news at every step.
_SHORTEST_TURN_S = 0.02
_SLOW_TURN_S = 5.0


class Run:
    def __init__(self, local: LocalRun, vitals: Vitals) -> None:
        self._local = local
        self._ranks: list[Rank] = []
        self._arriving: list[tuple[JobProcess, Vitals]] = []
        self._admitting = threading.Lock()
        self._news = threading.Event()
        self.is_over = False
        writer = ControlWriter(local.context)
        is_alone = local.context.identity.world_size == 1
        coordinator = None if is_alone else Coordinator(local, writer.publish_node)
        self._dispatcher = Dispatcher(local, self._ranks, coordinator)
        self._reporter = StatusReporter(local, self._ranks, writer, coordinator)
        self.admit(local.first, vitals)
        start_thread(self._serve, self._fail)

    def admit(self, process: JobProcess, vitals: Vitals) -> bool:
        """On any thread. False if all the others have left already."""
        with self._admitting:
            if not self.is_over:
                self._arriving.append((process, vitals))
                process.on_news = self._news.set
                self._news.set()
            return not self.is_over

    def _serve(self) -> None:
        polling, reporting, event_log = Backoff(), Backoff(), self._local.event_log
        while not self.is_over:
            has_news = self._news.wait(
                _POLL_WITH_MANY_S if self._local.first.is_one_of_many else POLL_S
            )
            self._news.clear()
            began, arrived = monotonic(), self._take_in()
            attempt(self._dispatcher.poll, polling, event_log)
            for rank in self._ranks:
                attempt(rank.poll, rank.backoff, rank.process.event_log)
            for rank in arrived:
                rank.process.send(messages.Ready())
            attempt(self._reporter.report, reporting, event_log)
            if (took := monotonic() - began) > _SLOW_TURN_S:
                path = self._local.context.control.path
                event_log.warn(f"{path} did not answer for {took:.0f} s")
            with self._admitting:
                finished = all(rank.process.is_finished for rank in self._ranks)
                self.is_over = finished and not self._arriving
            if has_news and not any(rank.process.has_ended for rank in self._ranks):
                sleep(max(_SHORTEST_TURN_S - took, 0))

    def _take_in(self) -> list[Rank]:
        with self._admitting:
            arriving, self._arriving = self._arriving, []
        arrived = [Rank(process, vitals) for process, vitals in arriving]
        for rank in arrived:
            self._local.add(rank.process)
            self._ranks.append(rank)
            self._dispatcher.admit(rank)
        return arrived

    def _fail(self, why: str) -> None:
        self.is_over = True
        for process in {self._local.first, *self._local.processes}:
            process.fail(why)
