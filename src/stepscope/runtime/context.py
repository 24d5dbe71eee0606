"""What the parts that work for one process know about it."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.backends.recorder import Choice
from stepscope.config.model import Config
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import Identity
from stepscope.steps.counter import NEVER
from stepscope.store import remote
from stepscope.store.control import ControlFolder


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
