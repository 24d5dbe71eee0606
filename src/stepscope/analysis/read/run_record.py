"""All that a control folder holds of one run."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

import numpy as np

from stepscope.analysis.metrics.memory_growth import COPIED, FEWEST_READINGS, Series
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.metrics.stragglers import WatchedSteps
from stepscope.analysis.model.roles import RoleMember, Roles
from stepscope.analysis.read.step_log import History, StepTable, read_history
from stepscope.classify import whole_job
from stepscope.classify.health import current, read_statuses
from stepscope.errors import StepscopeError, describe
from stepscope.store import bundle, capture, role_log, run_log, stacks, step_log
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.role_log import RoleSample
from stepscope.store.run_log import InferenceLoop, Period, RunLog
from stepscope.store.status import GONE, Status
from stepscope.util.wording import did_you_mean, named_ranks

_MOST_PROCESSES, _MOST_MOMENTS = 256, 10_000
# A look stands for a moment that is this many of its process's usual intervals away, at most.
_NEAR = 2.5


def read_roles(
    control: ControlFolder, run: str, statuses: Sequence[Status], notes: list[str]
) -> Roles | None:
    """Reads the role logs of a job, and lines them up with those of the run that is asked about.

    Gives None for a job with one role.
    """
    names = {status.whole_job for status in statuses if status.run == run}
    if not whole_job.has_roles(job := [each for each in statuses if each.whole_job in names]):
        return None
    roles = whole_job.role_names(job)
    members = [RoleMember(status, name) for status, name in zip(job, roles, strict=True)]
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


def _nearest(looks: list[RoleSample], moments: np.ndarray) -> list[RoleSample | None]:
    if len(looks) < 2 or not len(moments):
        return [None] * len(moments)
    times = np.array([look.time for look in looks])
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, moments)
    is_near = abs(times[nearest] - moments) <= _NEAR * np.median(np.diff(times))
    return [looks[n] if near else None for n, near in zip(nearest, is_near, strict=True)]


_MOST_RANKS = 8
_STEPS_COMPARED = 500


@dataclass
class RunRecord:
    control: ControlFolder
    run: str
    history: History | None = None
    tables: dict[int, StepTable] = field(default_factory=dict)
    timelines: list[RunTimeline] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Of every rank, and not only of those whose samples are read.
    environments: dict[int, dict[str, str]] = field(default_factory=dict)
    roles: Roles | None = None

    @property
    def inference_loops(self) -> list[InferenceLoop]:
        return [loop for each in self.timelines for loop in each.header.inference_loops]


def runs_in(control: ControlFolder) -> list[str]:
    """Lists the runs in a control folder. The one that wrote last comes last."""
    written: dict[str, float] = {}
    for entry in (*control.files_in(step_log.FOLDER), *control.files_in(run_log.FOLDER)):
        if entry.name.endswith(".jsonl") and entry.name.count("-") >= 3:
            with suppress(FileNotFoundError):
                run = "-".join(entry.name.split("-")[:3])
                written[run] = max(written.get(run, 0), entry.stat().st_mtime)
    return sorted(written, key=lambda run: (written[run], run))


def of_a_capture(path: Path) -> RunRecord | None:
    with suppress(OSError, StepscopeError):
        if (found := _origin_of(path)) is not None:
            return read(*found, read_statuses(found[0])[0])
    return None


def control_of_a_capture(path: Path) -> ControlFolder | None:
    return found[0] if (found := _origin_of(path)) else None


def _origin_of(path: Path) -> tuple[ControlFolder, str] | None:
    """Gives the control folder and the run."""
    for manifest in sorted(path.glob("rank*.manifest"))[:1] if path.is_dir() else ():
        with suppress(OSError, StepscopeError):
            about = read_document(manifest, capture.VERSION, capture.Manifest)
            bundled = bundle.root_of(path)
            control = ControlFolder(bundled / bundle.CONTROL if bundled else about.control)
            return control, about.run
    return None


def in_control_folder(path: Path, run: str | None = None) -> RunRecord | None:
    """Reads the named run, or else the last."""
    runs = runs_in(control := ControlFolder(path)) if path.is_dir() else []
    statuses = read_statuses(control)[0] if runs or (path / "status").is_dir() else []
    # A job that has not stepped yet has only a status. One that trains goes before it.
    latest = sorted(current(statuses), key=lambda s: (not s.takes_no_steps, s.step > 0, s.updated))
    # Of a job's several groups that step, always the same one.
    leads = [s for s in latest if s.run == latest[-1].whole_job and s.step]
    latest += leads
    runs = list(dict.fromkeys([*runs, *(status.run for status in statuses)]))
    if run is not None and run not in runs:
        raise StepscopeError(f"{path} has no run {run}.{did_you_mean(run, runs)}")
    return (
        read(control, run or (latest[-1].run if latest else runs[-1]), statuses) if runs else None
    )


def read(control: ControlFolder, run: str, statuses: Sequence[Status]) -> RunRecord | None:
    record = RunRecord(control, run)
    record.statuses = [status for status in statuses if status.run == run]
    since = max((status.counted_since or 0 for status in record.statuses), default=0)
    if since:
        record.notes.append(
            "The backward passes before the optimizer's first step count as start-up."
        )
    record.history, record.tables = read_history(control, run, record.notes, since)
    record.roles = read_roles(control, run, statuses, record.notes)
    job = {status.whole_job for status in record.statuses}
    trainers = {s.run for s in statuses if s.step and s.whole_job in job}
    if others := sorted(trainers - {run}):
        record.notes.append(
            f"The job has {len(trainers)} trainers or groups that step apart. The step times are "
            f"those of run {run}; for another's, add --run {others[0]}."
        )
    paths = run_log.paths(control).get(run, {})
    for rank in (chosen := _telling_ranks(sorted(paths), record.history)):
        try:
            if (log := _after(run_log.read(paths[rank]), since)).periods:
                record.timelines.append(RunTimeline(log))
        except (OSError, StepscopeError) as error:
            record.notes.append(f"The run's samples are left out: {describe(error).rstrip('.')}.")
    for rank, path in paths.items():
        with suppress(OSError, StepscopeError):
            if (header := run_log.read_header(path)) and header.settings:
                record.environments[rank] = header.settings.environment
    if len(chosen) < len(paths):
        record.notes.append(
            f"Of {len(paths)} ranks, the samples of {named_ranks(chosen)} are read."
        )
    return record if record.history or record.timelines or record.statuses else None


def _after(log: RunLog, since: float) -> RunLog:
    if since:
        log.periods = [period for period in log.periods if period.start >= since]
        log.header.sampled_from = log.header.first_step_at = min(
            [p.start for p in log.periods] or [since]
        )
    return log


def _telling_ranks(ranks: Sequence[int], past: History | None) -> list[int]:
    """Picks the first, the last, and those that wait least in backward, as one at fault does."""
    by_wait = sorted(past.ranks if past else (), key=lambda rank: rank.median_us["backward_us"])
    suspects = [past.straggler.rank] if past and past.straggler else []
    wanted = [*ranks[:1], *suspects, *ranks[-1:], *(each.rank for each in by_wait), *ranks]
    return sorted([rank for rank in dict.fromkeys(wanted) if rank in ranks][:_MOST_RANKS])


def memory_of(record: RunRecord) -> Iterator[Series]:
    for timeline in record.timelines:
        for holder in ("host", "device", "workers"):
            periods = [p for p in timeline.periods if p.steps and p.memory.get(holder)]
            periods = _before_a_recent_window(_before_the_end(periods, holder, record))
            if periods:
                rows = [
                    (p.first_step + p.steps / 2, (p.start + p.end) / 2, p.memory[holder])
                    for p in periods
                ]
                free = periods[-1].memory.get("device_free" if holder == "device" else "host_free")
                step, time, used = np.array(rows).T
                yield Series(timeline.header.rank, holder, step, time, used, free)
        yield from _copied_pages(timeline)
    sampled = {timeline.header.rank for timeline in record.timelines}
    for rank in record.history.ranks if record.history else ():
        for column, holder in enumerate(("host", "device"), 1):
            readings = [(each[0], each[column]) for each in rank.memory if each[column]]
            if readings and rank.rank not in sampled:
                (step, used), table = np.array(readings, float).T, record.tables[rank.rank]
                time = np.asarray(np.interp(step, table.step, table.ended))
                yield Series(rank.rank, holder, step, time, used, None)


def _before_the_end(periods: list[Period], holder: str, record: RunRecord) -> list[Period]:
    # A job that ends frees its memory, and its last period has the least that it then used.
    has_ended = all(status.state in GONE for status in record.statuses)
    has_fallen = len(periods) > 1 and periods[-1].memory[holder] <= periods[-2].memory[holder]
    return periods[:-1] if has_ended and has_fallen else periods


def _copied_pages(timeline: RunTimeline) -> Iterator[Series]:
    if periods := [
        period for period in timeline.periods if period.steps and COPIED in period.gauges
    ]:
        rows = [(p.first_step + p.steps, p.end, p.gauges[COPIED].used) for p in periods]
        (step, time, used), last = np.array(rows).T, periods[-1]
        free, to_come = last.memory.get("host_free"), last.gauges[COPIED].free
        yield Series(timeline.header.rank, COPIED, step, time, used, free, to_come)


def _before_a_recent_window(periods: list[Period]) -> list[Period]:
    # A window's close gives freed memory back, which at the end would look like levelling off.
    recent = range(max(len(periods) - FEWEST_READINGS, 2 * FEWEST_READINGS), len(periods))
    # The histogram leaves out the steps of our windows.
    ours = (at for at in recent if sum(periods[at].histogram.values()) < periods[at].steps)
    return periods[: next(ours, None)]


def watched_steps(record: RunRecord) -> WatchedSteps | None:
    if record.history is None:
        return None
    by_step = []
    for table in record.tables.values():
        rows = np.flatnonzero(~table.profiled)[-_STEPS_COMPARED:]
        work = step_log.own_work_us(table.columns[:, rows].T)
        pairs = np.column_stack((table["wall_us"][rows], work)).tolist()
        by_step.append(dict(zip(table.step[rows].tolist(), pairs, strict=True)))
    ranks = record.history.ranks
    on_a_device = any(status.on_a_device for status in record.statuses)
    on_a_device |= any(timeline.on_a_device for timeline in record.timelines)
    medians = {each.rank: each.median_us for each in ranks}
    return WatchedSteps(medians, by_step, ranks[0].steps, on_a_device)
