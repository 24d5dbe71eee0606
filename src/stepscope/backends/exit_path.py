"""Leave the process without running Kineto's static destructors, where they would do harm.

In the child of a fork they wait for a thread that only the parent has, and never return. While a
window is still closing they free what it is using.
"""

import ctypes
from contextlib import suppress


def skip_static_destructors() -> None:
    """Exit handlers run newest first: C's streams are flushed, and `_exit` gets the job's code."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
