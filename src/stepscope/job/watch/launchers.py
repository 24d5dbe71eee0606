"""Sees through the launchers and frameworks that hide how a job has ended."""

import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from stepscope.job.patching import FOR_GOOD, around, patch
from stepscope.job.step_counter import counter
from stepscope.util.guard import guarded

HYDRA = "hydra._internal.utils"
LAUNCHERS = ("torch.multiprocessing.spawn", HYDRA)
# It gets the exit status, and the exception that is being handled.
Note = Callable[[object, BaseException | None], None]


def watch_launcher_exits(undo: ExitStack, launcher: ModuleType, note: Note) -> None:
    """Gives a launcher a `sys` that tells us of the exception behind its call of `sys.exit`."""

    class Sys:
        def __getattr__(self, name: str) -> Any:
            return getattr(sys, name)

        def exit(self, status: Any = None) -> None:
            with guarded(lambda why: None):
                note(status, sys.exc_info()[1])
            sys.exit(status)

    if vars(launcher).get("sys") is sys:
        patch(undo, launcher, "sys", lambda applied: Sys())


# Lightning turns a SIGTERM into an exit with code 0, which would pass for a good ending.


SIGNAL_HANDLING_MODULES = tuple(
    f"{package}.trainer.connectors.signal_connector"
    for package in ("lightning.pytorch", "pytorch_lightning")
)
# It stops at the end of the batch. A job that takes more steps than these has gone on.
_LAST_STEPS = 3
_at_step: int | None = None


def watch_handled_signals(module: ModuleType, tell: Callable[[], None]) -> None:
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
