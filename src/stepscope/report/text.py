"""Plain text for terminals. Whatever comes from a file or a trace stays inert."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from stepscope.util.stderr import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: Sequence[int]) -> str:
    """Lays rows out as a table.

    The columns numbered in `left` are aligned left, and the rest right.
    """
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def narrow_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], *, left: Sequence[int]
) -> str:
    """Leaves out the columns in which every cell is empty."""
    kept = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    names, *cells = ([row[index] for index in kept] for row in (header, *rows))
    return table(list(map(str, names)), cells, left=[kept.index(n) for n in left if n in kept])


def value_text(value: float | str | None) -> str:
    """Formats a value. A value that is not finite is stored as text."""
    return "-" if value is None else f"{float(value):.3g}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def left_out(count: int, shown: int, what: str) -> list[str]:
    """Gives the line that a shortened list needs, if any."""
    return [f"... and {count - shown} {what}"] if count > shown else []


SHARES = {
    "data": "data_us",
    "loop": "loop_us",
    "fwd": "forward_us",
    "bwd": "backward_us",
    "opt": "optimizer_us",
    "gc": "gc_us",
    "cpu": "cpu_us",
}


def shares(median_us: Mapping[str, int]) -> list[str]:
    """Gives the parts of a step in the watch's record, in the order of SHARES."""
    wall_us = median_us["wall_us"] or 1
    return [f"{median_us.get(column, 0) / wall_us:.0%}" for column in SHARES.values()]


def sparkline(values: Sequence[float]) -> str:
    """Draws from zero, so that noise looks flat."""
    top = max(*values, 2 * sorted(values)[len(values) // 2], 1)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * value / top)] for value in values)


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Opens a progress bar on stderr, shown only on a terminal.

    Yields a function that takes the share done and a label.
    """
    if not sys.stderr.isatty():
        yield lambda share, label: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=1)
        yield lambda share, label: progress.update(
            task, completed=share, description=printable(label)
        )
