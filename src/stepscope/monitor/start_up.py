"""Watches a process from its first model to its first step, which in most roles never comes.

Its rank may not be known yet, so it keeps to itself: its status has a file and a run's name of its
own, and readers join it with its job. If it ends well with no step, and had no part in a job that
trains, it leaves nothing behind.
"""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from stepscope import classify
from stepscope.config import loader
from stepscope.errors import StepscopeError
from stepscope.monitor.background import attempt
from stepscope.monitor.process import JobProcess
from stepscope.monitor.requests import RequestsWithoutSteps
from stepscope.monitor.stacks.requests import StackAnswers, StackRequests
from stepscope.monitor.status_reporter import MIRRORED_WITHIN_S
from stepscope.monitor.watch import stall
from stepscope.monitor.watch.watcher import Vitals
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import processes
from stepscope.protocol import messages
from stepscope.protocol.context import EventLog
from stepscope.protocol.shared_memory import Word
from stepscope.store import job_facts, stacks
from stepscope.store.files import encode_document
from stepscope.store.samples import ThreadState
from stepscope.util.guard import Backoff, guarded

_FIRST_AFTER_S, _POLL_S, _HEARTBEAT_S = 1.5, 0.5, 2.0
# By then, most jobs that train have made their optimizer.
_SETTLED_S = 10.0
# A worker may name its role in its own first lines. It is asked at ever longer intervals.
_LAST_POLL_FOR_THE_ROLE = 64


class StartUpWatch:
    def __init__(self, process: JobProcess, vitals: Vitals) -> None:
        self._process, self._vitals, self._control = process, vitals, process.context.control
        # Its run tells of a folder's faults and of requests, once it has proved to be a job.
        self._context = replace(process.context, event_log=EventLog())
        self._writer = ControlWriter(self._context)
        self._requests = RequestsWithoutSteps(process, self._context, self._writer)
        self._stack_requests: StackRequests | None = None
        self._answers = StackAnswers(process, vitals.samples, self._writer)
        self._news = threading.Event()
        process.on_news = self._news.set
        self._began, self._beat_at = monotonic(), float("-inf")
        self._said: object = None
        self._note_at = 0.0
        self._has_settled, self._config = False, loader.from_data({})
        self._polls = self._polls_as_a_launcher = 0
        # An earlier monitor may have.
        self._wrote = time.time() - process.hello.started > _FIRST_AFTER_S

    def watch(self) -> None:
        """Returns at the first step, or when the process ends."""
        process, backoff, looked_at = self._process, Backoff(), 0.0
        is_wanted = process.first_step is None and self._is_wanted()
        if is_wanted:
            self._vitals.samples.start()
        elif process.first_step is None:
            process.send(messages.Configure(None, watch=False, device_time=False, config=None))
        while process.first_step is None and not process.has_ended:
            is_old = time.time() - process.hello.started > _FIRST_AFTER_S
            if is_wanted and is_old:
                is_due = monotonic() - looked_at > 0.8 * _POLL_S
                looked_at = monotonic() if is_due else looked_at
                attempt(self._poll if is_due else self._publish_news, backoff, EventLog())
            self._news.wait(_POLL_S)
            self._news.clear()

    def finish(self) -> None:
        """Writes the last status of a process that has ended with no step.

        Its exit code comes last of all.
        """
        process = self._process
        self._vitals.close()
        while True:
            is_gone = process.gone_at is not None
            with guarded(lambda why: None):
                self._write_the_ending()
            if is_gone:
                return process.finish()
            process.words[Word.MAY_EXIT] = 1
            self._news.wait(_HEARTBEAT_S)
            self._news.clear()

    def hand_over(self) -> None:
        """Leaves a process that has stepped to its run."""
        self._process.has_an_outdated_status = self._wrote
        self._remove_the_evidence()

    def _withdraw(self) -> None:
        if self._wrote:
            self._process.remove_files()
        self._remove_the_evidence()

    def _remove_the_evidence(self) -> None:
        wrote, self._wrote = self._wrote, False
        if wrote:
            pattern = f"{stacks.FOLDER}/{self._context.run}-*"
            found = (path for home in self._control.homes for path in home.glob(pattern))
            self._process.remove(*(f"{stacks.FOLDER}/{path.name}" for path in found))
            self._process.trouble = None

    def _write_the_ending(self) -> None:
        was_killed = self._process.facts.state != "exited" and self._wrote
        has_news = was_killed or self._vitals.crash or self._requests.has_captured
        has_news = has_news or (self._wrote and self._has_company())
        facts = self._process.facts
        only_launched = self._process.starts_workers and not facts.will_train
        if has_news and self._is_wanted() and not (only_launched and self._mostly_launches):
            self._control.create()
            stall.save_cann_errors(self._process, self._writer)
            self._publish()
            self._process.copy_to_the_mirror(MIRRORED_WITHIN_S)
        else:
            self._withdraw()
            self._vitals.roles.withdraw()

    def _has_company(self) -> bool:
        return any(each.pid != self._process.pid for each in self._requests.its_job())

    def _is_wanted(self) -> bool:
        with suppress(StepscopeError):
            self._config = loader.load(self._control.config)
        return self._config.watch

    def _poll(self) -> None:
        process, vitals = self._process, self._vitals
        if self._stack_requests is None:
            self._control.create()
            self._stack_requests = StackRequests(self._control)
        self._context.identity = process.context.identity
        self._polls += 1
        self._polls_as_a_launcher += classify.waits_for_children(vitals.samples.last_stack)
        if self._polls & (self._polls - 1) == 0 and self._polls <= _LAST_POLL_FOR_THE_ROLE:
            process.send(messages.Identify())
        if self._is_a_launcher():
            self._withdraw()
            return
        vitals.poll_the_health(None, self._config.hang_s)
        self._has_settled |= monotonic() - self._began > _SETTLED_S
        self._has_settled |= self._requests.state == "waiting" and vitals.samples.saw_a_model_run
        self._publish_news()
        self._note_the_work()
        if (asked := self._stack_requests.poll()) is not None:
            self._answers.answer(asked)
        self._requests.poll(has_settled=self._has_settled)

    def _note_the_work(self) -> None:
        # The job is asked only while it draws batches. The file is written ever more seldom.
        process, samples = self._process, self._vitals.samples
        if classify.activity(samples.last_stack) is classify.Activity.LOADER:
            with suppress(StepscopeError):
                found = process.call(messages.Threads, _POLL_S, messages.ReadThreads)
                samples.batches_before_a_step = max(samples.batches_before_a_step, found.batches)
        if monotonic() >= self._note_at:
            self._note_at = monotonic() + max(_POLL_S, (monotonic() - self._began) / 20)
            taken = list(samples.unsummed)
            seen = job_facts.heaviest(
                (s.stack, s.state == ThreadState.BLOCKED, s.us / 1e6) for s in taken
            )
            with suppress(OSError):
                about = self._context.identity.rank, processes.started(process.pid), time.time()
                facts = process.hello.before_the_model, samples.batches_before_a_step
                document = job_facts.StartUp(job_facts.VERSION, *about, seen, *facts)
                self._writer.publish_evidence(job_facts.START_UP_KIND, encode_document(document))

    def _is_a_launcher(self) -> bool:
        """Tells whether it only waits for the processes that it has started."""
        waits = classify.waits_for_children(self._vitals.samples.last_stack)
        return waits and (self._mostly_launches or self._process.facts.has_an_optimizer)

    @property
    def _mostly_launches(self) -> bool:
        # A worker may run programs as its work, and a driver waits for its workers at the end.
        identity = self._process.facts.identity
        return not identity.is_a_worker and 2 * self._polls_as_a_launcher >= self._polls

    def _publish_news(self) -> None:
        revisions = self._process.event_log.revision, self._context.event_log.revision
        vitals = self._vitals
        news = revisions, self._requests.state, vitals.is_stalled, vitals.health.pause, vitals.crash
        is_due = news != self._said or monotonic() - self._beat_at >= _HEARTBEAT_S
        if is_due and self._stack_requests is not None and not self._is_a_launcher():
            self._said, self._beat_at = news, monotonic()
            self._publish()

    def _publish(self) -> None:
        self._vitals.poll()
        now, ours = self._vitals.status(self._requests.state), self._context.event_log
        now.start_up_run, now.only_a_model = self._context.run, not self._process.facts.will_train
        now.outcomes = sorted([*now.outcomes, *ours.outcomes], key=lambda outcome: outcome.time)
        now.warnings, now.config_error = [*now.warnings, *ours.warnings], self._requests.file.error
        self._wrote = True
        self._writer.publish_status(now)
        self._process.note(now, self._writer.status_file)
