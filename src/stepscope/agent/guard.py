"""The border with the user's code: what goes wrong on our side stays on our side."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepscope.errors import describe


@contextmanager
def guarded(on_failure: Callable[[str], object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _raised_by_signal_handler(error):
            raise
        on_failure(describe(error))


def _raised_by_signal_handler(error: Exception) -> bool:
    """Such an error is the job's own, such as a time-out, and only happened to land in our code."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
