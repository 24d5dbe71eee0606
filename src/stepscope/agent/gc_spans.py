"""Notes when Python's garbage collector ran during a window, which Kineto does not."""

import gc
import time
from collections import deque
from contextlib import suppress

from stepscope.backends.dynamo import never_compiled

_SHORTEST_NS = 100_000
_MOST_KEPT = 10_000


class Collections:
    """Plain times, since a profiler's range is not safe to open wherever the collector may run."""

    def __init__(self) -> None:
        self.spans_ns: deque[tuple[int, int]] = deque(maxlen=_MOST_KEPT)
        self._began = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    @never_compiled
    def _on_collection(self, phase: str, _: object) -> None:
        now = time.time_ns()
        if phase == "start":
            self._began = now
        elif self._began and now - self._began >= _SHORTEST_NS:
            self.spans_ns.append((self._began, now))
