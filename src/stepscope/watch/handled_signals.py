"""Lightning turns a SIGTERM into an exit with code 0, which would pass for a good ending."""

import signal
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepscope.base.patches import FOR_GOOD, around, patch
from stepscope.steps.counter import counter

MODULES = tuple(
    f"{package}.trainer.connectors.signal_connector"
    for package in ("lightning.pytorch", "pytorch_lightning")
)
# It stops at the end of the batch. A job that takes more steps than these has gone on.
_LAST_STEPS = 3
_at_step: int | None = None


def install(module: ModuleType, tell: Callable[[], None]) -> None:
    def notified(wrapped: Callable[..., Any], /, *args: Any) -> Any:
        global _at_step
        _at_step = counter.count
        tell()
        return wrapped(*args)

    if hasattr(connector := getattr(module, "_SignalConnector", None), "_sigterm_notifier_fn"):
        patch(FOR_GOOD, connector, "_sigterm_notifier_fn", around(notified))


def ending_the_job() -> int | None:
    is_recent = _at_step is not None and counter.count <= _at_step + _LAST_STEPS
    return int(signal.SIGTERM) if is_recent else None
