"""What the agent's parts know about their process."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.config.model import Config
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import Identity
from stepscope.runtime.profiled_steps import ProfiledSteps
from stepscope.steps.step_time import StepTimes
from stepscope.store.control import ControlFolder


@dataclass
class Context:
    identity: Identity
    event_log: EventLog
    control: ControlFolder
    cwd: Path
    run: str
    step_times: StepTimes = field(default_factory=StepTimes)
    profiled_steps: ProfiledSteps = field(default_factory=ProfiledSteps)

    def prof_dir(self, config: Config) -> Path:
        return self.cwd / os.path.expanduser(config.out or config.prof_dir)
