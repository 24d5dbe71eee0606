"""Python stacks of this process's threads, outermost call first."""

import threading
from itertools import islice

from stepscope.base import threads
from stepscope.base.thread_states import Call, current_stacks, line_of
from stepscope.store.stacks import ThreadStack, frame_text

_DEEPEST = 100


def stack_of(thread: int) -> tuple[str, ...]:
    return _stack(current_stacks().get(thread, []))


def all_stacks(training_thread: int) -> list[ThreadStack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    ours = {thread.ident for thread in threads.running()}
    return [
        ThreadStack(
            name=names.get(ident, f"thread {ident:#x}"),
            training=ident == training_thread,
            frames=list(_stack(frames)),
        )
        for ident, frames in current_stacks().items()
        if ident not in ours
    ]


def _stack(frames: list[Call]) -> tuple[str, ...]:
    lines = (
        frame_text(code.co_filename, line_of(code, at), code.co_name) for code, at, _ in frames
    )
    return tuple(islice(filter(None, lines), _DEEPEST))[::-1]
