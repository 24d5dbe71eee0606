"""`stepscope top`: the last steps of every rank."""

from collections.abc import Sequence
from itertools import groupby

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics.stragglers import WatchedSteps
from stepscope.analysis.report import judge_live
from stepscope.classify.whole_job import by_job
from stepscope.report.status import (
    ago,
    at_work,
    by_role,
    capturing,
    heading,
    outliers_first,
    trouble_line,
)
from stepscope.report.text import (
    SHARES,
    left_out,
    narrow_table,
    shares,
    sparkline,
    table,
    value_text,
)
from stepscope.report.verdicts import accepted_line, finding_text
from stepscope.store.control import ControlFolder
from stepscope.store.numerics import SERIES
from stepscope.store.status import Status
from stepscope.store.step_sources import DEVICE_PHASES
from stepscope.util.stderr import printable
from stepscope.util.wording import duration_us, size

_MOST_EVENTS = 5


def by_run(statuses: list[Status]) -> dict[str, list[Status]]:
    ordered = sorted(statuses, key=lambda status: status.run)
    return {run: list(ranks) for run, ranks in groupby(ordered, lambda status: status.run)}


def evidence_of(statuses: Sequence[Status]) -> Evidence:
    recent = {status.rank: status.recent for status in statuses if status.recent}
    by_step = [
        dict(
            enumerate(
                zip(its.wall_us, its.work_us, strict=False), its.last_step - len(its.work_us) + 1
            )
        )
        for its in recent.values()
    ]
    medians = {rank: its.median for rank, its in recent.items()}
    count, on_a_device = min(s.step for s in statuses), any(s.on_a_device for s in statuses)
    steps = WatchedSteps(medians, by_step, count, on_a_device)
    return Evidence("run", steps=steps, values=[status for status in statuses if status.values])


def top_text(statuses: list[Status], most_rows: int, control: ControlFolder) -> str:
    jobs = [_job_text(job, most_rows, control) for job in by_job(statuses).values()]
    return "\n\n".join(jobs) or "No job has stepped with this folder yet."


def _job_text(job: list[Status], most_rows: int, control: ControlFolder) -> str:
    lines, roles = [heading(job), *trouble_line(job)], by_role(job)
    most_rows = max(most_rows // len(roles), 2)
    for role, its in roles.items():
        if role:
            lines += ["", printable(f"{role}:")]
        if role and all(status.takes_no_steps for status in its):
            lines.append(_workers_text(its, most_rows))
        else:
            lines += [_run_text(run, most_rows, control) for run in by_run(its).values()]
    return "\n".join(lines)


def _workers_text(workers: list[Status], most_rows: int) -> str:
    busiest = sorted(workers, key=lambda s: (s.health == "serving", -(s.working_share or 0)))
    rows = [
        (
            s.rank,
            s.pid,
            s.health,
            capturing(s),
            at_work(s),
            *map(str, classify.where(s.stack)[:1] or "-"),
        )
        for s in busiest[:most_rows]
    ]
    header = ("rank", "pid", "health", "capture", "at work", "last seen in")
    more = left_out(len(workers), most_rows, "more, which work less")
    return "\n".join([narrow_table(header, rows, left=(2, 3, 5)), *more])


def _run_text(statuses: list[Status], most_rows: int, control: ControlFolder) -> str:
    evidence = evidence_of(statuses)
    suspect = None if evidence.straggler is None else evidence.straggler.rank
    shown = statuses
    if len(statuses) > most_rows:
        shown = sorted(outliers_first(statuses), key=lambda s: s.rank != suspect)[:most_rows]
    header = (
        "rank",
        "health",
        "capture",
        "step",
        "last step",
        "last steps",
        "median",
        "p95",
        *SHARES,
        "host",
        "device",
    )
    refusals = dict.fromkeys(status.config_error for status in statuses if status.config_error)
    lines = [printable(f"Refused: {refusal}") for refusal in refusals]
    standing, accepted = judge_live(evidence, control)
    lines += map(finding_text, standing)
    lines += [printable(f"Accepted: {accepted_line(each)}") for each in accepted]
    rows = [_row(status, len(header)) for status in shown]
    lines.append(narrow_table(header, rows, left=(1, 2, 5)))
    if timed := [s for s in shown if s.recent and "device_forward_us" in s.recent.median]:
        lines.append(_device_table(timed))
    if any(status.values for status in shown):
        lines.append(_values_table(shown))
    if len(shown) < len(statuses):
        lines.append(f"... and {len(statuses) - len(shown)} more, nearer to the typical")
    events = [(s.rank, s.recent.events) for s in shown if s.recent]
    said = [f"rank {rank}, {each[-n]}" for n in (1, 2, 3) for rank, each in events if each[n - 1 :]]
    more = left_out(len(said), _MOST_EVENTS, "more events, which the report has")
    return "\n".join([*lines, *map(printable, said[:_MOST_EVENTS]), *more])


def _device_table(statuses: list[Status]) -> str:
    columns = [*DEVICE_PHASES, "busy", "idle"]
    rows = [
        (s.rank, *(duration_us(s.recent.median.get(f"device_{name}_us")) for name in columns))
        for s in statuses
        if s.recent
    ]
    header = ("medians on the device of rank", *DEVICE_PHASES, "busy at least", "idle at most")
    return table(header, rows, left=())


def _values_table(statuses: list[Status]) -> str:
    rows = [
        (
            s.rank,
            s.values.step,
            *(value_text(s.values.last[n]) if n in s.values.last else "" for n in SERIES),
            s.values.skips if "scale" in s.values.last else "",
        )
        for s in statuses
        if s.values
    ]
    header = ("values of rank", "at step", *(name.replace("_", " ") for name in SERIES), "skips")
    return narrow_table(header, rows, left=())


def _row(status: Status, width: int) -> tuple[object, ...]:
    start = (status.rank, status.health, capturing(status), status.step, ago(status))
    recent = status.recent
    if recent is None:
        why = "no record: is the watch off?" if status.last_step_at else ""
        return (*start, why, *["-"] * (width - len(start) - 1))
    return (
        *start,
        sparkline(recent.wall_us[-24:]),
        duration_us(recent.median["wall_us"]),
        duration_us(recent.p95_us),
        *shares(recent.median),
        size(recent.host_bytes),
        size(recent.device_bytes),
    )
