"""Puts the processes of one job together, across its roles, and judges each beside the others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stepscope.store.status_record import GONE, UNWATCHED, Status
from stepscope.store.step_sources import BACKWARD_PASSES

# A job that steps this long after a worker has ended did not need it.
_WENT_ON_S = 5.0
# For this long, a trainer that stands still is taken to wait for a role that is at work.
_LONGEST_ROLLOUT_S = 300.0


def by_job(statuses: Iterable[Status]) -> dict[str, list[Status]]:
    jobs = defaultdict(list)
    for status in statuses:
        jobs[status.whole_job or status.run].append(status)
    return dict(jobs)


def has_roles(job: Sequence[Status]) -> bool:
    """The ranks of one training loop do not count, while some of them are still starting."""
    if len({status.role for status in job}) > 1:
        return True
    return any(status.step for status in job) and any(status.takes_no_steps for status in job)


def job_name(job: Sequence[Status]) -> str:
    """Gives what people know it by: its script, and the scheduler's name."""
    lead = min(job, key=lambda s: (not s.kin.starts_workers, s.takes_no_steps, s.rank))
    return lead.name or lead.job


def role_names(job: Sequence[Status]) -> list[str]:
    """Where one function starts both trainers and others, the others get a name of their own."""
    trainers = {status.role for status in job if not status.takes_no_steps}
    return [
        (s.role or "unnamed") + " (no steps)" * (s.takes_no_steps and s.role in trainers)
        for s in job
    ]


def went_on_after(job: Sequence[Status], worker: Status) -> bool:
    if worker.takes_no_steps and not worker.kin.starts_workers and _have_finished(job):
        return True
    last_step_at = max(status.last_step_at or 0 for status in job)
    step_s = max(status.step_time_s or 0 for status in job)
    return last_step_at > worker.last_seen + max(_WENT_ON_S, 2 * step_s)


def _have_finished(job: Sequence[Status]) -> bool:
    trainers = [status for status in job if status.step and not status.takes_no_steps]
    return bool(trainers) and all(status.health == "finished" for status in trainers)


def is_relaunched_as(job: Sequence[Status], later: Sequence[Status]) -> bool:
    """The same command, or a restart by the same launcher, began after it had ended."""
    began = min(status.watched_from or status.updated for status in later)
    if job[0].whole_job == later[0].whole_job or began < min(status.last_seen for status in job):
        return False
    commands, others = ({s.kin.command or s.job for s in each} for each in (job, later))
    return bool(commands & others)


def join(statuses: Sequence[Status]) -> None:
    """Fills in `whole_job`, and corrects the health that a process cannot tell by itself."""
    groups = _tied_together(statuses)
    trains = [group for group in groups if not all(status.takes_no_steps for status in group)]
    for group in [*trains, *(group for group in groups if all(s.takes_no_steps for s in group))]:
        if any(s.kin.names_a_role for s in group) or all(s.takes_no_steps for s in group):
            hosts = [each for each in trains if each is not group and _may_join(group, each)]
            if len(hosts) == 1 or (hosts and not all(s.takes_no_steps for s in group)):
                hosts[0] += group
                group.clear()
    for job in filter(None, groups):
        if any(status.step and status.driver != BACKWARD_PASSES for status in job):
            for status in job:
                status.is_beside_trainers = status.driver == BACKWARD_PASSES
        name = min(job, key=lambda status: (not status.step, status.takes_no_steps, status.run)).run
        for status in job:
            status.whole_job = name
        if has_roles(job):
            _judge(job)


def _tied_together(statuses: Sequence[Status]) -> list[list[Status]]:
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = name = parents[parent]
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
    """They were launched apart, with one control folder. In daemon mode, all jobs have that."""
    if not group or not other or group[0].mode == "daemon":
        return False
    if not all(status.takes_no_steps for status in group):
        named = {status.role for status in other if status.kin.names_a_role}
        if not named or named & {status.role for status in group}:
            return False
    firsts, lasts = zip(*map(_span, (group, other)), strict=True)
    return bool(max(firsts) < min(lasts))


def _span(group: Sequence[Status]) -> tuple[float, float]:
    lives = any(status.state not in GONE for status in group)
    last = float("inf") if lives else max(status.updated for status in group)
    return min(status.watched_from or status.updated for status in group), last


def _judge(job: Sequence[Status]) -> None:
    workers = [status for status in job if status.takes_no_steps]
    living = [status for status in workers if status.state not in GONE]
    moving = [status for status in living if status.runs_the_model or status.makes_progress]
    is_one_stuck = any(status.is_working and status not in moving for status in living)
    is_busy = bool(moving) and not is_one_stuck
    has_stepped = any(status.step for status in job)
    for status in job:
        if status.state in GONE:
            continue
        if status.takes_no_steps and status.health in ("starting", "training", "stalled"):
            status.health = "serving" if has_stepped or status.only_a_model else status.health
        elif status.health == "stalled" and is_busy:
            quiet_s = status.updated - (status.last_step_at or status.watched_from or 0)
            if quiet_s < _LONGEST_ROLLOUT_S:
                status.health = "training" if status.step else "starting"
    _excuse_those_that_were_ended(job)


def _excuse_those_that_were_ended(job: Sequence[Status]) -> None:
    """Ray and multiprocessing end a worker with a signal, once its work is done."""
    failed = [status for status in job if status.health in ("crashed", "killed")]
    ended = [s for s in failed if s.crash is None or s.crash.kind == "SystemExit"]
    fatal = [s for s in failed if s not in ended and not went_on_after(job, s)]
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
            is_excused = is_over or went_on_after(job, status)
        else:
            is_excused = has_a_driver_finished and status.job.startswith("ray-")
        if is_excused and not (status.kills and status.kills.since):
            status.health = "ended"


def _ended_together(ended: Sequence[Status]) -> bool:
    times = [status.last_seen for status in ended if status.step]
    return len(ended) > 1 and max(times, default=0) - min(times, default=0) < _WENT_ON_S
