"""Puts the processes of one job together, across its roles, and judges each beside the others."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from stepscope.store.status import DEBUGGING, GONE, TROUBLE, UNWATCHED, WAITING, Status
from stepscope.store.step_sources import BACKWARD_PASSES
from stepscope.util.wording import shortened

# A job that steps this long after a worker has ended did not need it.
_WENT_ON_S = 5.0
# A failure may take this long to bring the rest of the job down.
_FOLLOWS_S = 60.0
# For this long, a trainer that stands still is taken to wait for a role that is at work.
_LONGEST_ROLLOUT_S = 300.0


def by_job(statuses: Iterable[Status]) -> dict[str, list[Status]]:
    jobs = defaultdict(list)
    for status in statuses:
        jobs[status.whole_job or status.run].append(status)
    return dict(jobs)


def has_roles(job: Sequence[Status]) -> bool:
    """Tells whether a job has more than one role.

    The ranks of one run do not count, even while some start, but Hogwild's trainers do.
    """
    apart = {s.run for s in job if s.step or (s.state in GONE and s.world_size == 1)}
    if len({status.role for status in job}) > 1 or len(apart) > 1:
        return True
    return any(status.step for status in job) and any(status.takes_no_steps for status in job)


def role_names(job: Sequence[Status]) -> list[str]:
    """Names the role of each process.

    Where one function starts both trainers and others, the others get a name of their own.
    """
    trainers = {status.role for status in job if not status.takes_no_steps}
    return [
        (s.role or "unnamed") + (" (no steps)" if s.takes_no_steps and s.role in trainers else "")
        for s in job
    ]


def went_on_after(job: Sequence[Status]) -> Callable[[Status], bool]:
    """Gives the test of whether the job has done without a process that has ended."""
    last_step_at = max(status.last_step_at or 0 for status in job)
    margin_s = max(_WENT_ON_S, 2 * max(status.step_time_s or 0 for status in job))
    have_finished = _have_finished(job)

    def did(worker: Status) -> bool:
        if have_finished and worker.takes_no_steps and not worker.kin.starts_workers:
            return True
        return last_step_at > worker.last_seen + margin_s

    return did


def _have_finished(job: Sequence[Status]) -> bool:
    trainers = [status for status in job if status.step and not status.takes_no_steps]
    return bool(trainers) and all(status.health in ("finished", "ended") for status in trainers)


def commands_of(job: Sequence[Status]) -> set[str]:
    """Gives those by which its relaunch is known. A server may be relaunched by itself.

    Ray's workers get other arguments each time, so there it is the driver's.
    """
    drivers = [status for status in job if status.kin.starts_workers]
    on_ray = [status for status in drivers if status.job.startswith("ray-")]
    trainers = [status for status in job if not status.takes_no_steps]
    return {status.kin.command or status.job for status in on_ray or trainers or drivers or job}


class Relaunches:
    """A job is relaunched if the same command began after it had ended."""

    def __init__(self, jobs: Iterable[Sequence[Status]]) -> None:
        self._latest: dict[str, tuple[float, str]] = {}
        for job in jobs:
            launch = min(status.began for status in job), job[0].whole_job
            for command in commands_of(job):
                self._latest[command] = max(self._latest.get(command, launch), launch)

    def has_one(self, job: Sequence[Status]) -> bool:
        ended = min(s.last_seen for s in job if s.health in TROUBLE)
        launches = map(self._latest.__getitem__, commands_of(job))
        return any(began >= ended and name != job[0].whole_job for began, name in launches)


def join(statuses: Sequence[Status]) -> None:
    """Fills in `whole_job`, and corrects the health that a process cannot tell by itself."""
    groups = _tied_together(statuses)
    trains = [group for group in groups if not all(status.takes_no_steps for status in group)]
    spans = {id(group): _span(group) for group in groups}
    for group in [*trains, *(group for group in groups if all(s.takes_no_steps for s in group))]:
        if any(s.kin.names_a_role for s in group) or all(s.takes_no_steps for s in group):
            first, last = spans[id(group)]
            beside = (g for g in trains if spans[id(g)][0] < last and first < spans[id(g)][1])
            hosts = [each for each in beside if each is not group and _may_join(group, each)]
            if len(hosts) == 1 or (hosts and not all(s.takes_no_steps for s in group)):
                hosts[0] += group
                spans[id(hosts[0])] = _span(hosts[0])
                group.clear()
    for job in filter(None, groups):
        if any(status.step and status.driver != BACKWARD_PASSES for status in job):
            for status in job:
                status.is_beside_trainers = status.driver == BACKWARD_PASSES
        name = min(job, key=lambda status: (not status.step, status.takes_no_steps, status.run)).run
        for status in job:
            status.whole_job = name
        _excuse_the_dismissed(job)
        if has_roles(job):
            _judge(job)


def _tied_together(statuses: Sequence[Status]) -> list[list[Status]]:
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = parents[parent]
            name = parents[name]
        return name

    # A launcher has no status. What it starts one after another, as in a sweep, are separate jobs.
    listed = {tie for status in statuses for tie in status.kin.ties[:1]}
    turns: dict[str, tuple[int, float]] = {}
    for status in sorted(statuses, key=lambda status: _span([status])):
        began, ended = _span([status])
        for tie in status.kin.ties:
            if tie not in listed and not tie.startswith("ray-"):
                turn, until = turns.get(tie, (0, ended))
                turns[tie] = turn + (began > until), max(until, ended)
                tie = f"{tie} {turns[tie][0]}"
            parents[root(tie)] = root(status.run)
    groups = defaultdict(list)
    for status in statuses:
        groups[root(status.run)].append(status)
    return list(groups.values())


def _may_join(group: Sequence[Status], other: Sequence[Status]) -> bool:
    # They were launched apart, with one control folder. In daemon mode, all jobs have that.
    if not group or not other or group[0].mode == "daemon":
        return False
    ours, theirs = ({s.kin.alerts_to for s in each} - {None} for each in (group, other))
    if ours and ours != theirs:
        return False
    if not all(status.takes_no_steps for status in group):
        named = {status.role for status in other if status.kin.names_a_role}
        return bool(named) and not named & {status.role for status in group}
    if any(status.kin.names_a_role for status in group):
        return True
    # A job that crashes before its optimizer looks like a server, but the other does not miss it.
    crashed = [status for status in group if status.crash and status.crash.kind != "SystemExit"]
    is_missed = any(status.health in TROUBLE for status in other)
    return not crashed or (is_missed and not all(map(went_on_after(other), crashed)))


def _span(group: Sequence[Status]) -> tuple[float, float]:
    lives = any(status.state not in GONE for status in group)
    last = float("inf") if lives else max(status.updated for status in group)
    return min(status.began for status in group), last


def _excuse_the_dismissed(job: Sequence[Status]) -> None:
    # Workers are also ended in that way when their job fails, or when Ray does.
    failed = [status for status in job if status.health in ("crashed", "killed")]
    causes = [status.last_seen for status in failed if not status.was_dismissed]
    has_a_driver = any(status.kin.starts_workers for status in job)
    for status in failed:
        if status.was_dismissed and (has_a_driver or not status.job.startswith("ray-")):
            follows = any(abs(status.last_seen - moment) < _FOLLOWS_S for moment in causes)
            status.health = status.health if follows else "ended"


def _judge(job: Sequence[Status]) -> None:
    workers = [status for status in job if status.takes_no_steps]
    living = [status for status in workers if status.state not in GONE]
    moving = [status for status in living if status.runs_the_model or status.makes_progress]
    is_one_stuck = any(s.is_working and not (s.runs_the_model or s.makes_progress) for s in living)
    is_busy = bool(moving) and not is_one_stuck
    has_stepped = any(status.step for status in job)
    is_debugged = any(status.pause == DEBUGGING for status in living)
    for status in job:
        if status.state in GONE:
            continue
        if status.takes_no_steps and status.health in ("starting", "training", "stalled", WAITING):
            status.health = "serving" if has_stepped or status.only_a_model else status.health
        elif status.health == "stalled" and (is_busy or is_debugged):
            quiet_s = status.updated - (status.last_step_at or status.watched_from or 0)
            if quiet_s < _LONGEST_ROLLOUT_S or is_debugged:
                status.health = WAITING if status.step else "starting"
    _excuse_those_that_were_ended(job)


def _excuse_those_that_were_ended(job: Sequence[Status]) -> None:
    # Ray and multiprocessing end a worker with a signal, once its work is done.
    failed = [status for status in job if status.health in ("crashed", "killed")]
    ended, did_without = list(filter(_was_ended, failed)), went_on_after(job)
    fatal = [status for status in failed if not _was_ended(status) and not did_without(status)]
    finished = [status for status in job if status.health == "finished" and not fatal]
    has_a_driver_finished = any(status.kin.starts_workers for status in finished)
    # `ray.shutdown` ends every actor, and the driver may go on for long.
    others = [status for status in job if not status.kin.starts_workers]
    is_on_ray = any(status.job.startswith("ray-") for status in job)
    drivers = [status for status in job if status.kin.starts_workers]
    has_a_driver = any(s.state == UNWATCHED or s.state not in GONE for s in drivers)
    is_shut_down = is_on_ray and has_a_driver and not fatal and all(s.state in GONE for s in others)
    is_shut_down = is_shut_down and _ended_together(ended)
    has_a_driver_finished |= is_shut_down
    have_trainers_finished = not fatal and _have_finished(job)
    has_trouble = fatal or any(status.health == "stalled" for status in job)
    for status in ended:
        if status.takes_no_steps:
            is_over = have_trainers_finished or has_a_driver_finished
            is_over |= status.ending_is_unknown and not has_trouble
            is_excused = is_over or did_without(status)
        else:
            is_excused = has_a_driver_finished and status.job.startswith("ray-")
        if is_excused and not (status.kills and status.kills.since):
            status.health = "ended"


def _was_ended(status: Status) -> bool:
    return status.crash is None or status.crash.kind == "SystemExit"


def _ended_together(ended: Sequence[Status]) -> bool:
    times = [status.last_seen for status in ended if status.step]
    return len(ended) > 1 and max(times, default=0) - min(times, default=0) < _WENT_ON_S


# What people know a job by: its folder and script, its arguments, and the scheduler's name.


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
