"""Reads the role logs of a job, and lines them up with those of the run that is asked about."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import zip_longest

import numpy as np

from stepscope.analysis.model.roles import Member, Roles
from stepscope.errors import StepscopeError, describe
from stepscope.store import role_log, stacks, whole_job
from stepscope.store.control import ControlFolder
from stepscope.store.role_log import Look
from stepscope.store.status import Status

_MOST_PROCESSES, _MOST_MOMENTS = 256, 10_000
# A look stands for a moment that is this many of its process's usual intervals away, at most.
_NEAR = 2.5


def read(
    control: ControlFolder, run: str, statuses: Sequence[Status], notes: list[str]
) -> Roles | None:
    """Gives None for a job with one role."""
    names = {status.whole_job for status in statuses if status.run == run}
    if not whole_job.has_roles(job := [each for each in statuses if each.whole_job in names]):
        return None
    roles = whole_job.role_names(job)
    members = [Member(status, name) for status, name in zip(job, roles, strict=True)]
    for member, status in ((each, each.status) for each in members):
        if status.health in ("crashed", "killed"):
            member.fatal = stacks.read_fatal(control, status.files_run, status.rank)
    trainers = [m for m in members if m.status.run == run and not m.status.takes_no_steps]
    found = Roles(members, trainers, [], 0, None)
    in_turn = [each for row in zip_longest(*found.by_role.values()) for each in row if each]
    if len(in_turn) > _MOST_PROCESSES:
        notes.append(f"Of {len(in_turn)} processes, the role logs of {_MOST_PROCESSES} are read.")
    of_ended = cache(partial(role_log.read_of_ended, control))
    for member in in_turn[:_MOST_PROCESSES]:
        status = member.status
        name = role_log.file_name(status.host, status.pid, status.process_start)
        try:
            if status.kept_with:
                member.looks = of_ended(status.kept_with).get(status.process, [])
            else:
                member.looks = role_log.read(control, name)
        except StepscopeError as error:
            notes.append(f"A role log is left out: {describe(error).rstrip('.')}.")
    _line_up(found)
    return found


def _line_up(roles: Roles) -> None:
    lead = max(roles.trainers or roles.members, key=lambda member: len(member.looks))
    end = lead.status.last_step_at or 0
    stepping = [look for look in lead.looks if look.step_began and look.time <= end]
    roles.moments = (stepping if end else lead.looks)[-_MOST_MOMENTS:]
    times = np.array([look.time for look in roles.moments])
    for member in roles.members:
        member.at = _nearest(member.looks, times)
    if len(times) > 1:
        roles.seconds = float(times[-1] - times[0])
        roles.step_us = lead.status.step_time_s and 1e6 * lead.status.step_time_s


def _nearest(looks: list[Look], moments: np.ndarray) -> list[Look | None]:
    if len(looks) < 2 or not len(moments):
        return [None] * len(moments)
    times = np.array([look.time for look in looks])
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, moments)
    is_near = abs(times[nearest] - moments) <= _NEAR * np.median(np.diff(times))
    return [looks[n] if near else None for n, near in zip(nearest, is_near, strict=True)]
