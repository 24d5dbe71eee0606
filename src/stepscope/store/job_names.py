"""What people know a job by: its folder and script, its arguments, and the scheduler's name."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from stepscope.base.units import shortened
from stepscope.store.status_record import Status

_LONGEST_ARGUMENTS = 50


def job_name(job: Sequence[Status]) -> str:
    lead = _lead(job)
    return _name(lead, lead.command[1:])


def distinct_names(jobs: Sequence[Sequence[Status]]) -> list[str]:
    """Names that are alike get the arguments that differ, the folder, the host or the run."""
    leads, names = list(map(_lead, jobs)), list(map(job_name, jobs))
    for alike in _alike(names):
        common = set.intersection(*(set(leads[at].command) for at in alike))
        if len({tuple(leads[at].command[1:]) for at in alike}) > 1:
            for at in alike:
                own = [word for word in leads[at].command[1:] if word not in common]
                names[at] = _name(leads[at], ["...", *own])
    marks: tuple[Callable[[Status], str], ...] = (
        lambda lead: f"@{lead.folder}",
        lambda lead: f"@{lead.host}",
        lambda lead: f"#{lead.whole_job.rpartition('-')[2]}",
    )
    for mark in marks:
        for alike in _alike(names):
            if len({mark(leads[at]) for at in alike}) > 1:
                for at in alike:
                    script, space, rest = names[at].partition(" ")
                    names[at] = script + mark(leads[at]) + space + rest
    return names


def _lead(job: Sequence[Status]) -> Status:
    return min(job, key=lambda s: (not s.kin.starts_workers, s.takes_no_steps, s.rank))


def _name(lead: Status, arguments: list[str]) -> str:
    if not lead.command or not lead.name:
        return lead.name or lead.job
    script, bracket, scheduled = lead.name.partition(" (")
    path = os.path.normpath(os.path.join(lead.folder or "", lead.command[0]))
    is_the_users = path.endswith(".py") and "-packages/" not in path
    folder = os.path.basename(os.path.dirname(path) if is_the_users else lead.folder or "")
    words = [os.path.join(folder, script), shortened(" ".join(arguments), _LONGEST_ARGUMENTS)]
    return " ".join(filter(None, words)) + bracket + scheduled


def _alike(names: list[str]) -> list[list[int]]:
    places = defaultdict(list)
    for at, name in enumerate(names):
        places[name].append(at)
    return [each for each in places.values() if len(each) > 1]
