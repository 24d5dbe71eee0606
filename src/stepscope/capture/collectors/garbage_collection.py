"""When Python's garbage collector ran, which Kineto does not note."""

from collections import deque
from contextlib import ExitStack
from typing import Any

from stepscope.base import gc_timing
from stepscope.capture.collectors.collector import Collector
from stepscope.config.model import Config

_SHORTEST_NS = 100_000
_MOST_SPANS = 10_000


class GcCollector(Collector):
    name = "gc"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._spans_ns: deque[tuple[int, int]] = deque(maxlen=_MOST_SPANS)
        self._undo = ExitStack()

    def start(self) -> None:
        gc_timing.keep_spans(self._undo, self._spans_ns, _SHORTEST_NS)

    def stop(self) -> None:
        self._undo.close()

    def trace_header(self) -> dict[str, Any]:
        return {"collections_ns": list(self._spans_ns)}
