"""Opens a job's incidents, counts those that repeat, and closes them."""

import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.incidents import Ending
from stepscope.classify import whole_job
from stepscope.fleet import jobs
from stepscope.fleet.jobs import FoundJob
from stepscope.fleet.outbox import VERSION, AlertLog, AlertRecord, Incident, Outbox
from stepscope.fleet.receivers import Receiver, message_about
from stepscope.report.jobs import Job
from stepscope.store.control import ControlFolder
from stepscope.store.status import GONE, IDLE, WAITING, Status
from stepscope.util.wording import clock, duration

# The other ranks get this long to say how they have ended, and a stall to pass.
_AFTER_AN_ENDING_S, _AFTER_A_STALL_S = 3.0, 7.0


class Confirmation:
    """Decides when a job's trouble is sure enough to tell someone."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}
        self._unsure: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._unsure)

    def forget(self, job: FoundJob) -> None:
        self._first_seen.pop(job.lead.whole_job, None)
        self._unsure.discard(job.lead.whole_job)

    def is_sure(self, job: FoundJob) -> bool:
        is_sure = self._judge(job)
        (self._unsure.discard if is_sure else self._unsure.add)(job.lead.whole_job)
        return is_sure

    def _judge(self, job: FoundJob) -> bool:
        now, failing = time.time(), job.failing
        since = self._first_seen.setdefault(job.lead.whole_job, now)
        living = [status for status in job.members if status.state not in GONE]
        # A driver may end a worker on purpose. If the job needed it, more trouble follows.
        needed = [s for s in failing if not s.takes_no_steps or s.kin.starts_workers]
        needed = needed if living and len(job.members) > 1 else failing
        has_a_driver = any(s.kin.starts_workers and s.health == "serving" for s in job.members)
        if has_a_driver and all(status.health == "killed" for status in needed):
            goes_on = any(status.makes_progress or status.is_working for status in living)
            since = self._first_seen[job.lead.whole_job] = now if goes_on else since
            return bool(needed) and now - since > _AFTER_A_STALL_S
        if ended := [status for status in needed if status.health != "stalled"]:
            is_alone = len(job.members) == job.lead.world_size == 1
            first = min(since, *(status.last_seen for status in ended))
            return is_alone or any(map(_is_a_cause, ended)) or now - first > _AFTER_AN_ENDING_S
        verdicts = [(s.last_step_at or s.began) + (s.stalled_after_s or 0) for s in needed]
        # A rank that waited for another may not yet have written that it goes on.
        runs = {status.run for status in needed}
        moved = [s.progress_at or 0 for s in living if s.run in runs]
        return bool(needed) and now - max([min(since, max(verdicts)), *moved]) > _AFTER_A_STALL_S


def _is_a_cause(status: Status) -> bool:
    # No later ending can then explain it better, and its container may be about to end.
    has_raised = status.crash is not None and status.crash.kind != "SystemExit"
    was_killed = status.signal not in (None, signal.SIGTERM, signal.SIGABRT)
    return was_killed or (has_raised and not Ending(status).only_followed)


# Of the failures from before the watch, these are told: any, and those of a job that runs again.
TOO_OLD_S, _TOO_OLD_IF_RELAUNCHED_S = 3600.0, 60.0
# A count comes once the incident is twice as old as at its last message, within these bounds.
_COUNT_AFTER_S = 60.0, 3600.0
_COUNT_IS_AWAITED_S = 300.0
# A relaunch has recovered once it has outlasted the launch that failed, or has run this long.
_OUTLASTS, _PROVED_AFTER_S = 1.5, (10.0, 600.0)
_MOST_PROCESSES = 16
_STOPPED, _HANG, _TRENDS = "stopped", "hang", ("running_out", "slowed")
_NOT_FINITE = "not_finite"
_FINISHED = "The job has finished well"
_RECOVERIES = {
    "running_out": "The job is no longer about to run out",
    "slowed": "The job is back at its earlier step time",
}


def plain_finding(kind: str, summary: str, evidence: str) -> Finding:
    return Finding(
        kind=kind, summary=summary, evidence=evidence, remedy="", share_of=None, basis=Basis.RUN
    )


class IncidentWatcher:
    def __init__(
        self, receivers: Sequence[Receiver], tell: Callable[[str], None], patience_s: float
    ) -> None:
        """Prepares to deliver each message, for at most `patience_s`."""
        self.outboxes = {each.id: Outbox(each, tell, patience_s) for each in receivers}
        self._ledgers: dict[tuple[Path, str], AlertLog] = {}
        self._confirmation, self._began = Confirmation(), time.time()

    def look(self, job: FoundJob, *, at_trends: bool) -> bool:
        """Returns whether there may soon be more to tell. Earlier launches must come first."""
        ledgers = [self._ledger(job.control, receiver) for receiver in self.outboxes]
        awaits = [self._fail(job, each) if job.failing else _recover(job, each) for each in ledgers]
        if not job.failing or not any(awaits):
            self._confirmation.forget(job)
        if max(status.updated for status in job.members) > self._began - TOO_OLD_S:
            _judge_the_values(job, ledgers)
        if not job.is_alive:
            for ledger in ledgers:
                _end_the_trends(job, ledger)
        elif at_trends and job.lead.step and not job.failing:
            _judge_the_trends(job, ledgers)
        return any(awaits) or any(status.health == WAITING for status in job.members)

    @property
    def is_confirming(self) -> bool:
        return self._confirmation.is_waiting

    def has_undelivered(self, control: ControlFolder) -> bool:
        pairs = self.outboxes.items()
        return any(outbox.waiting_in(self._ledger(control, each)) for each, outbox in pairs)

    def deliver(self, control: ControlFolder) -> None:
        """Sends the folder's messages, also those that another sender has left."""
        for receiver, outbox in self.outboxes.items():
            outbox.send(self._ledger(control, receiver))

    def _ledger(self, control: ControlFolder, receiver: str) -> AlertLog:
        return self._ledgers.setdefault((control.path, receiver), AlertLog(control, receiver))

    def _fail(self, job: FoundJob, ledger: AlertLog) -> bool:
        incident = _about(job, ledger, _STOPPED)
        if incident is not None and incident.last.is_open:
            return _follow(job, ledger, incident)
        too_old_s = TOO_OLD_S if job.is_listed else _TOO_OLD_IF_RELAUNCHED_S
        is_old = max(status.updated for status in job.members) < self._began - too_old_s
        is_told = incident is not None and incident.last.is_over and not job.is_alive
        if is_old or is_told or _is_counted(job, ledger) or not _is_ours_to_tell(job):
            return False
        if not self._confirmation.is_sure(job):
            return True
        if (row := jobs.row(job, analyses=True)).is_accepted:
            return False
        _open(job, row, ledger, incident)
        return True


def _open(job: FoundJob, row: Job, ledger: AlertLog, own: Incident | None) -> None:
    # Each hang is told, since people requeue on it.
    finding = row.finding if row.finding is not None and row.finding.share_of is None else None
    finding = finding or plain_finding(row.health, f"The job is {row.health}", row.problem or "")
    entry, crashes = _entry(job, finding), (s.crash for s in job.failing if s.crash)
    first = min(crashes, key=lambda crash: crash.time, default=None)
    # A kill comes at any line.
    cause = [first.kind, *map(str, finding.where[:1])] if first and finding.kind != _HANG else []
    entry.failure = " ".join([finding.kind, *cause])
    before = own or next(iter(_of_earlier_launches(job, ledger)[::-1]), None)
    if before and before is not own and before.last.failure == entry.failure != _HANG:
        kept = ("summary", "first_began", "opened_at", "told_count", "told_at")
        entry = replace(entry, **{name: getattr(before.last, name) for name in kept})
        entry.count = before.last.count + 1
    else:
        entry.first_began = before.last.first_began if before else entry.began
        entry.message = message_about(row, finding, "incident")
    ledger.add(before.run if before else job.lead.whole_job, _STOPPED, before, entry)


def _follow(job: FoundJob, ledger: AlertLog, incident: Incident) -> bool:
    """Tells the end of a job that hung, or a count of failures. Returns whether one is to come."""
    last, now = incident.last, time.time()
    if last.failure == _HANG and not last.is_over and not job.is_alive:
        _add(job, ledger, incident, "ended", "The job that hung has ended", is_over=True)
    if last.count == last.told_count:
        return False
    shortest_s, longest_s = _COUNT_AFTER_S
    due_at = last.told_at + min(max(last.told_at - last.opened_at, shortest_s), longest_s)
    if now >= due_at:
        summary = f"The job has failed in the same way {last.count} times"
        _add(job, ledger, incident, "repeated", f"{summary} in {duration(now - last.opened_at)}")
    return due_at - now < _COUNT_IS_AWAITED_S


def _recover(job: FoundJob, ledger: AlertLog) -> bool:
    # A crash is over once the same command has been launched again, and has got further.
    stepped_at = max(status.last_step_at or 0 for status in job.members)
    summary = _FINISHED if job.health == "finished" else "The job is training again"
    if (own := _about(job, ledger, _STOPPED)) is not None and own.last.is_open:
        if job.health == "finished" or stepped_at > own.last.time - 1:
            _add(job, ledger, own, "recovered", summary, is_open=False, is_over=False)
        elif job.health == IDLE:
            _add(job, ledger, own, "recovered", "The job is idle", is_open=False, is_over=False)
    awaits = False
    for incident in _of_earlier_launches(job, ledger):
        last, (shortest_s, longest_s) = incident.last, _PROVED_AFTER_S
        needed_s = min(_OUTLASTS * (last.failed_at - last.began) + shortest_s, longest_s)
        if job.health == "finished" or stepped_at - job.began > needed_s:
            _add(job, ledger, incident, "recovered", summary, is_open=False, is_over=True)
        elif last.count > last.told_count:
            awaits |= _follow(job, ledger, incident)
    return awaits


def _judge_the_trends(job: FoundJob, ledgers: list[AlertLog]) -> None:
    report = job.analyse()
    found = jobs.incidents(job, report)
    lingering = {
        "slowed": any(map(jobs.is_slowed, report.findings)),
        "running_out": any(f.basis is Basis.MEMORY for f in report.findings),
    }
    for topic in _TRENDS:
        for ledger in ledgers:
            incident = _about(job, ledger, topic)
            if incident is not None and incident.last.is_open:
                if topic not in found and not lingering[topic]:
                    _add(job, ledger, incident, "recovered", _RECOVERIES[topic], is_open=False)
            elif topic in found:
                entry = _entry(job, found[topic])
                entry.message = message_about(
                    jobs.row(job, analyses=False), found[topic], "incident"
                )
                ledger.add(incident.run if incident else job.lead.whole_job, topic, incident, entry)


def _judge_the_values(job: FoundJob, ledgers: list[AlertLog]) -> None:
    # The statuses alone tell, so this needs no rest between two looks.
    finding = job.not_finite
    for ledger in ledgers:
        incident = _about(job, ledger, _NOT_FINITE)
        if incident is not None and incident.last.is_open:
            if finding is None:
                _add(job, ledger, incident, "recovered", "The job is finite again", is_open=False)
            elif not job.is_alive:
                _add(job, ledger, incident, "ended", "The job has ended", is_open=False)
        elif finding and not job.failing and (incident is None or job.is_alive):
            entry = replace(_entry(job, finding), is_open=job.is_alive)
            entry.message = message_about(jobs.row(job, analyses=False), finding, "incident")
            run = incident.run if incident else job.lead.whole_job
            ledger.add(run, _NOT_FINITE, incident, entry)


def _end_the_trends(job: FoundJob, ledger: AlertLog) -> None:
    for topic in _TRENDS:
        if (incident := _about(job, ledger, topic)) is not None and incident.last.is_open:
            event, summary = (
                ("ended", "The job has ended") if job.failing else ("recovered", _FINISHED)
            )
            _add(job, ledger, incident, event, summary, is_open=False)


def _entry(job: FoundJob, finding: Finding) -> AlertRecord:
    now, failing = time.time(), job.failing
    return AlertRecord(
        VERSION,
        now,
        finding.summary,
        is_open=True,
        processes=[status.process for status in [job.lead, *failing][:_MOST_PROCESSES]],
        commands=sorted(whole_job.commands_of(job.members)),
        began=job.began,
        failed_at=min((status.last_seen for status in failing), default=now),
        is_over=finding.kind != _HANG or not job.is_alive,
        opened_at=now,
        told_at=now,
    )


def _add(
    job: FoundJob, ledger: AlertLog, incident: Incident, event: str, summary: str, **changes: bool
) -> None:
    last, now = incident.last, time.time()
    verb = "ends" if not changes.get("is_open", True) else "follows"
    evidence = f"This {verb} the alert of {clock(last.opened_at)}: {last.summary}."
    if event != "repeated" and last.count > 1:
        evidence += f" It happened {last.count} times."
    kind = last.failure.partition(" ")[0] if event == "repeated" else event
    row, finding = jobs.row(job, analyses=False), plain_finding(kind, summary, evidence)
    entry = replace(last, version=VERSION, time=now, told_at=now, told_count=last.count, **changes)
    entry.message = message_about(row, finding, event, last.count)
    ledger.add(incident.run, incident.topic, incident, entry)


def _about(job: FoundJob, ledger: AlertLog, topic: str) -> Incident | None:
    # It goes by the processes, since a run gets another name at its first step.
    processes = {status.process for status in job.members}
    runs = {run for status in job.members for run in (status.run, status.files_run)}
    for incident in ledger.incidents(topic)[::-1]:
        its = incident.last.processes
        if not processes.isdisjoint(its) or (not its and incident.run in runs):
            return incident
    return None


def _of_earlier_launches(job: FoundJob, ledger: AlertLog) -> list[Incident]:
    """Gives those that are open."""
    commands = whole_job.commands_of(job.members)
    found = [
        each
        for each in ledger.incidents(_STOPPED)
        if each.last.is_open and each.last.began < job.began
        if commands & set(each.last.commands)
    ]
    living = {s.process for s in job.statuses if s.state not in GONE} if found else set()
    return [
        each
        for each in found
        if each.last.failed_at <= job.began
        and (each.last.is_over or living.isdisjoint(each.last.processes))
    ]


def _is_counted(job: FoundJob, ledger: AlertLog) -> bool:
    """Tells an earlier launch of a job that keeps failing."""
    commands, ended = whole_job.commands_of(job.members), min(s.last_seen for s in job.failing)
    return any(
        each.last.first_began <= job.began and ended <= each.last.began
        for each in ledger.incidents(_STOPPED)
        if commands & set(each.last.commands)
    )


def _is_ours_to_tell(job: FoundJob) -> bool:
    # Where each node has a folder of its own, the first rank's speaks for all.
    return job.lead.rank == 0 or not job.lead.step
