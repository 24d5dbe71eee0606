"""`stepscope diff`, for the terminal and as a page."""

from collections.abc import Iterator

from msgspec.structs import astuple

from stepscope.analysis.diff import Change, Diff
from stepscope.analysis.model.environment import SettingDifference, shown
from stepscope.report.page import filled
from stepscope.report.sections import Format, SectionTable
from stepscope.report.text import left_out, table
from stepscope.util.stderr import printable
from stepscope.util.wording import duration_us, shortened

# `stepscope diff` for the terminal.


def diff_text(diff: Diff, top: int = 10) -> str:
    parts = [verdict(diff)]
    for title, differences in (("Environment", diff.environment), ("Work (per step)", diff.work)):
        if differences:
            parts.append(_differences(title, differences, top))
    for kind in dict.fromkeys(sorted((c.kind for c in diff.changes), key=ORDER.index)):
        rows = [_row(change) for change in diff.changes if change.kind == kind]
        header = (f"{kind.capitalize()} (per step)", "before", "after", "change", "", "noise")
        lines = [table(header, rows[:top], left=(0,)), *left_out(len(rows), top, "smaller ones")]
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, *(printable(f"Note: {note}") for note in diff.notes)])


_WIDE_NOISE_PCT = 10
ORDER = ("phase", "function", "device", "collective", "operator", "kernel")


def verdict(diff: Diff) -> str:
    return (
        _about_the_step(diff.step, diff.slower_pct.high or 0) + _throughput(diff) + _same_work(diff)
    )


def _same_work(diff: Diff) -> str:
    by, (before, after) = diff.slower_pct, diff.launches
    if by.low is None or by.high is None:
        return ""
    launches = f", by {before} launches against {after}" if max(before, after) > 1 else ""
    return (
        f" The time for the same work changed by {by.measured:+.1f}% "
        f"({by.low:+.1f}% to {by.high:+.1f}%){launches}."
    )


def _about_the_step(step: Change, most_pct: float) -> str:
    times = f"{duration_us(step.before_us)} before, {duration_us(step.after_us)} after"
    noise = "" if step.noise_us is None else f", noise {duration_us(step.noise_us)}"
    if not step.significant and most_pct > _WIDE_NOISE_PCT:
        return f"Inconclusive. The step time has not changed beyond its noise: {times}{noise}."
    if not step.significant:
        return f"The step time has not changed beyond its noise: {times}{noise}."
    way = "slower" if step.change_us > 0 else "faster"
    return f"A step is {abs(step.change_pct or 0):.1f}% {way}: {times}{noise}."


def _throughput(diff: Diff) -> str:
    # It is news only where a step does more or less than before.
    by_the_step = 100 * (diff.step.before_us / (diff.step.after_us or 1) - 1)
    return "".join(
        f" But a step has {'more' if rate.change_pct > by_the_step else 'fewer'} {rate.name}: "
        f"{rate.name} a second {'rose' if rate.change_pct > 0 else 'fell'} by "
        f"{abs(rate.change_pct):.0f}%, from {rate.before:,.1f} to {rate.after:,.1f}."
        for rate in diff.throughput[-1:]
        if abs(rate.change_pct - by_the_step) > 5 + rate.noise_pct
    )


def _differences(title: str, found: list[SettingDifference], top: int) -> str:
    rows = [[shortened(shown(text), 50) for text in astuple(each)] for each in found[:top]]
    lines = table((title, "before", "after"), rows, left=(0, 1, 2))
    return "\n".join([lines, *left_out(len(found), top, "more")])


def _row(change: Change) -> tuple[str, ...]:
    return (
        shortened(change.name, 60),
        duration_us(change.before_us),
        duration_us(change.after_us),
        ("+" if change.change_us > 0 else "") + duration_us(change.change_us),
        "new" if change.change_pct is None else f"{change.change_pct:+.0f}%",
        duration_us(change.noise_us),
    )


_TITLES = {
    "samples": "Python stacks, in a mean step",
    "flame": "Calls in the trace, in a mean step",
}


def diff_page(diff: Diff) -> bytes:
    """Renders a diff as a page."""
    return filled(
        {
            "title": f"{diff.before} against {diff.after}",
            "heading": "stepscope diff",
            "subtitle": f"Before: {diff.before}. After: {diff.after}.",
            "verdict": verdict(diff),
            "notes": diff.notes,
            "flames": [
                {"id": name, "title": _TITLES[name], "before": before, "after": after}
                for name, (before, after) in diff.flames.items()
            ],
            "clocks": dict.fromkeys(("samples", "flame", "operator"), "host")
            | dict.fromkeys(("device", "kernel"), "device")
            | dict.fromkeys(("findings", "phase", "collective"), diff.clock),
            "tables": list(_tables(diff)),
        }
    )


def _tables(diff: Diff) -> Iterator[SectionTable]:
    for name, found in (("Environment", diff.environment), ("Work in a step", diff.work)):
        rows = [tuple(map(shown, astuple(each))) for each in found]
        yield SectionTable(
            name.split()[0].lower(), name, [(n, "text") for n in ("name", "before", "after")], rows
        )
    columns: list[tuple[str, Format]] = [
        ("name", "text"),
        ("before", "duration"),
        ("after", "duration"),
    ]
    columns += [("change", "change"), ("noise", "duration")]
    for kind in ORDER:
        changes = [change for change in diff.changes if change.kind == kind]
        figures = [(c.name, c.before_us, c.after_us, c.change_us, c.noise_us) for c in changes]
        yield SectionTable(kind, f"Changes by {kind}, in a mean step", columns, list(figures))
