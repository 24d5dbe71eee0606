"""Decides when a job's trouble is an incident, and when that is over."""

import time
from collections.abc import Callable, Sequence
from threading import Thread

from stepscope import classify
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.base.units import clock
from stepscope.classify import Activity, Purpose
from stepscope.client import jobs
from stepscope.client.alerts import message
from stepscope.client.alerts.ledger import Ledger
from stepscope.client.alerts.receivers import Receiver
from stepscope.client.jobs import Found
from stepscope.errors import StepscopeError, describe
from stepscope.report.jobs_view import Job
from stepscope.store import whole_job
from stepscope.store.status import GONE, Status

# The other ranks get this long to say how they have ended, and a stall to pass.
_AFTER_AN_ENDING_S, _AFTER_A_STALL_S = 3.0, 7.0
# The first checkpoint or compilation of a run looks like a stall, for as long as it takes.
_WHILE_IT_SAVES_S = 300.0
_TOO_OLD_S, _RETRIES_FOR_S = 3600.0, 900.0
_TRENDS = ("running_out", "slowed")
_RECOVERIES = {
    "stopped": "The job is training again",
    "finished": "The job has finished well",
    "running_out": "The job is no longer about to run out",
    "slowed": "The job is back at its earlier step time",
}


def plain_finding(kind: str, summary: str, evidence: str) -> Finding:
    return Finding(
        kind=kind, summary=summary, evidence=evidence, remedy="", share_of=None, basis=Basis.RUN
    )


class Watcher:
    def __init__(self, receivers: Sequence[Receiver], tell: Callable[[str], None]) -> None:
        self._receivers, self._tell, self._began = receivers, tell, time.time()
        self._first_seen: dict[str, float] = {}
        self._sending: dict[str, Thread] = {}

    def look(self, job: Found, *, at_trends: bool) -> bool:
        """Returns whether its trouble is yet to be confirmed."""
        if not job.failing:
            self._first_seen.pop(job.lead.whole_job, None)
            self._recover(job)
            if at_trends and job.is_alive and job.lead.step:
                self._judge_the_trends(job)
            return False
        ledgers = [(r, each) for r, each in self._ledgers(job, "stopped") if not each.is_open]
        is_old = max(status.updated for status in job.members) < self._began - _TOO_OLD_S
        if not ledgers or is_old or not _is_ours_to_tell(job):
            return False
        if not self._is_confirmed(job):
            return True
        row = jobs.row(job, analyses=True)
        is_explained = row.finding is not None and row.finding.share_of is None
        finding = row.finding if is_explained else None
        finding = finding or plain_finding(
            row.health, f"The job is {row.health}", row.problem or ""
        )
        for receiver, ledger in ledgers:
            self._send(receiver, ledger, row, finding)
        return False

    def wait(self) -> None:
        for thread in self._sending.values():
            thread.join()

    def _ledgers(self, job: Found, topic: str, run: str = "") -> list[tuple[Receiver, Ledger]]:
        run = run or job.lead.whole_job
        return [(each, Ledger(job.control, run, each.id, topic)) for each in self._receivers]

    def _is_confirmed(self, job: Found) -> bool:
        now = time.time()
        since = self._first_seen.setdefault(job.lead.whole_job, now)
        # A driver may end a worker on purpose. If the job needed it, more trouble follows.
        needed = [s for s in job.failing if not s.takes_no_steps or s.kin.starts_workers]
        needed = needed if job.is_alive else job.failing
        has_a_driver = any(s.kin.starts_workers and s.health == "serving" for s in job.members)
        if has_a_driver and all(status.health == "killed" for status in needed):
            goes_on = any(
                s.makes_progress or s.is_working for s in job.members if s.state not in GONE
            )
            since = self._first_seen[job.lead.whole_job] = now if goes_on else since
            return bool(needed) and now - since > _AFTER_A_STALL_S
        if ended := [status.last_seen for status in needed if status.health != "stalled"]:
            return now - min(*ended, since) > _AFTER_AN_ENDING_S
        if not needed or any(s.health == "starting" and not s.takes_no_steps for s in job.members):
            return False
        stalled = [s for s in needed if s.last_step_at and s.stalled_after_s]
        verdicts = [(s.last_step_at or 0) + (s.stalled_after_s or 0) for s in stalled]
        patience_s = _WHILE_IT_SAVES_S if any(map(_saves_or_compiles, needed)) else _AFTER_A_STALL_S
        return now - min(since, max(verdicts, default=since)) > patience_s

    def _recover(self, job: Found) -> None:
        """A crash is over once the same command has been launched again, and trains."""
        if job.lead.health != "training" and job.health != "finished":
            return
        earlier = whole_job.by_job(job.statuses).items()
        runs = [run for run, its in earlier if whole_job.is_relaunched_as(its, job.members)]
        for run in [job.lead.whole_job, *runs[-3:]]:
            for receiver, ledger in self._ledgers(job, "stopped", run):
                if ledger.is_open and job.health == "finished":
                    self._send_the_recovery(receiver, ledger, job, "finished")
                elif ledger.is_open and (job.lead.last_step_at or 0) > ledger.last().time - 1:
                    self._send_the_recovery(receiver, ledger, job, "stopped")

    def _judge_the_trends(self, job: Found) -> None:
        report = job.analyse()
        found = jobs.incidents(job, report)
        lingering = {
            "slowed": any(f.kind == "slowdown" and f.basis is Basis.RUN for f in report.findings),
            "running_out": any(f.basis is Basis.MEMORY for f in report.findings),
        }
        for topic in _TRENDS:
            for receiver, ledger in self._ledgers(job, topic):
                if topic in found and not ledger.is_open:
                    self._send(receiver, ledger, jobs.row(job, analyses=False), found[topic])
                elif ledger.is_open and not lingering[topic]:
                    self._send_the_recovery(receiver, ledger, job, topic)

    def _send_the_recovery(
        self, receiver: Receiver, ledger: Ledger, job: Found, topic: str
    ) -> None:
        last = ledger.last()
        evidence = f"This ends the alert of {clock(last.time)}: {last.summary}."
        finding = plain_finding("recovered", _RECOVERIES[topic], evidence)
        self._send(receiver, ledger, jobs.row(job, analyses=False), finding)

    def _send(self, receiver: Receiver, ledger: Ledger, row: Job, finding: Finding) -> None:
        """A job's messages keep their order, and wait for no other job's."""
        if not ledger.claim(finding.summary):
            return
        event = "recovered" if finding.kind == "recovered" else "incident"
        before = self._sending.get(key := f"{receiver.id} {row.path} {row.run}")

        def send() -> None:
            if before is not None:
                before.join()
            try:
                receiver.send(message.about(row, finding, event), _RETRIES_FOR_S)
                self._tell(f"sent the alert for {row.name} in {row.path}: {finding.summary}")
            except (OSError, StepscopeError) as error:
                self._tell(
                    f"could not send the alert for {row.name} in {row.path}: {describe(error)}"
                )

        self._sending[key] = Thread(target=send, daemon=True)
        self._sending[key].start()


def _is_ours_to_tell(job: Found) -> bool:
    """Where each node has a folder of its own, the first rank's speaks for all."""
    return job.lead.rank == 0 or not job.lead.step


def _saves_or_compiles(status: Status) -> bool:
    stack = classify.with_modules(status.stack)
    saves = Purpose.CHECKPOINT in classify.purposes(stack)
    return saves or classify.activity(stack) is Activity.COMPILATION
