"""Offers the right spelling of a name that the user has mistyped."""

import difflib
from collections.abc import Iterable


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing if no known name is near."""
    by_folded = {name.lower(): name for name in known}
    found = difflib.get_close_matches(str(word).strip().lower()[:100], by_folded, n=1, cutoff=0.5)
    return f' Did you mean "{by_folded[found[0]]}"?' if found else ""
