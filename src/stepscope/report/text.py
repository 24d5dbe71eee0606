"""Plain text for terminals. Whatever comes from a file or a trace stays inert."""

from collections.abc import Sequence

from stepscope.boot.stderr import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]], *, left: Sequence[int]) -> str:
    """The columns numbered in `left` are aligned left, and the rest right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
