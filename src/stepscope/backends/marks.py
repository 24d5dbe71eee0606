"""Named ranges for the spans that the manual APIs time, while a window of ours records."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Kineto writes a name into its JSON as it is.
_BREAKS_JSON = re.compile(r"[\x00-\x1f\\\ud800-\udfff]")


class Marks:
    def __init__(self, begin: Callable[[str], Any], end: Callable[[Any], None]) -> None:
        self._begin, self._end = begin, end
        self._open: dict[object, Any] = {}

    def begin(self, span: object, name: object) -> None:
        self._open[span] = self._begin(_BREAKS_JSON.sub("_", str(name).replace('"', "'")))

    def end(self, span: object) -> None:
        """A span that began before the window has no range."""
        if (handle := self._open.pop(span, None)) is not None:
            self._end(handle)

    def end_all(self) -> None:
        for span in reversed(list(self._open)):
            self.end(span)


current: Marks | None = None


@contextmanager
def live(begin: Callable[[str], Any], end: Callable[[Any], None]) -> Iterator[None]:
    """No range outlives its window, whose buffers it points into."""
    global current
    current = marks = Marks(begin, end)
    try:
        yield
    finally:
        current = None
        marks.end_all()
