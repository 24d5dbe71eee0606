"""Two launchers catch the job's exception and call `sys.exit`, so they get a `sys` that tells."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from stepscope.base.guard import guarded
from stepscope.base.patches import patch

HYDRA = "hydra._internal.utils"
LAUNCHERS = ("torch.multiprocessing.spawn", HYDRA)
# It gets the exit status, and the exception that is being handled.
Note = Callable[[object, BaseException | None], None]


def watch(undo: ExitStack, launcher: ModuleType, note: Note) -> None:
    class Sys:
        def __getattr__(self, name: str) -> Any:
            return getattr(sys, name)

        def exit(self, status: Any = None) -> None:
            with guarded(lambda why: None):
                note(status, sys.exc_info()[1])
            sys.exit(status)

    if vars(launcher).get("sys") is sys:
        patch(undo, launcher, "sys", lambda applied: Sys())
