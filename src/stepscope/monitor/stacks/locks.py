"""Which of Python's locks a thread waits for, and who holds it. A lock itself does not tell.

So this goes by the source: a holder is a thread that stands inside a `with` of the same lock.
"""

import re
from collections.abc import Iterable

from stepscope import classify
from stepscope.host.frames import Frames
from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame

_TAKES = re.compile(
    r"\s*(?:with\s+([\w.]+)\s*[:,]|.*?([\w.]+)\.acquire\(|.*?([\w.]+)\.__enter__\()"
)


def awaited(stack: Stack, frames: Frames) -> str | None:
    """Gives the lock as the innermost line names it. A condition's wait has one of its own."""
    if stack and stack[-1].module == "threading" and stack[-1].function.endswith("wait"):
        return None
    match = _TAKES.match(frames.text(stack[-1])) if stack else None
    return match and next(filter(None, match.groups()))


def holder(lock: str, others: Iterable[Stack], frames: Frames) -> Frame | None:
    """Gives the innermost frame of the user's in the thread that holds it."""
    name = lock.rpartition(".")[2]
    for stack in others:
        if any(name in frames.entered(frame) for frame in stack):
            own = (f for f in reversed(stack) if classify.origin(f) is not classify.Origin.RUNTIME)
            return next(own, stack[-1])
    return None
