"""Makes a timer include the work that its span queued on the accelerator."""

from collections import deque
from typing import Any

from stepscope.backends.registry import current_backend


def synchronize() -> None:
    """Not while a graph is being captured, which it would ruin."""
    if not (backend := current_backend()).capturing_a_graph():
        backend.synchronize()


def record_event() -> Any:
    """On the current stream. None where the host's clock has to do."""
    backend = current_backend()
    if backend.runtime is None or backend.capturing_a_graph():
        return None
    event = backend.runtime.Event(enable_timing=True)
    event.record()
    return event


class EventSpans:
    """Spans between device events, which the device may not have reached yet."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, Any]] = deque()

    def add(self, began: Any, ended: Any) -> None:
        self._pending.append((began, ended))

    def take_seconds(self, *, wait: bool) -> float:
        seconds = 0.0
        while self._pending and (wait or all(event.query() for event in self._pending[0])):
            began, ended = self._pending.popleft()
            began.synchronize()
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
        return seconds

    def clear(self) -> None:
        self._pending.clear()
