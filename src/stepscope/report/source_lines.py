"""A few lines of the user's source around a place, without secrets."""

import re
from contextlib import suppress

from msgspec import Struct

from stepscope.analysis.report import Report
from stepscope.classify import Place
from stepscope.store.files import read_snapshot
from stepscope.util.redaction import redacted
from stepscope.util.wording import shortened

_LINES_AROUND, _LONGEST_LINE, _MOST_BYTES = 2, 200, 2 << 20


class SourceExcerpt(Struct):
    file: str
    first_line: int
    line: int
    lines: list[str]


def source_of(place: Place | None, report: Report) -> SourceExcerpt | None:
    """Gives None unless the file is Python, and still defines that function above that line."""
    file = report.source_files.get(str(place), "")
    with suppress(OSError, ValueError):
        if place is not None and file.startswith("/") and file.endswith(".py"):
            lines = read_snapshot(file, _MOST_BYTES).content.decode(errors="replace").split("\n")
            name, above = place.function.rpartition(".")[2], "\n".join(lines[: place.line])
            is_there = name.startswith("<") or re.search(rf"\bdef {re.escape(name)}\b", above)
            if is_there and 0 < place.line <= len(lines):
                first = max(place.line - _LINES_AROUND, 1)
                shown = lines[first - 1 : place.line + _LINES_AROUND]
                shown = [shortened(redacted(line).rstrip(), _LONGEST_LINE) for line in shown]
                return SourceExcerpt(place.file, first, place.line, shown)
    return None
