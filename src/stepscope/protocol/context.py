"""What the parts that work for one process know about it."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stepscope.config.model import Choice, Config, Request
from stepscope.errors import describe
from stepscope.protocol.identity import Identity
from stepscope.protocol.shared_memory import NEVER
from stepscope.store import remote
from stepscope.store.capture import check_writable
from stepscope.store.control import ControlFolder
from stepscope.store.outcome import Kind, Outcome
from stepscope.util import threads
from stepscope.util.unpatched import Empty, SimpleQueue

Level = Literal["INFO", "WARNING", "ERROR"]


@dataclass
class LogEvent:
    """A line of the log. The status also keeps it, if it is a warning or an outcome."""

    time: float
    level: Level
    message: str
    is_warning: bool = False
    outcome: Outcome | None = None


class EventLog:
    """What there is to say about a process, kept in memory so that no thread waits for a disk."""

    def __init__(
        self,
        say: Callable[[str], None] = lambda _: None,
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        # `say` puts a message on the job's stderr.
        self.say, self.on_news = say, on_news
        # Until they are passed on to the monitor, or written by it.
        self.pending: deque[LogEvent] = deque(maxlen=2000)
        self.outcomes: deque[Outcome] = deque(maxlen=30)
        self.warnings: deque[str] = deque(maxlen=10)
        self.revision = 0

    def add(self, event: LogEvent) -> None:
        """Records an event.

        A new monitor may have been told of it already, among the last warnings or outcomes.
        """
        if event.is_warning and event.message not in list(self.warnings):
            self.warnings.append(event.message)
        if event.outcome is not None and event.outcome not in list(self.outcomes):
            self.outcomes.append(event.outcome)
        self.pending.append(event)
        self.revision += 1
        self.on_news()

    def log(self, message: str, level: Level = "INFO") -> None:
        self.add(LogEvent(time.time(), level, message))

    def warn(self, message: str, *, loud: bool = True) -> None:
        """Warns once: a repeat of a recent warning is dropped."""
        if message not in list(self.warnings):
            if loud:
                self.say(message)
            self.add(LogEvent(time.time(), "WARNING", message, is_warning=True))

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
        self.add(LogEvent(now, "ERROR" if bad else "INFO", line, outcome=outcome))


@dataclass
class StepRange:
    first: int
    last: int = NEVER


@dataclass
class Context:
    identity: Identity
    event_log: EventLog
    control: ControlFolder
    cwd: Path
    run: str
    # In the job, of its last windows: their steps, how one was recorded, and the file's request.
    profiled_steps: deque[StepRange] = field(default_factory=lambda: deque(maxlen=32))
    choice: Choice | None = None
    last_opened: str | None = None

    def prof_dir(self, config: Config) -> Path:
        named = config.out or config.prof_dir
        return (
            remote.staging_folder(named)
            if remote.is_url(named)
            else self.cwd / os.path.expanduser(named)
        )


# Checks the output folder before a window, so that none is recorded in vain.


_ANSWER_WITHIN_S = 3.0
_MOST_UNANSWERED = 8
_unanswered: dict[Path, threads.Thread] = {}


def why_unwritable(context: Context, config: Config) -> str | None:
    """Asks on a thread of its own, which is all that a dead mount can hold on to."""
    for folder, thread in list(_unanswered.items()):
        if not thread.is_alive():
            del _unanswered[folder]
    prof_dir = context.prof_dir(config)
    silent = f"cannot write to {prof_dir}: it does not answer"
    if prof_dir in _unanswered or len(_unanswered) >= _MOST_UNANSWERED:
        return silent
    answers: SimpleQueue[str | None] = SimpleQueue()

    def ask() -> None:
        try:
            check_writable(prof_dir, config.disk_cap_mb, context.control.access)
            answers.put(None)
        except Exception as error:
            answers.put(
                f"cannot write to {prof_dir}: {getattr(error, 'strerror', None) or describe(error)}"
            )

    thread = threads.Thread("stepscope-output-check", ask)
    try:
        return answers.get(timeout=_ANSWER_WITHIN_S)
    except Empty:
        _unanswered[prof_dir] = thread
        return silent


def can_write(request: Request, context: Context) -> bool:
    """Tells whether the trace could be saved, and refuses the request if not."""
    if request.start_step == 0:
        return True
    if why := why_unwritable(context, request.config):
        context.event_log.outcome(request.id, "refused", f"no window opens: {why}")
    return why is None
