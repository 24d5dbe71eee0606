"""What every way of asking for a profile ends in."""

from dataclasses import dataclass

from stepscope.config.model import Config


@dataclass(frozen=True)
class Request:
    id: str
    config: Config
    origin: str
    # The config's own, unless the ranks have agreed on a step for it.
    start_step: int
