"""`stepscope diff` for the terminal."""

from stepscope.analysis.diff import Change, Diff
from stepscope.base.stderr import printable
from stepscope.base.units import duration_us, shortened
from stepscope.report.text import left_out, table


def diff_text(diff: Diff, top: int = 10) -> str:
    parts = [_verdict(diff.step)]
    for kind in dict.fromkeys(sorted((c.kind for c in diff.changes), key=_ORDER.index)):
        rows = [_row(change) for change in diff.changes if change.kind == kind]
        header = (f"{kind.capitalize()}, a step", "before", "after", "change", "", "noise")
        lines = [table(header, rows[:top], left=(0,)), *left_out(len(rows), top, "smaller ones")]
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, *(printable(f"Note: {note}") for note in diff.notes)])


_WIDE_NOISE = 0.1
_ORDER = ("phase", "function", "device", "collective", "operator", "kernel")


def _verdict(step: Change) -> str:
    times = f"{duration_us(step.before_us)} before, {duration_us(step.after_us)} after"
    noise = "" if step.noise_us is None else f", noise {duration_us(step.noise_us)}"
    if not step.significant and (step.noise_us or 0) > _WIDE_NOISE * step.before_us:
        return f"Inconclusive. The step time has not changed beyond its noise: {times}{noise}."
    if not step.significant:
        return f"The step time has not changed beyond its noise: {times}{noise}."
    way = "slower" if step.change_us > 0 else "faster"
    return f"A step is {abs(step.change_pct or 0):.1f}% {way}: {times}{noise}."


def _row(change: Change) -> tuple[str, ...]:
    return (
        shortened(change.name, 60),
        duration_us(change.before_us),
        duration_us(change.after_us),
        "+" * (change.change_us > 0) + duration_us(change.change_us),
        "new" if change.change_pct is None else f"{change.change_pct:+.0f}%",
        duration_us(change.noise_us),
    )
