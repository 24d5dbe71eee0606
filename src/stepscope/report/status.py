"""`stepscope status`: any number of ranks on one screen, outliers first."""

import os
import time
from collections import Counter, defaultdict
from itertools import repeat
from pathlib import Path
from statistics import median

from stepscope.classify.whole_job import by_job, has_roles, job_name, role_names
from stepscope.report.text import left_out, narrow_table, sentence
from stepscope.store.outcome import FOR_ANOTHER_ROLE
from stepscope.store.stacks import StackGroup
from stepscope.store.status import GONE, SUSPENDED, TROUBLE, Status
from stepscope.util.stderr import printable
from stepscope.util.wording import duration, duration_us, named_ranks, rank_text

_MOST_ROWS = 8
_MOST_REMARKS = 8


def status_text(
    folder: str | Path,
    statuses: list[Status],
    captures: list[str],
    problems: list[str],
    *,
    every_rank: bool = False,
) -> str:
    parts = [_job_text(job, every_rank) for job in by_job(statuses).values()]
    if not parts:
        parts = [
            f"No job has stepped with {folder} yet. To find out why: stepscope doctor {folder}"
        ]
    if captures:
        shown = captures if every_rank else captures[-_MOST_ROWS:]
        earlier = left_out(len(captures), len(shown), "earlier ones (--all)")
        listed = [printable(f"  {path}") for path in shown]
        parts.append("\n".join(["Captures, for stepscope report:", *listed, *earlier]))
    return "\n\n".join([*parts, *map(printable, problems[:3])])


def _job_text(job: list[Status], every_rank: bool) -> str:
    roles = by_role(job)
    shown = [
        (role, status)
        for role, its in roles.items()
        for status in outliers_first(its)[: None if every_rank else _MOST_ROWS]
    ]
    rows = [
        (
            role,
            s.rank,
            s.host,
            s.pid,
            s.health,
            capturing(s),
            step_text(s),
            ago(s),
            duration(s.step_time_s),
            duration_us(s.recent.p95_us if s.recent else None),
            at_work(s),
            s.driver or "-",
        )
        for role, s in shown
    ]
    header: tuple[str, ...] = (
        "role",
        "rank",
        "host",
        "pid",
        "health",
        "capture",
        "step",
        "last step",
    )
    header += ("median", "p95", "at work", "steps counted by")
    lines = [heading(job), *trouble_line(job), narrow_table(header, rows, left=(0, 2, 4, 5, 11))]
    if len(shown) < len(job):
        lines.append(f"... and {len(job) - len(shown)} more, nearer to the typical (--all)")
    said = remarks(job)
    most = len(said) if every_rank else _MOST_REMARKS
    more = left_out(len(said), most, "more remarks (--all)")
    return "\n".join([*lines, *map(printable, said[:most]), *more])


def by_role(job: list[Status]) -> dict[str, list[Status]]:
    """Groups a job's processes by role.

    Those that step come first. A job with one role gives it no name.
    """
    found = defaultdict(list)
    for status, role in zip(job, role_names(job) if has_roles(job) else repeat(""), strict=False):
        found[role].append(status)
    return dict(sorted(found.items(), key=lambda item: (item[1][0].takes_no_steps, item[0])))


def who(job: list[Status], some: list[Status]) -> str:
    """Names some processes: "ranks 0-3", or in a job with roles, "rollout (2 processes)"."""
    if not has_roles(job):
        return named_ranks(status.rank for status in some)
    chosen, said = set(map(id, some)), []
    for role, everyone in by_role(job).items():
        if len(its := [status for status in everyone if id(status) in chosen]) == 1:
            said.append(f"{role} (process {its[0].pid})")
        elif its:
            said.append(f"{role} ({len(its)} processes)")
    return ", ".join(said)


def heading(job: list[Status]) -> str:
    lead = next(status for status in job if status.run == (status.whole_job or status.run))
    by_health = defaultdict(list)
    for status in job:
        is_lost = status.state in ("dead", "silent") and status.health not in ("ended", SUSPENDED)
        by_health[status.state if is_lost else status.health].append(status)
    by_size = sorted(by_health.items(), key=lambda item: len(item[1]))
    said = [f"{health}: {who(job, its)}" for health, its in by_size]
    seen = {status.rank for status in job if status.world_size == lead.world_size}
    if absent := set(range(lead.world_size)) - seen:
        said.insert(len(said) - 1, f"not seen: {named_ranks(absent)}")
    return printable(f"Job {job_name(job)}, run {lead.run}. {sentence('; '.join(said))}")


def capturing(status: Status) -> str:
    """Says what a rank's profiler is doing.

    An idle profiler is no news, and would read as an idle job.
    """
    return "" if status.state in ("idle", "exiting", *GONE) else status.state


def step_text(status: Status) -> str:
    if status.global_step not in (None, status.step):
        return f"{status.step} (global {status.global_step})"
    return "-" if status.takes_no_steps and status.health != "starting" else str(status.step)


def at_work(status: Status) -> str:
    is_known = status.working_share is not None and status.state not in GONE
    return f"{status.working_share:.0%}" if is_known else ""


def ago(status: Status) -> str:
    seconds = status.since_last_step_s
    return (
        "-"
        if seconds is None
        else f"{seconds:.0f} s ago"
        if seconds < 120
        else f"{duration(seconds)} ago"
    )


def trouble_line(job: list[Status]) -> list[str]:
    failed = {health: [s for s in job if s.health == health] for health in TROUBLE}
    said = "; ".join(f"{health}: {who(job, its)}" for health, its in failed.items() if its)
    hint = "For who, where and why, run stepscope report on the folder."
    return [printable(f"{sentence(said)} {hint}")] if said else []


def outliers_first(statuses: list[Status]) -> list[Status]:
    states = Counter((status.health, status.state) for status in statuses)
    typical_step = median(status.step for status in statuses)
    typical_time = median([s.step_time_s for s in statuses if s.step_time_s] or [1.0])

    def ordinariness(status: Status) -> tuple[int, int, int, int]:
        slower = abs((status.step_time_s or typical_time) / typical_time - 1)
        # Ranks write their status a few seconds apart.
        behind_s = (typical_step - status.step) * typical_time
        oddness = max(int(slower / 0.1), int(behind_s / 10))
        return states[status.health, status.state], -oddness, -len(status.warnings), status.rank

    return sorted(statuses, key=ordinariness)


def remarks(statuses: list[Status]) -> list[str]:
    """Lists errors, warnings and news with the ranks that share each, the rarest first."""
    by_remark = defaultdict(list)
    for status in statuses:
        said = [f"warning: {warning}" for warning in status.warnings]
        if status.only_a_model and status.health == "starting" and status.state not in GONE:
            said.append("it has no optimizer so far; capture --seconds needs no steps")
        if status.health == "unknown":
            said.append(f"its monitor (pid {status.monitor}) has stopped writing, so this is old")
        said += filter(None, [status.sampling])
        if status.config_error:
            said.append(f"refused: {status.config_error}")
        for outcome in status.outcomes[-1:]:
            message, trace = outcome.message, outcome.trace
            if trace and len(statuses) > 1:
                message = message.replace(trace, os.path.dirname(trace))
            if message != status.config_error and not message.startswith(FOR_ANOTHER_ROLE):
                said.append(f"last request: {message}")
        said += [f"{where}: {state}" for where, state in status.daemons.items()]
        for remark in said:
            by_remark[remark].append(status)
    by_rarity = sorted(by_remark.items(), key=lambda item: len(item[1]))
    return [f"{who(statuses, its)}: {remark}" for remark, its in by_rarity]


_CAUSES = {"asked": "", "hang": ", written at {} for a hang", "frozen": ", holding the GIL at {}"}


def stacks_text(groups: list[StackGroup], silent_ranks: list[int], *, all_threads: bool) -> str:
    """Renders the ranks' stacks for the terminal."""
    parts = [_group_text(group, all_threads) for group in groups]
    if silent_ranks:
        why = "gone, not yet stepping, or on a node with another control folder"
        parts.append(f"No stack from {named_ranks(silent_ranks)}: {why}.")
    return "\n\n".join(parts)


def _group_text(group: StackGroup, all_threads: bool) -> str:
    steps = f", in step {rank_text(group['steps'])}" if group["steps"] else ""
    when = _CAUSES[group["cause"]].format(time.strftime("%F %T", time.localtime(group["time"])))
    lines = [f"{named_ranks(group['ranks']).capitalize()}{steps}{when} (innermost call last):"]
    lines += [f"  {frame}" for frame in group["frames"]]
    for thread in group["other_threads"] if all_threads else ():
        lines += [f"  Rank {group['ranks'][0]}, {thread['name']}:"]
        lines += [f"    {frame}" for frame in thread["frames"]]
    return "\n".join(map(printable, lines))
