"""What the agent has to say, kept in memory so that no thread waits for a disk to say it."""

import time
from collections import deque

from stepscope.backends.recorder import Choice
from stepscope.base.stderr import say
from stepscope.store.status import Kind, Outcome


class EventLog:
    def __init__(self, prefix: str = "", *, quiet: bool = False) -> None:
        self._prefix, self._quiet = prefix, quiet
        self.lines: deque[tuple[float, str, str]] = deque(maxlen=2000)
        self.outcomes: deque[Outcome] = deque(maxlen=30)
        self.warnings: deque[str] = deque(maxlen=10)
        self.config_error: str | None = None
        self.choice: Choice | None = None
        self.last_opened: str | None = None
        self.revision = 0

    def log(self, message: str, level: str = "INFO") -> None:
        self.lines.append((time.time(), level, message))
        self.revision += 1

    def warn(self, message: str, *, loud: bool = True) -> None:
        """Say it once: a repeat of a recent warning is dropped."""
        if message not in list(self.warnings):
            self.warnings.append(message)
            self.log(message, "WARNING")
            if loud and not self._quiet:
                say(self._prefix + message)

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
        bad = kind in ("refused", "failed")
        self.outcomes.append(
            Outcome(
                time=time.time(),
                request=request,
                kind=kind,
                message=message,
                capture=capture,
                trace=trace,
                flaw=flaw,
            )
        )
        self.log(f"request {request} {kind}: {message}", "ERROR" if bad else "INFO")
        if (loud or bad) and not self._quiet:
            say(self._prefix + message)
