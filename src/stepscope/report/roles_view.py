"""The roles of a job over one iteration, for the terminal."""

from stepscope.analysis.metrics.role_times import RoleLanes
from stepscope.base.units import duration_us
from stepscope.report.text import table

_SHADES = "·░▒▓█"


def lanes_text(lanes: RoleLanes | None) -> str:
    if lanes is None:
        return ""
    rows = [
        (
            name,
            "".join(" " if s is None else _SHADES[round(s * (len(_SHADES) - 1))] for s in shares),
        )
        for name, shares in lanes.working.items()
    ]
    title = (
        f"One iteration of {duration_us(lanes.iteration_us)}, as the mean of {lanes.iterations} "
        f"({_SHADES[-1]} all work, {_SHADES[0]} all wait):"
    )
    return f"{title}\n{table(rows[0], rows[1:], left=(0, 1))}"
