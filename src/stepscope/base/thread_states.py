"""Python's own record of each thread, and the frames that it is running."""

import ctypes
import gc
import operator
import sys
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from threading import get_ident
from types import FrameType
from typing import Any

from stepscope.errors import StepscopeError

WORD = ctypes.sizeof(ctypes.c_size_t)
FRAMES_CAN_BE_READ = sys.version_info[:3] != (3, 11, 0)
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


def current_stacks() -> dict[int, list[FrameType]]:
    """By thread, the innermost frame first. A frame that is kept holds the job's tensors.

    Python makes frame objects on demand. If that set off a collection, and a finaliser let go of
    the GIL, the other thread would leave the frame half made, and the process would crash. So the
    collector is off meanwhile, and no bytecode runs until it is as the job had it.
    """
    if not FRAMES_CAN_BE_READ:
        raise StepscopeError(
            "Python 3.11.0 can crash when a thread's frames are read; 3.11.1 does not"
        )
    was_on: list[bool] = []
    innermost: dict[int, FrameType] = {}
    stacks: list[Any] = []
    firsts = zip(chain.from_iterable(map(dict.values, [innermost])), strict=False)
    walks = map(accumulate, map(chain, firsts, repeat(repeat("f_back"))), repeat(getattr))
    work: Iterator[Any] = chain(
        map(was_on.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(innermost.update, starmap(sys._current_frames, [()])),
        map(stacks.append, map(list, map(takewhile, repeat(bool), walks))),
        starmap(gc.enable, compress([()], was_on)),
    )
    try:
        deque(work, maxlen=0)
    except BaseException:
        if was_on == [True]:
            gc.enable()
        raise
    return dict(zip(innermost, stacks, strict=True))
