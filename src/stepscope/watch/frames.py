"""Python stacks of this process's threads, outermost call first."""

import threading
from types import FrameType

from stepscope.base import threads
from stepscope.base.thread_states import current_frames
from stepscope.store.stacks import ThreadStack, frame_text

_DEEPEST = 100


def stack_of(thread: int) -> tuple[str, ...]:
    return _stack(current_frames().get(thread))


def all_stacks(training_thread: int) -> list[ThreadStack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    ours = {thread.ident for thread in threads.running()}
    return [
        ThreadStack(
            name=names.get(ident, f"thread {ident:#x}"),
            training=ident == training_thread,
            frames=list(_stack(frame)),
        )
        for ident, frame in current_frames().items()
        if ident not in ours
    ]


def _stack(frame: FrameType | None) -> tuple[str, ...]:
    lines: list[str] = []
    while frame is not None and len(lines) < _DEEPEST:
        code = frame.f_code
        if text := frame_text(code.co_filename, frame.f_lineno, code.co_name):
            lines.append(text)
        frame = frame.f_back
    return tuple(reversed(lines))
