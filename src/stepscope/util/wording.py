"""Figures, names and sets of ranks in a form that people read."""

import difflib
import time
from collections.abc import Iterable
from itertools import groupby

_LONG_UNITS = (("min", 60), ("h", 3600), ("days", 86400))


def clock(moment: float) -> str:
    """Formats a moment in this machine's time zone, which it names."""
    return time.strftime("%F %T %Z", time.localtime(moment))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if abs(seconds) >= 120:
        unit, length = max((u for u in _LONG_UNITS if abs(seconds) >= 2 * u[1]), key=lambda u: u[1])
        return f"{seconds / length:.1f} {unit}"
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if abs(seconds) >= 1e-3 else f"{seconds * 1e6:.0f} us"


def duration_us(microseconds: float | None) -> str:
    return duration(None if microseconds is None else microseconds / 1e6)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    power = sum(abs(count) >= 1024**n for n in (1, 2, 3))
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count:.0f} B"


def counted(count: float, noun: str, digits: str = ",") -> str:
    """Formats a count, such as "1 step" or "3 processes". `digits` is the format of the number."""
    number = format(round(count, 1) if count % 1 else int(count), digits)
    if number == "1":
        return f"1 {noun}"
    return f"{number} {noun}" + ("es" if noun.endswith(("s", "ch")) else "s")


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def cut_in_the_middle(name: str, width: int) -> str:
    """Kernels and modules often differ only in how their names end."""
    if len(name) <= width:
        return name
    return f"{name[: width - 3 - width // 3]}...{name[-(width // 3) :]}"


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Offers the right spelling of a name that the user has mistyped.

    A sentence with a space before it, or nothing if no known name is near.
    """
    by_folded = {name.lower(): name for name in known}
    found = difflib.get_close_matches(str(word).strip().lower()[:100], by_folded, n=1, cutoff=0.5)
    return f' Did you mean "{by_folded[found[0]]}"?' if found else ""


# Sets of ranks, written short.


def rank_text(ranks: Iterable[int]) -> str:
    """Formats ranks, such as `0,2-5`."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def named_ranks(ranks: Iterable[int]) -> str:
    """Names ranks, such as `rank 3` or `ranks 0,2-5`, cut short for a screen."""
    text = rank_text(ranks)
    shown = text if len(text) <= 60 else text[:60].rpartition(",")[0] + ",..."
    return f"rank {shown}" if text.isdecimal() else f"ranks {shown}"
