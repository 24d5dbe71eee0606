"""What the agent's parts know about their process."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.agent.disturbances import Disturbances
from stepscope.agent.ledger import Ledger
from stepscope.agent.pace import Pace
from stepscope.cluster.identity import Identity
from stepscope.config.model import Config
from stepscope.store.control import ControlFolder


@dataclass
class Context:
    identity: Identity
    ledger: Ledger
    control: ControlFolder
    cwd: Path
    run: str
    pace: Pace = field(default_factory=Pace)
    disturbances: Disturbances = field(default_factory=Disturbances)

    def prof_dir(self, config: Config) -> Path:
        return self.cwd / os.path.expanduser(config.prof_dir)
