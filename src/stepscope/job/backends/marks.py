"""Named ranges for the spans that the manual APIs time, while a window of ours records."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stepscope.util.unpatched import get_ident

# Kineto writes a name into its JSON as it is.
_BREAKS_JSON = re.compile(r"[\x00-\x1f\\\ud800-\udfff]")
_CONTINUED = " (continued)"


def range_name(name: object) -> str:
    return _BREAKS_JSON.sub("_", str(name).replace('"', "'"))


class Marks:
    def __init__(self, begin: Callable[[str], Any], end: Callable[[Any], None]) -> None:
        self._begin, self._end = begin, end
        # By span: its range, the range's name, and its thread.
        self._open: dict[object, tuple[Any, str, int]] = {}

    def begin(self, span: object, name: object) -> None:
        text = range_name(name)
        self._open[span] = self._begin(text), text, get_ident()

    def end(self, span: object) -> None:
        """Ends the range of a span. A span that began before the window has no range."""
        if (entry := self._open.pop(span, None)) is not None:
            self._end(entry[0])

    def end_all(self, thread: int | None = None) -> list[tuple[object, str]]:
        """Returns the spans with their names, the outermost first."""
        spans = [(s, name) for s, (_, name, on) in list(self._open.items()) if thread in (None, on)]
        for span, _ in reversed(spans):
            self.end(span)
        return spans


current: Marks | None = None


@contextmanager
def live(begin: Callable[[str], Any], end: Callable[[Any], None]) -> Iterator[None]:
    global current
    current = marks = Marks(begin, end)
    try:
        yield
    finally:
        current = None
        marks.end_all()


@contextmanager
def between_steps() -> Iterator[None]:
    """Splits the ranges around a step's end, since Perfetto drops one that does not nest."""
    marks = current
    spans = [] if marks is None else marks.end_all(get_ident())
    yield
    for span, name in spans:
        assert marks is not None
        marks.begin(span, name.removesuffix(_CONTINUED) + _CONTINUED)
