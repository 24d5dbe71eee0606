"""How the job's own code has ended. No hook of the job's is replaced.

Python leaves an uncaught exception in `sys.last_value`. A launcher's wrapper, such as that of
`torch.multiprocessing.spawn`, catches it instead and calls `sys.exit`, so that is watched too.
"""

import builtins
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stepscope.base.guard import guarded
from stepscope.base.patches import Patch, patch
from stepscope.sampling.stacks import describe
from stepscope.steps.counter import counter
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash, shortened_stack
from stepscope.watch import memory_use

_LONGEST_MESSAGE = 2000
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|^\w*MemoryError", re.IGNORECASE)


class Endings:
    def __init__(self) -> None:
        self._uncaught: Crash | None = None
        # With the step at which it came, since the job may catch SystemExit and go on.
        self._exit: tuple[Crash, float] | None = None
        self._undo = ExitStack()
        patch(self._undo, sys, "exit", self._noting_exit)
        for name in vars(builtins).keys() & {"exit", "quit"}:
            patch(self._undo, builtins, name, self._noting_exit)

    def close(self) -> None:
        self._undo.close()

    def crash(self, *, exiting: bool) -> Crash | None:
        error = vars(sys).get("last_value")
        if self._uncaught is None and error is not None and _has_ended_the_script(error):
            self._uncaught = _crash_of(error)
        if self._uncaught is None and exiting and self._exit is not None:
            return self._exit[0] if self._exit[1] == counter.ticked_at else None
        return self._uncaught

    def note_the_exception_in_flight(self) -> None:
        """At the exit of a child of multiprocessing, which Python may run while it unwinds."""
        error = sys.exc_info()[1]
        if self._exit is None and error is not None and not isinstance(error, SystemExit):
            self._uncaught = self._uncaught or _crash_of(error)

    def _noting_exit(self, applied: Patch) -> Callable[..., Any]:
        def exit_(*status: Any, **named: Any) -> Any:
            if applied.on and threading.current_thread() is threading.main_thread():
                with guarded(lambda why: None):
                    self._note_exit(status[0] if status else named.get("code"))
            return applied.original(*status, **named)

        return exit_

    def _note_exit(self, status: object) -> None:
        error = sys.exc_info()[1]
        if status is None or (isinstance(status, int) and status == 0):
            self._exit = None
        elif error is not None and not isinstance(error, SystemExit):
            self._exit = _crash_of(error), counter.ticked_at
        else:
            frames = _frames(
                (frame, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())
            )
            said = f"exit code {int(status)}" if isinstance(status, int) else str(status)
            self._exit = Crash(time.time(), "SystemExit", said, frames[::-1]), counter.ticked_at


def _has_ended_the_script(error: BaseException) -> bool:
    """A notebook, a prompt and pytest also set `sys.last_value`, and go on."""
    entry = error.__traceback__
    if (
        entry is None
        or hasattr(sys, "ps1")
        or ("IPython.core.interactiveshell" in sys.modules and threading.main_thread().is_alive())
    ):
        return False
    return entry.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")


def _frames(calls: Any) -> list[Frame]:
    return shortened_stack([describe(f.f_code, at, f.f_globals.get("__name__")) for f, at in calls])


def _crash_of(error: BaseException) -> Crash:
    calls, entry = [], error.__traceback__
    while entry is not None:
        calls.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    crash = Crash(time.time(), type(error).__name__, "", _frames(calls))
    with guarded(lambda why: None):
        text = str(error)
        half = _LONGEST_MESSAGE // 2
        crash.message = (
            text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
        )
        if _NO_MEMORY.search(crash.kind) or _NO_MEMORY.search(text) or "OutOfMemory" in crash.kind:
            crash.memory = memory_use.now()
    return crash
