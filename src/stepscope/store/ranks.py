"""Sets of ranks, written short."""

from collections.abc import Iterable
from itertools import groupby


def rank_text(ranks: Iterable[int]) -> str:
    """Such as `0,2-5`."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def named_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3` or `ranks 0,2-5`, cut short for a screen."""
    text = rank_text(ranks)
    shown = text if len(text) <= 60 else text[:60].rpartition(",")[0] + ",..."
    return f"rank {shown}" if text.isdecimal() else f"ranks {shown}"
