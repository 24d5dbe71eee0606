"""Judges the health of each process from its status file, its peers and /proc."""

import os
import time
from collections import defaultdict

from stepscope.classify import whole_job
from stepscope.errors import StepscopeError, describe
from stepscope.procfs import processes
from stepscope.procfs.processes import pid_namespace, process_start
from stepscope.store.control import ControlFolder
from stepscope.store.status import (
    GONE,
    IDLE,
    NODES,
    PAUSES,
    SUSPENDED,
    TROUBLE,
    UNWATCHED,
    WAITING,
    Status,
    read_file,
)
from stepscope.store.trouble import kills_in

SILENT_AFTER_S = 30.0
LONGEST_SUSPENSION_S = 14 * 86400.0
_FROZEN_AFTER_S = 6.0
_LAST_WRITE_S = 1.0
_FAILURES_SHOWN_FOR_S = 3 * 86400.0


def read_statuses(control: ControlFolder, *patterns: str) -> tuple[list[Status], list[str]]:
    """Returns the newest status of every process, and what is wrong with the files that we cannot
    read.
    """
    patterns = patterns or (f"{NODES}/*.json", "status/*.json")
    deadline = time.time() + _LAST_WRITE_S
    newest, problems = _read_newest(control, patterns)
    while any(map(_is_about_to_be_told, newest)) and time.time() < deadline:
        time.sleep(0.02)
        newest, problems = _read_newest(control, patterns)
    return _judged(newest), problems


def _is_about_to_be_told(status: Status) -> bool:
    """Tells whether the process has just ended, and its monitor has yet to write how, and with what
    code.
    """
    is_recent = time.time() - status.updated < _FROZEN_AFTER_S
    return is_recent and status.monitor != os.getpid() and _ending_is_untold(status)


def _ending_is_untold(status: Status) -> bool:
    if status.monitor is None or not is_on_this_host(status):
        return False
    return process_start(status.pid) != status.process_start and bool(process_start(status.monitor))


def _read_newest(
    control: ControlFolder, patterns: tuple[str, ...]
) -> tuple[list[Status], list[str]]:
    newest: dict[tuple[str, int, str], Status] = {}
    problems = []
    for path in (path for home in control.homes for p in patterns for path in home.glob(p)):
        try:
            found = read_file(path)
        except (OSError, StepscopeError) as error:
            problems.append(describe(error))
            continue
        for status in found:
            key = status.run, status.rank, f"{status.host} {status.pid}"
            if key not in newest or _recency(newest[key]) <= _recency(status):
                newest[key] = status
    return list(newest.values()), problems


def _judged(newest: list[Status]) -> list[Status]:
    if newest and all(status.as_of for status in newest):
        return newest
    for status in newest:
        status.state = true_state(status)
    statuses = _with_start_ups_in_their_runs(newest)
    living = {status.run for status in statuses if status.state not in GONE}
    runs = defaultdict(list)
    for status in statuses:
        status.health = _true_health(status, others_live=status.run in living)
        runs[status.run].append(status)
        if status.last_step_at is not None:
            status.since_last_step_s = round(max(time.time() - status.last_step_at, 0), 1)
    for ranks in runs.values():
        _judge_together(ranks)
    whole_job.join(statuses)
    return sorted(statuses, key=lambda s: (s.run, s.rank, f"{s.host} {s.pid}"))


def _judge_together(ranks: list[Status]) -> None:
    # A rank that stands still may only wait for one that has a reason to take no step.
    writing = list(filter(_is_writing, ranks))
    healths = {status.health for status in writing}
    stopped = [status for status in ranks if status.health == SUSPENDED]
    if stopped and healths <= {SUSPENDED}:  # A scheduler stops the monitors too.
        _give([s for s in ranks if s.state == "silent" or s.health == "unknown"], SUSPENDED)
    elif healths & ({"starting", *PAUSES} - {SUSPENDED, WAITING}) or any(
        status.runs_the_model for status in writing
    ):
        _give([status for status in writing if status.health == "stalled"], WAITING)
    elif "stalled" in healths:
        _give([*stopped, *(status for status in writing if status.health == WAITING)], "stalled")
    elif healths == {WAITING} and len(writing) >= ranks[0].world_size:
        _give(writing, "stalled")  # All have come, and all wait for each other.


def _give(statuses: list[Status], health: str) -> None:
    for status in statuses:
        status.health = health


def _with_start_ups_in_their_runs(statuses: list[Status]) -> list[Status]:
    # A process joins a run of its job that lacks its rank, and that was alive with it.
    joined = [status for status in statuses if status.start_up_run is None]
    stepped = {(status.host, status.pid, status.process_start) for status in joined}
    ranks = {(status.run, status.rank) for status in joined}
    # By job: each run's name, with the first and the last that is known of it.
    spans: dict[tuple[str, int], dict[str, tuple[float, float]]] = defaultdict(dict)

    def add(status: Status) -> None:
        runs = spans[_group(status)]
        began = status.watched_from or status.updated
        first, last = runs.get(status.run, (began, status.updated))
        runs[status.run] = min(first, began), max(last, status.updated)

    # Each is added only once it has begun, so that a search never meets the runs of later days.
    later = sorted(joined, key=lambda status: -(status.watched_from or status.updated))
    starting = (status for status in statuses if status.start_up_run is not None)
    for status in sorted(starting, key=lambda status: status.watched_from or 0):
        until = status.updated + _FROZEN_AFTER_S
        while later and (later[-1].watched_from or later[-1].updated) < until:
            add(later.pop())
        if (status.host, status.pid, status.process_start) in stepped:
            continue
        runs = spans[_group(status)]
        began = status.watched_from or 0
        for run, (first, last) in list(runs.items()):
            if began >= last + _FROZEN_AFTER_S:
                del runs[run]  # They come in order, so no later process overlaps it either.
            elif first < until and (run, status.rank) not in ranks:
                status.run = run
        add(status)
        ranks.add((status.run, status.rank))
        joined.append(status)
    return joined


def _group(status: Status) -> tuple[str, int]:
    return status.kin.peers or status.job, status.world_size


def _is_writing(status: Status) -> bool:
    return status.state not in GONE and time.time() - status.updated < _FROZEN_AFTER_S


def _true_health(status: Status, *, others_live: bool) -> str:
    if status.crash is not None:
        return "crashed"
    if status.state in ("exited", "exiting"):
        return "killed" if status.signal else "finished"
    if status.state == UNWATCHED:
        return UNWATCHED
    if status.state != "dead" and _is_suspended(status):
        return SUSPENDED
    if _has_lost_its_monitor(status):
        return "unknown"
    if status.state == "dead":
        count_kills(status)
        is_for_memory = status.kills is not None and status.kills.since
        return "ended" if status.pause == IDLE and not is_for_memory else "killed"
    if status.state == "silent":
        return "stalled" if others_live or is_on_this_host(status) else "killed"
    return status.health


def _is_suspended(status: Status) -> bool:
    # Its monitor may have been stopped with it, before or after it could write that.
    age_s = time.time() - status.updated
    if age_s > _FROZEN_AFTER_S and is_on_this_host(status):
        return processes.is_stopped(status.pid) and status.health != "stalled"
    return status.health == SUSPENDED and age_s < LONGEST_SUSPENSION_S


def _has_lost_its_monitor(status: Status) -> bool:
    # Nothing is then known of the process, except whether it lives.
    if status.state == "dead":
        is_untold = status.monitor != os.getpid() and _ending_is_untold(status)
        return is_untold and processes.is_stopped(status.monitor or 0)
    is_old = time.time() - status.updated > _FROZEN_AFTER_S
    return is_old and status.monitor is not None and is_on_this_host(status)


def count_kills(status: Status) -> None:
    kills = status.kills
    if kills is not None and kills.since is None and is_on_this_host(status):
        count = kills_in(kills.file)
        kills.since = None if count is None or count < kills.at_start else count - kills.at_start


def is_on_this_host(status: Status) -> bool:
    start = status.process_start or ""
    here = bool(start) and status.host == os.uname().nodename
    return here and start.startswith(f"{pid_namespace()}:")


def _recency(status: Status) -> tuple[bool, float, bool]:
    return status.state == "exited", status.updated, status.state == "dead"


def true_state(status: Status) -> str:
    """Returns the state that a process is really in.

    Its monitor may have died with it, or have stopped writing.
    """
    if status.state in GONE:
        return status.state
    if is_on_this_host(status) and process_start(status.pid) != status.process_start:
        return "dead"
    return "silent" if time.time() - status.updated > SILENT_AFTER_S else status.state


def _lives_unwatched(status: Status) -> bool:
    return status.health in ("unknown", SUSPENDED) and status.state != "dead"


def current(statuses: list[Status]) -> list[Status]:
    """Returns the jobs that still have a living process, or else the job that ended last."""
    jobs = {
        s.whole_job
        for s in statuses
        if s.state not in GONE or s.health == "stalled" or _lives_unwatched(s)
    }
    if statuses and not jobs:
        jobs = {max(statuses, key=lambda status: status.updated).whole_job}
    return [status for status in statuses if status.whole_job in jobs]


def listed(statuses: list[Status]) -> list[Status]:
    """Returns the current jobs, and those that have ended badly and have not been
    launched again.
    """
    jobs, shown = whole_job.by_job(statuses), {status.whole_job for status in current(statuses)}
    relaunches = whole_job.Relaunches(jobs.values())
    for name, job in jobs.items():
        is_recent = time.time() - max(status.updated for status in job) < _FAILURES_SHOWN_FOR_S
        if name not in shown and is_recent and any(status.health in TROUBLE for status in job):
            shown |= set() if relaunches.has_one(job) else {name}
    return [status for status in statuses if status.whole_job in shown]
