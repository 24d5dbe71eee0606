"""What every way of asking for a profile ends in."""

from dataclasses import dataclass, replace
from typing import Any

from stepscope.config.model import Config


@dataclass(frozen=True)
class Request:
    id: str
    config: Config
    origin: str
    start_step: int
    # Its step was still ahead when it was accepted elsewhere, so a late rank joins in late.
    agreed: bool = False
    # The trace goes to this name in prof_dir, rather than into a capture folder.
    file_name: str | None = None
    # Why the watch asked for it.
    trigger: dict[str, Any] | None = None
    # False when its window is refused or already served, and only its watch settings count.
    opens: bool = True
    # It comes between the windows of the config's series, which goes on.
    interjects: bool = False
    # For a process that takes no steps: the window is one, and its stacks are sampled elsewhere.
    without_steps: bool = False

    def at(self, step: int) -> "Request":
        return replace(self, start_step=step, agreed=True)
