"""Looks inside a job's first step, if the config at its launch seems to ask for numerics.

No window can open before a step has ended, and many jobs go wrong in their very first. A window
that does open takes over what was found.
"""

import sys
from typing import TYPE_CHECKING

from stepscope.config import text
from stepscope.errors import ConfigError
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring
from stepscope.util.stderr import say

if TYPE_CHECKING:
    from stepscope.job.numerics.inspector import Inspector


_TRUE = ("true", "yes", "on", "1")


def _values(config: bytes) -> dict[str, str]:
    """Reads the config as texts in lower case. Only the monitor validates it."""
    with ignoring(ConfigError):
        return {key: str(value).strip().lower() for key, value in text.parse(config).items()}
    return {}


class FirstStepLook:
    inspector: "Inspector | None" = None

    def __init__(self, config: bytes) -> None:
        values = _values(config)
        is_at_once = values.get("start_step") in ("-1", "1")
        self._is_wanted = is_at_once and values.get("numerics") in (*_TRUE, "watch")
        self._saves_tensors = self._is_wanted and values.get("save_tensors") in _TRUE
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
