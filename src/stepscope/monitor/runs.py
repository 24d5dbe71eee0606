"""Takes each process from its start-up into the run that it belongs to."""

import hashlib
import os
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep
from typing import Any

from stepscope.monitor.background import attempt, start_thread
from stepscope.monitor.cluster import PATIENCE, Coordinator, StoreAccess, shared_store
from stepscope.monitor.dispatcher import Dispatcher
from stepscope.monitor.process import JobProcess, LocalRun
from stepscope.monitor.rank import Rank
from stepscope.monitor.requests import prepare_folder
from stepscope.monitor.stacks.sampler import SamplerThread
from stepscope.monitor.start_up import StartUpWatch
from stepscope.monitor.status_reporter import StatusReporter
from stepscope.monitor.watch.watcher import Vitals
from stepscope.monitor.writer import ControlWriter
from stepscope.protocol import messages
from stepscope.util.guard import Backoff

POLL_S, _POLL_WITH_MANY_S = 0.25, 0.5
# News wakes the thread at once, but back-to-back windows have news at every step.
_SHORTEST_TURN_S = 0.02
_SLOW_TURN_S = 5.0


class RunThread:
    """The thread that does one run's reading and writing on this node."""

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
        """Adds a process to the run, on any thread. False if all the others have left already."""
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


class Runs:
    def __init__(self, monitors_name: str, sampler: SamplerThread) -> None:
        # The same for a monitor that takes this one's place, and another on every other node.
        text = os.fsencode(f"{os.uname().nodename} {monitors_name}")
        self._node = hashlib.sha256(text).hexdigest()[:12]
        self._sampler = sampler
        self._runs: dict[str, RunThread] = {}
        self._joining = threading.Lock()

    def serve(self, process: JobProcess) -> None:
        """Watches a process on a thread of its own, until it has joined a run or has ended."""
        vitals = Vitals(process, self._sampler)
        start_up = StartUpWatch(process, vitals)
        start_up.watch()
        if process.first_step is None:
            start_up.finish()
            return
        start_up.hand_over()
        backoff, prepare = Backoff(), partial(prepare_folder, process)
        while not attempt(prepare, backoff, process.event_log):
            if backoff.failures == 1:
                process.send(messages.Ready())
            if process.has_ended:
                vitals.close()
                process.remove_files()
                process.finish()
                return
            sleep(0.05)
        process.context.run = name = process.hello.run or _agree_on_run(process)
        process.send(messages.Joined(name))
        with self._joining:
            self._runs = {each: run for each, run in self._runs.items() if not run.is_over}
            if name not in self._runs or not self._runs[name].admit(process, vitals):
                self._runs[name] = RunThread(LocalRun(process, self._node), vitals)


def _agree_on_run(process: JobProcess) -> str:
    # A store may outlive its workers. A rank that has been there before is in a new run.
    assert process.first_step is not None
    identity, ours = process.context.identity, process.first_step.run
    if identity.world_size == 1:
        return ours
    access = StoreAccess(shared_store([process], process), process.event_log)

    def insist(action: Callable[..., Any]) -> Any:
        while (result := access.call(action)) is None and access.backoff.failures <= PATIENCE:
            sleep(access.backoff.wait_s)
        return result

    shape = f"{identity.world_size}-{identity.restart}"
    visit = insist(lambda store: store.take_number(f"visits-{shape}/rank{identity.rank}"))
    return (visit and insist(lambda store: store.claim(f"run-{shape}-{visit}", ours))) or ours
