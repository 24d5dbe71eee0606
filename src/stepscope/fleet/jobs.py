"""Finds the jobs below some folders, and says how each is doing."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from pathlib import Path

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.report import Report, judge_live, of_a_run
from stepscope.classify import whole_job
from stepscope.classify.health import listed, read_statuses
from stepscope.classify.whole_job import distinct_names, job_name
from stepscope.report.jobs import UNREADABLE, Job
from stepscope.report.summary import brief
from stepscope.store import remote
from stepscope.store.control import ControlFolder, control_folders
from stepscope.store.status import GONE, PAUSES, SUSPENDED, TROUBLE, Status
from stepscope.util.guard import guarded

_BY_KIND = {"hang": "stalled", "killed": "killed", "crash": "crashed", "out_of_memory": "crashed"}
_WORST_FIRST = (
    "stalled",
    "crashed",
    "killed",
    UNREADABLE,
    "unknown",
    *PAUSES,
    "training",
    "starting",
)
# A slowdown is for good once it has held this long, or the shorter time if it is twofold.
_LASTS_S, _TWOFOLD_LASTS_S, _SMALLEST_FACTOR = 60.0, 15.0, 1.3


@dataclass
class FoundJob:
    """A job, before it is analysed."""

    control: ControlFolder
    members: list[Status]
    # Of all the jobs in its folder.
    statuses: list[Status]
    name: str
    # It is not, if it has ended well or has been launched again.
    is_listed: bool = True

    @property
    def began(self) -> float:
        return min(status.began for status in self.members)

    @cached_property
    def lead(self) -> Status:
        return min(self.members, key=lambda s: (s.run != s.whole_job, s.takes_no_steps, s.rank))

    @property
    def is_alive(self) -> bool:
        return any(s.state not in GONE or s.health == SUSPENDED for s in self.members)

    @cached_property
    def failing(self) -> list[Status]:
        """Leaves out a worker that the job has done without, and a trainer that others outrun."""
        bad = [status for status in self.members if status.health in TROUBLE]
        did_without = whole_job.went_on_after(self.members)
        return [s for s in bad if not (did_without(s) if s.takes_no_steps else self._is_outrun(s))]

    def _is_outrun(self, status: Status) -> bool:
        """Tells a stalled trainer whose peers go on, as one of Hogwild's may be.

        The job hangs only once the others stand still too.
        """
        stalled_at = (status.last_step_at or status.began) + (status.stalled_after_s or inf)
        alike = (each for each in self.members if each.kin.command == status.kin.command)
        return (status.health == "stalled" and status.state not in GONE) and any(
            each.health == "training" and (each.last_step_at or 0) > stalled_at for each in alike
        )

    @property
    def health(self) -> str:
        healths = {status.health for status in self.failing or self.members}
        if not self.failing:
            healths -= set(TROUBLE)
        if "training" in healths and not self.failing:
            healths -= set(PAUSES) - {SUSPENDED}
        rest = "serving" if self.is_alive else "finished"
        return next((health for health in _WORST_FIRST if health in healths), rest)

    @cached_property
    def not_finite(self) -> Finding | None:
        values = [status for status in self.members if status.values and status.values.streaks]
        if not values:
            return None
        values = [status for status in self.members if status.run == values[0].run]
        standing, _ = judge_live(Evidence("run", values=values), self.control)
        return next(iter(standing), None)

    def analyse(self) -> Report:
        return of_a_run(self.control, self.lead.run, self.statuses)


def in_folder(control: ControlFolder, since: float = inf) -> tuple[list[FoundJob], list[str]]:
    """Gives those that `status` lists, and all that have lived since then. The oldest is first."""
    statuses, problems = read_statuses(control)
    folder = control.path / "status"
    if os.path.exists(folder) and not os.access(folder, os.R_OK | os.X_OK):
        problems.append("Permission denied")
    shown = {status.whole_job for status in listed(statuses)}
    recent = shown | {status.whole_job for status in statuses if status.updated >= since}
    found = [
        FoundJob(control, members, statuses, job_name(members), name in shown)
        for name, members in whole_job.by_job(statuses).items()
        if name in recent
    ]
    return sorted(found, key=lambda job: job.began), problems


def find(roots: Sequence[Path], since: float = inf) -> tuple[list[FoundJob], list[Job]]:
    """Finds the jobs below the roots, and gives a row for each folder that cannot be read."""
    found, unreadable = [], list[tuple[Path, str]]()
    paths = (path for root in roots for path in control_folders(root.absolute(), unreadable))
    for control in map(ControlFolder, dict.fromkeys(paths)):
        its, problems = list[FoundJob](), list[str]()
        with guarded(problems.append):
            its, problems = in_folder(control, since)
        found += its
        unreadable += [(control.path, problem) for problem in problems[: not its]]
    named = [job for job in found if job.is_listed]
    for job, name in zip(named, distinct_names([job.members for job in named]), strict=True):
        job.name = name
    rows = [Job(path.name, remote.shown(path), UNREADABLE, problem=why) for path, why in unreadable]
    return found, rows


def survey(roots: Sequence[Path], until: float) -> list[Job]:
    """Jobs in trouble are always analysed, and the others until that time. The worst is first."""
    found, rows = find(roots)
    for job in sorted(found, key=lambda job: (not job.failing, not job.is_alive)):
        rows.append(row(job, analyses=bool(job.failing) or time.monotonic() < until))
    return sorted(rows, key=_badness)


def _badness(job: Job) -> tuple[bool, int, float, str]:
    order = _WORST_FIRST.index(job.health) if job.health in _WORST_FIRST else len(_WORST_FIRST)
    share = job.finding.share if job.finding else 0
    return not job.needs_attention, order + (job.health == "finished"), -share, job.path


def row(job: FoundJob, *, analyses: bool) -> Job:
    lead = job.lead
    found = Job(
        name=job.name,
        path=remote.shown(job.control.path),
        health=job.health,
        run=lead.run,
        owner=lead.owner,
        id=lead.job,
        command=shlex.join(lead.command) or None,
        processes=len(job.members),
        step=lead.step,
        step_time_s=lead.step_time_s,
        needs_attention=bool(job.failing or job.not_finite),
    )
    # Whatever one job's records hold, the other jobs get their rows.
    with guarded(partial(setattr, found, "problem")):
        if analyses:
            pressing = list(incidents(job, report := job.analyse()).values())
            found.is_analysed = True
            found.report = brief(report)
            found.is_accepted = _has_an_accepted_ending(report)
            found.needs_attention = bool(pressing or (job.failing and not found.is_accepted))
            found.finding = next(iter([*pressing, *report.findings]), None)
            if job.failing and found.finding:
                told = _BY_KIND.get(found.finding.kind, found.health)
                found.health = told if job.is_alive or told != "stalled" else found.health
    return found


def _has_an_accepted_ending(report: Report) -> bool:
    standing, accepted = (
        any(finding.urgency is Urgency.HAS_STOPPED_THE_JOB for finding in findings)
        for findings in (report.findings, report.accepted)
    )
    return accepted and not standing


def incidents(job: FoundJob, report: Report) -> dict[str, Finding]:
    """Gives what someone should act on, by its topic."""
    found = {}
    for finding in reversed(report.findings):
        if finding.urgency is Urgency.HAS_STOPPED_THE_JOB and job.failing:
            found["stopped"] = finding
        elif finding.kind == "not_finite" and finding.urgency is Urgency.HAS_STOPPED_LEARNING:
            found["not_finite"] = finding
        elif finding.urgency is Urgency.WILL_STOP_THE_JOB and job.is_alive:
            found["running_out"] = finding
        elif is_slowed(finding) and job.is_alive:
            found |= {"slowed": finding} if _has_slowed_for_good(report) else {}
    topics = ("stopped", "not_finite", "running_out", "slowed")
    return {topic: found[topic] for topic in topics if topic in found}


def is_slowed(finding: Finding) -> bool:
    """Tells whether a finding is a slowdown of the run.

    A cost alleges no fault, so it never alerts.
    """
    return (finding.kind, finding.claim, finding.basis) == ("slowdown", "regression", Basis.RUN)


def _has_slowed_for_good(report: Report) -> bool:
    if report.run is None or not (changes := report.run.changes):
        return False
    end, now_us = report.run.started + report.run.wall_s, changes[-1].after_us
    return any(
        (factor := now_us / change.before_us) >= _SMALLEST_FACTOR
        and all(later.after_us >= _SMALLEST_FACTOR * change.before_us for later in changes[index:])
        and end - change.time >= (_TWOFOLD_LASTS_S if factor >= 2 else _LASTS_S)
        for index, change in enumerate(changes)
    )
