"""Python stacks of this process's threads, outermost call first."""

import gc
import sys
import threading
from types import FrameType

from stepscope.base import threads
from stepscope.store.stacks import ThreadStack, frame_text

_DEEPEST = 100


def stack_of(thread: int) -> tuple[str, ...]:
    return _stack(_current_frames().get(thread))


def all_stacks(training_thread: int) -> list[ThreadStack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    ours = {thread.ident for thread in threads.running()}
    return [
        ThreadStack(
            name=names.get(ident, f"thread {ident:#x}"),
            training=ident == training_thread,
            frames=list(_stack(frame)),
        )
        for ident, frame in _current_frames().items()
        if ident not in ours
    ]


def _current_frames() -> dict[int, FrameType]:
    # Python 3.11 could deadlock if a collection began inside this call.
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _stack(frame: FrameType | None) -> tuple[str, ...]:
    lines: list[str] = []
    while frame is not None and len(lines) < _DEEPEST:
        code = frame.f_code
        if text := frame_text(code.co_filename, frame.f_lineno, code.co_name):
            lines.append(text)
        frame = frame.f_back
    return tuple(reversed(lines))
