"""What there is to say about a process, kept in memory so that no thread waits for a disk."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from stepscope.store.outcome import Kind, Outcome

Level = Literal["INFO", "WARNING", "ERROR"]


@dataclass
class Event:
    """A line of the log. The status also keeps it, if it is a warning or an outcome."""

    time: float
    level: Level
    message: str
    is_warning: bool = False
    outcome: Outcome | None = None


class EventLog:
    def __init__(
        self,
        say: Callable[[str], None] = lambda _: None,
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        """`say` puts a message on the job's stderr."""
        self.say, self.on_news = say, on_news
        # Until they are passed on to the monitor, or written by it.
        self.pending: deque[Event] = deque(maxlen=2000)
        self.outcomes: deque[Outcome] = deque(maxlen=30)
        self.warnings: deque[str] = deque(maxlen=10)
        self.revision = 0

    def add(self, event: Event) -> None:
        """A new monitor may have been told of it already, among the last warnings or outcomes."""
        if event.is_warning and event.message not in list(self.warnings):
            self.warnings.append(event.message)
        if event.outcome is not None and event.outcome not in list(self.outcomes):
            self.outcomes.append(event.outcome)
        self.pending.append(event)
        self.revision += 1
        self.on_news()

    def log(self, message: str, level: Level = "INFO") -> None:
        self.add(Event(time.time(), level, message))

    def warn(self, message: str, *, loud: bool = True) -> None:
        """Say it once: a repeat of a recent warning is dropped."""
        if message not in list(self.warnings):
            if loud:
                self.say(message)
            self.add(Event(time.time(), "WARNING", message, is_warning=True))

    def outcome(
        self,
        request: str,
        kind: Kind,
        message: str,
        *,
        loud: bool = False,
        capture: str | None = None,
        trace: str | None = None,
        flaw: str | None = None,
    ) -> None:
        bad, now = kind in ("refused", "failed"), time.time()
        if loud or bad:
            self.say(message)
        outcome = Outcome(now, request, kind, message, capture, trace, flaw)
        line = f"request {request} {kind}: {message}"
        self.add(Event(now, "ERROR" if bad else "INFO", line, outcome=outcome))
