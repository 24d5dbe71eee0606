"""Brings what earlier releases have stored up to today's form, as it is read.

A field that was only added needs nothing here, since its record gives it a default. The readers
call these functions, so their arguments cannot name the readers' types.
"""

import re
from typing import Any

# The outermost frame is in a package that we had then, perhaps with `threading` around it.
_OUR_THREAD = re.compile(r"/stepscope/(base|agent|backends)/.*\n(.*/threading\.py.*\n)*\Z")


def is_our_thread(frames: str) -> bool:
    """Tells a thread of ours in the stacks that faulthandler wrote."""
    return _OUR_THREAD.search(frames) is not None


def upgrade_status(status: Any) -> None:
    """Hides the secrets in a crash, which a status with no command has stored as they were."""
    if status.crash and not status.command:
        status.crash = status.crash.without_secrets()


def upgrade_step_line(line: dict[str, Any], device_columns: tuple[str, ...]) -> None:
    """Adds the later columns: the loop was part of `forward_us`, and only forward was busy."""
    later = {"steps": ["loop_us"], "device_steps": [c for c in device_columns if "_busy" in c]}
    for column in later.get(line.get("kind", ""), ()):
        line.setdefault(column, [0] * len(line.get("step", ())))


def upgrade_period(period: Any) -> None:
    """Drops the sample of negative length that was written where a job turned out to have roles."""
    period.samples = [sample for sample in period.samples if sample[-1] >= 0]
    period.waits = [wait for wait in period.waits if wait.us >= 0]


def upgrade_alert(record: Any, number: int) -> None:
    """Fills in a record of version 1, whose files opened and closed an incident in turn."""
    if record.version == 1:
        record.is_open, record.opened_at = number % 2 == 1, record.time
