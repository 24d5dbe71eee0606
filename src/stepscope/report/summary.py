"""A report for the terminal. Three lines first: what is slow, how we know, and what to do."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from stepscope.analysis.model.digest import PHASES, Digest
from stepscope.analysis.processes import SampledProcess
from stepscope.analysis.read.step_log import History
from stepscope.analysis.report import Report
from stepscope.report import sections
from stepscope.report.sections import Format, SectionTable
from stepscope.report.text import SHARES, left_out, shares, sparkline, table, value_text
from stepscope.report.verdicts import (
    accepted_line,
    efficiency_text,
    finding_text,
    flops,
    headline,
    headline_of,
    lanes_text,
    run_text,
    start_up_text,
    throughput_text,
)
from stepscope.util.stderr import printable
from stepscope.util.wording import counted, cut_in_the_middle, duration_us, named_ranks, size

_MOST_RANKS, _MOST_OF_A_START_UP = 8, 6
_WHOLE_FINDINGS, _NAMED_FINDINGS, _BRIEF_ROWS, _BRIEF_NOTES = 2, 5, 5, 2
_BAR_WIDTH = 30
_FORMATS: dict[Format, Callable[[Any], str]] = {
    "duration": duration_us,
    "percent": "{:.0%}".format,
    "size": size,
    "count": "{:.4g}".format,
    "value": value_text,
    "flops": lambda rate: flops(rate, "FLOP/s"),
    "bandwidth": lambda rate: f"{rate / 1e9:.3g} GB/s" if rate else "-",
}


def summary(report: Report, top: int = 10) -> str:
    return "\n\n".join(filter(None, _parts(report, top)))


def brief(report: Report, top: int | None = None) -> str:
    """Fits one screen, unless `top` asks for more rows. Later findings get one line each."""
    answer = sections.answer(report)
    whole, named = report.findings[:_WHOLE_FINDINGS], report.findings[: top or _NAMED_FINDINGS]
    lines = [f"Also: {headline_of(each)}" for each in named[len(whole) :]]
    lines += left_out(len(report.findings), max(len(named), len(whole)), "more findings")
    parts = [
        printable(said) if isinstance(said, str) else finding_text(said)
        for said in answer
        if isinstance(said, str) or said in whole
    ]
    parts += ["\n".join(map(printable, lines)), _accepted(report, top or 2)]
    for found in sections.main_tables(report):
        with_bars = _with_bars(found) if found.id == "ledger" else found
        parts.append(_table_text(with_bars, top or _BRIEF_ROWS, widest=44))
    if not report.run:
        parts.append(start_up_text(report.start_up, top or _BRIEF_ROWS))
    said = [*(f"Not read: {p}" for p in report.problems), *(f"Note: {n}" for n in report.notes)]
    shown = top or _BRIEF_NOTES
    more = f"{counted(len(said) - shown, 'more note')} and all" if len(said) > shown else "all"
    last = f"For {more} tables: stepscope report {shlex.quote(report.path)} --full"
    return "\n\n".join(filter(None, [*parts, "\n".join(map(printable, [*said[:shown], last]))]))


def _accepted(report: Report, top: int) -> str:
    lines = [printable(f"Accepted: {accepted_line(each)}") for each in report.accepted[:top]]
    return "\n".join([*lines, *left_out(len(report.accepted), top, "more that are accepted")])


def _parts(report: Report, top: int) -> Iterator[str]:
    for said in sections.answer(report):
        yield printable(said) if isinstance(said, str) else finding_text(said)
    yield _accepted(report, top)
    unread = [printable(f"Not read: {problem}") for problem in report.problems[:top]]
    yield "\n".join([*unread, *left_out(len(report.problems), top, "more that were not read")])
    if report.about == "values":
        yield _table_text(sections.module_values(report.module_values), top, widest=44)
    yield _table_text(sections.roles(report.roles), len(report.roles))
    yield lanes_text(report.role_lanes)
    if report.about == "run" and report.run:
        yield run_text(report.run, top)
    yield start_up_text(report.start_up, min(top, _MOST_OF_A_START_UP))
    yield _step(report, top)
    yield throughput_text(report.throughput)
    yield from _processes(report.processes, top)
    if report.ranks:
        yield from _traces(report, top)
    for index, snapshot in enumerate(report.snapshots):
        yield _table_text(sections.snapshot(snapshot, index), top, widest=130)
    if report.history and (report.history.events or not report.ranks):
        yield _history(report.history, top)
    yield printable(headline(report.run)) if report.run and report.about != "run" else ""
    notes = [printable(f"Note: {note}") for note in report.notes[:top]]
    yield "\n".join([*notes, *left_out(len(report.notes), top, "more notes")])
    for ranks, command in sections.ways_to_perfetto(report)[:1]:
        yield printable(f"The timeline of {ranks}: {command}")


def _traces(report: Report, top: int) -> Iterator[str]:
    yield _ranks(report)
    yield _devices(report.ranks)
    yield _table_text(sections.collectives(report.collectives), len(report.collectives))
    yield _table_text(sections.links(report.ranks), top)
    yield efficiency_text(report.efficiency)
    each = "in all" if report.processes else "a step"
    times = {m.name: m.forward_us_per_step + m.backward_us_per_step for m in report.modules}
    largest = sorted(times, key=lambda name: (-times[name], name.count("/")))[: top + 2]
    modules = sorted(report.modules, key=lambda module: module.name not in largest)
    yield _table_text(sections.modules(f"Modules, {each}", modules, indented=True), top + 2)
    ranges = [operator for operator in report.operators if operator.kind == "range"]
    for name, found in {
        "operators": [operator for operator in report.operators if operator.kind != "range"],
        "ranges": sorted(ranges, key=lambda operator: -operator.total_us_per_step),
        "kernels": report.kernels,
    }.items():
        yield _table_text(sections.operators(name, f"Top {name}, {each}", found), top, widest=52)
    if peaks := [(digest.memory[0], digest.rank) for digest in report.ranks if digest.memory]:
        yield _table_text(sections.peak_memory(*max(peaks, key=lambda p: p[0].peak_bytes)), 5)


def cell_text(value: Any, how: Format, widest: int = 120) -> str:
    return cut_in_the_middle(value, widest) if how == "text" else _FORMATS[how](value)


def _table_text(found: SectionTable, top: int, widest: int = 80) -> str:
    # The title stands above the first column, and a column with nothing in it is left out.

    rows = found.rows[:top]
    kept = [
        i
        for i in range(len(found.columns))
        if not i or any(row[i] not in (None, "") for row in rows)
    ]
    header = [found.columns[i][0] if i else found.title for i in kept]
    cells = [[cell_text(row[i], found.columns[i][1], widest) for i in kept] for row in rows]
    left = [place for place, i in enumerate(kept) if found.columns[i][1] == "text"]
    lines = [printable(found.lead), table(header, cells, left=left) if rows else ""]
    return "\n".join(filter(None, [*lines, *left_out(len(found.rows), top, "smaller ones")]))


def _processes(processes: list[SampledProcess], top: int) -> Iterator[str]:
    # Ranks that stand in one place are shown together, the rarest place first.
    by_stack = defaultdict(list)
    for process in processes:
        by_stack[tuple(process.stack)].append(process.rank)
    if () in by_stack:
        yield from (_table_text(sections.places(each), top) for each in processes[:_MOST_RANKS])
        yield from left_out(len(processes), _MOST_RANKS, "more ranks")
        return
    for stack, ranks in sorted(by_stack.items(), key=lambda group: len(group[1])):
        title = f"{named_ranks(ranks).capitalize()} (innermost call last):"
        yield "\n  ".join(map(printable, [title, *stack]))


def _words(key: str) -> str:
    return key.replace("_", " ")


def _with_bars(found: SectionTable) -> SectionTable:
    rows = [(*row, "#" * round(row[2] * _BAR_WIDTH)) for row in found.rows]
    return SectionTable(found.id, found.title, [*found.columns, ("", "text")], list(rows))


def _step(report: Report, top: int) -> str:
    if (found := sections.ledger(report)) is None:
        return ""
    table = _with_bars(found)
    phases = (f"{_words(phase)} {duration_us(us)}" for phase, us in report.phases_us.items() if us)
    whose = (
        ", as the mean of the ranks"
        if len(report.ledger.by_rank if report.ledger else ()) > 1
        else ""
    )
    return f"{_table_text(table, top + 2, widest=60)}\nBy phase{whose}: {', '.join(phases)}."


def _notable(digests: list[Digest]) -> list[Digest]:
    """Picks the ranks that wait least for the others."""
    by_wait = sorted(digests, key=lambda d: d.phase_us("communication") / len(d.steps))
    return digests if len(digests) <= _MOST_RANKS else by_wait[:_MOST_RANKS]


def _ranks(report: Report) -> str:
    if report.ledger is None or len(report.ledger.by_rank) < 2 or report.processes:
        return ""
    by_wait = sorted(report.ledger.by_rank.items(), key=lambda each: each[1]["communication"])
    rows = [
        (rank, *(duration_us(its[p]) for p in PHASES))
        for rank, its in sorted(by_wait[:_MOST_RANKS])
    ]
    more = len(by_wait) - len(rows)
    footer = f"\n... and {more} more, which wait longer for the others" if more else ""
    return table(("Rank", *map(_words, PHASES)), rows, left=()) + footer


def _devices(digests: list[Digest]) -> str:
    rows = []
    for digest in _notable(digests):
        if (device := digest.device) is None:
            continue
        steps = [step.device for step in digest.steps if step.device]
        kinds = ("compute", "communication", "memory", "idle")
        parts = [sum(getattr(step, f"{kind}_us") for step in steps) for kind in kinds]
        idle = sum((Counter(step.idle_causes_us) for step in steps), Counter[str]())
        rows.append(
            (
                digest.rank
                if digest.device_id is None
                else f"{digest.rank}, device {digest.device_id}",
                *(f"{part / (sum(parts) or 1):.0%}" for part in parts),
                "-" if device.comm_overlap_pct is None else f"{device.comm_overlap_pct:.0f}%",
                duration_us(device.median_launch_delay_us),
                ", ".join(
                    f"{_words(cause)} {us / (parts[-1] or 1):.0%}"
                    for cause, us in idle.most_common(2)
                ),
            )
        )
    header = ("Device of rank", "compute", "comm.", "memory", "idle", "overlap")
    return table((*header, "launch delay", "idle for"), rows, left=(7,)) if rows else ""


def _history(history: History, top: int) -> str:
    rows = [
        (
            rank.rank,
            rank.steps,
            sparkline([point[1] for point in rank.points[:: len(rank.points) // 40 + 1]]),
            *map(duration_us, rank.recent_us),
            *shares(rank.median_us),
        )
        for rank in history.ranks[:_MOST_RANKS]
    ]
    header = ("Step log of rank", "steps", "step time", "last: median", "p95", *SHARES)
    events = [f"step {e.step}, {named_ranks(e.ranks)}: {e.message}" for e in history.events[-top:]]
    more_ranks = left_out(len(history.ranks), _MOST_RANKS, "more ranks")
    earlier = left_out(len(history.events) + history.events_left_out, len(events), "earlier events")
    return "\n".join(
        [table(header, rows, left=(2,)), *more_ranks, *map(printable, events), *earlier]
    )
