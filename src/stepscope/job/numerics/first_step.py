"""Looks inside a job's first step, if the config at its launch seems to ask for numerics.

No window can open before a step has ended, and many jobs go wrong in their very first. A window
that does open takes over what was found.
"""

import re
import sys
from typing import TYPE_CHECKING

from stepscope.util.guard import guarded
from stepscope.util.stderr import say

if TYPE_CHECKING:
    from stepscope.job.numerics.inspector import Inspector


def _sets(config: bytes, key: str, values: str) -> bool:
    pattern = rf"""^(?:(?!//|#).)*\b{key}["']?\s*:\s*["']?\s*({values})\b"""
    text = config.replace(b"\0", b"").decode(errors="replace")
    return re.search(pattern, text, re.IGNORECASE | re.MULTILINE) is not None


class FirstStepLook:
    inspector: "Inspector | None" = None

    def __init__(self, config: bytes) -> None:
        self._is_wanted = (
            b"numerics" in config.replace(b"\0", b"")
            and _sets(config, "numerics", "true|yes|on|1|watch")
            and _sets(config, "start_step", "-1|1")
        )
        self._saves_tensors = self._is_wanted and _sets(config, "save_tensors", "true|yes|on|1")
        self._running: Inspector | None = None

    def begin(self) -> None:
        """Starts to look, at the first optimizer."""
        if self._is_wanted:
            self._is_wanted = False
            with guarded(lambda why: say(f"the first step's values are not looked at: {why}")):
                from stepscope.job.numerics.inspector import Inspector

                self._running = FirstStepLook.inspector = Inspector(
                    checks_all=True, saves_tensors=self._saves_tensors, measures=False
                )
                self._running.start()

    def end(self) -> None:
        running, self._running, self._is_wanted = self._running, None, False
        if running is not None:
            running.end_step()
            running.stop()

    def tidy_up(self) -> None:
        if (module := sys.modules.get("stepscope.job.numerics.inspector")) is not None:
            module.take_modes_off()
