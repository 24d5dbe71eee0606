"""Python's own record of each thread, and the frames that it is running."""

import ctypes
import gc
import operator
import sys
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, chain, repeat, takewhile
from threading import get_ident
from types import FrameType
from typing import Any

WORD = ctypes.sizeof(ctypes.c_size_t)
_THREAD_STATE_WORDS = 24


def python_api(name: str) -> Any:
    function = ctypes.pythonapi[name]
    function.restype = ctypes.c_void_p
    return function


def offset_of(value: int) -> int:
    """Where this thread's PyThreadState holds that value now. Its layout differs by release."""
    state = python_api("PyThreadState_Get")()
    return list((ctypes.c_size_t * _THREAD_STATE_WORDS).from_address(state)).index(value) * WORD


def each_thread_state() -> Iterator[int]:
    """To go through it runs no bytecode, so no thread can end meanwhile. The main one is last."""
    first, following = python_api("PyInterpreterState_ThreadHead"), python_api("PyThreadState_Next")
    first.argtypes, following.argtypes = [ctypes.c_void_p], [ctypes.c_void_p] * 2
    heads = map(first, [python_api("PyInterpreterState_Get")()])
    # `accumulate` passes the last state and a dummy, which C ignores.
    return takewhile(bool, accumulate(chain(heads, repeat(None)), following))


def words_at(offset: int) -> Iterator[ctypes.c_size_t]:
    """Of each thread's state."""
    return map(ctypes.c_size_t.from_address, map(operator.add, each_thread_state(), repeat(offset)))


@cache
def _ident_offset() -> int:
    return offset_of(get_ident())


def idents_by_state() -> dict[int, int]:
    idents = map(operator.attrgetter("value"), words_at(_ident_offset()))
    return dict(zip(each_thread_state(), idents, strict=False))


def current_frames() -> dict[int, FrameType]:
    """By thread. A frame that is kept holds its locals, and so the job's tensors."""
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12):
        # It could deadlock if a collection began inside the call. No bytecode runs from the look
        # at the collector until it is as it was, so the job cannot switch it in between.
        calls = map(_AROUND_THE_COLLECTOR.__getitem__, map(operator.call, [gc.isenabled]))
        frames: dict[int, FrameType] = [*map(operator.call, chain.from_iterable(calls))][1]
        return frames
    return sys._current_frames()


_AROUND_THE_COLLECTOR: dict[bool, tuple[Any, ...]] = {
    True: (gc.disable, sys._current_frames, gc.enable),
    False: (int, sys._current_frames),
}


def callers(frame: FrameType) -> Iterator[FrameType]:
    """It and all that called it. To go through them runs no bytecode, so they stand still."""
    return takewhile(bool, accumulate(repeat("f_back"), getattr, initial=frame))
