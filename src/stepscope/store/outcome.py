"""What has become of a request."""

from dataclasses import dataclass
from typing import Literal

WATCH_IS_SET = "the watch has its new settings"


Kind = Literal[
    "accepted", "delayed", "opened", "saved", "ignored", "refused", "dropped", "skipped", "failed"
]
FOR_ANOTHER_ROLE = "it asks for the role"
FINAL_KINDS = ("saved", "ignored", "refused", "dropped", "failed")


@dataclass
class Outcome:
    """One thing that happened to a request."""

    time: float
    request: str
    kind: Kind
    message: str
    capture: str | None
    trace: str | None
    # Why a saved trace does not hold quite the steps that were asked for.
    flaw: str | None
