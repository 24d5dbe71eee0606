"""Python's own record of each thread, and the frames that it is running.

These are read with no bytecode in between, since that lets other threads run. An audit hook, such
as filelock's, is bytecode too. So only the first operation of each reading raises an audit event.
"""

import ctypes
import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, compress, repeat, starmap, takewhile, tee
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from stepscope.base import machine_code
from stepscope.errors import StepscopeError

WORD = ctypes.sizeof(ctypes.c_size_t)
FRAMES_CAN_BE_READ = sys.version_info[:3] != (3, 11, 0)
_THREAD_STATE_WORDS = 24
# Where a PyThreadState holds the next one, in every release.
_NEXT = WORD
_INSTRUCTION, _GLOBALS = map(operator.attrgetter, ("f_lasti", "f_globals"))
# All words but the first, since ctypes refuses a null pointer.
_MEMORY: Any = ctypes.cast(WORD, ctypes.POINTER(ctypes.c_size_t))
_METHOD_NAME, _NO_ARGUMENTS = b"code", 4
# A function's code, the instruction that it is at, and its module's `__name__`.
Call = tuple[CodeType, int, Any]


def python_api(name: str) -> Any:
    function = ctypes.pythonapi[name]
    function.restype = ctypes.c_void_p
    return function


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _code_reader() -> Callable[[FrameType], CodeType]:
    """PyFrame_GetCode as a method of frames. Their `f_code` raises an audit event."""
    definition = machine_code.permanent(_MethodDefinition)
    definition.name, definition.flags = _METHOD_NAME, _NO_ARGUMENTS
    definition.function = machine_code.address_of(ctypes.pythonapi["PyFrame_GetCode"])
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    method: Callable[[FrameType], CodeType] = new(("PyDescr_NewMethod", ctypes.pythonapi))(
        FrameType, ctypes.addressof(definition)
    )
    return method


def offset_of(value: int) -> int:
    """Where this thread's PyThreadState holds that value now. Its layout differs by release."""
    state = python_api("PyThreadState_Get")()
    return list((ctypes.c_size_t * _THREAD_STATE_WORDS).from_address(state)).index(value) * WORD


@cache
def _first_state() -> tuple[Any, int]:
    first = python_api("PyInterpreterState_ThreadHead")
    first.argtypes = [ctypes.c_void_p]
    return first, python_api("PyInterpreterState_Get")()


def _words(addresses: Iterable[int], offset: int) -> Iterator[int]:
    shifted = map(operator.add, addresses, repeat(offset - WORD))
    return map(_MEMORY.__getitem__, map(operator.floordiv, shifted, repeat(WORD)))


def each_thread_state() -> Iterator[int]:
    """To go through it runs no bytecode, so no thread can end meanwhile. The main one is last."""
    first, interpreter = _first_state()
    # A list's iterator also yields what is appended while it runs.
    found: list[int] = []
    states, kept = tee(takewhile(bool, chain(map(first, [interpreter]), _words(found, _NEXT))))
    return map(operator.itemgetter(0), zip(states, map(found.append, kept), strict=False))


def words_at(offset: int) -> dict[int, int]:
    """Of each thread's state, by that state."""
    states, addresses = tee(each_thread_state())
    return dict(zip(states, _words(addresses, offset), strict=False))


@cache
def _ident_offset() -> int:
    return offset_of(get_ident())


def idents_by_state() -> dict[int, int]:
    return words_at(_ident_offset())


def current_stacks(first: Iterable[object] = ()) -> dict[int, list[Call]]:
    """By thread, the innermost call first, as they are once `first` has been gone through.

    No bytecode runs, and so no other thread, from when the frames are made until they are dropped.
    A frame that we held as its function returned would keep the locals alive: tensors, or a view
    that stops a buffer from being closed. The collector is off meanwhile, since a finaliser could
    let go of the GIL and leave a frame half made, which crashes the process.
    """
    if not FRAMES_CAN_BE_READ:
        raise StepscopeError(
            "Python 3.11.0 can crash when a thread's frames are read; 3.11.1 does not"
        )
    was_on: list[bool] = []
    innermost: dict[int, FrameType] = {}
    idents: list[int] = []
    frames: list[Any] = []
    stacks: list[Any] = []

    def of_each_frame(read: Callable[[Any], Any]) -> Iterator[Iterator[Any]]:
        return map(map, repeat(read), frames)

    firsts = map(repeat, chain.from_iterable(map(dict.values, [innermost])), repeat(1))
    walks = map(accumulate, map(chain, firsts, repeat(repeat("f_back"))), repeat(getattr))
    modules = map(map, repeat(dict.get), of_each_frame(_GLOBALS), repeat(repeat("__name__")))
    calls = map(zip, of_each_frame(_code_reader()), of_each_frame(_INSTRUCTION), modules)
    work: Iterator[Any] = chain(
        first,
        map(was_on.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(innermost.update, starmap(sys._current_frames, [()])),
        map(idents.extend, [innermost]),
        map(frames.append, map(list, map(takewhile, repeat(bool), walks))),
        map(stacks.append, map(list, calls)),
        starmap(innermost.clear, [()]),
        starmap(frames.clear, [()]),
        starmap(gc.enable, compress([()], was_on)),
    )
    _go_through(work, was_on)
    return dict(zip(idents, stacks, strict=True))


def innermost_variable(thread: int, name: str) -> object:
    """One variable of a thread's innermost call, read with no bytecode for the same reasons."""
    was_on: list[bool] = []
    found: list[object] = []
    frames = map(operator.itemgetter(thread), starmap(sys._current_frames, [()]))
    values = map(operator.methodcaller("get", name), map(operator.attrgetter("f_locals"), frames))
    work: Iterator[Any] = chain(
        map(was_on.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(found.append, values),
        starmap(gc.enable, compress([()], was_on)),
    )
    _go_through(work, was_on)
    return found[0]


def _go_through(work: Iterator[Any], gc_was_on: list[bool]) -> None:
    try:
        deque(work, maxlen=0)
    except BaseException:
        if gc_was_on == [True]:
            gc.enable()
        raise


def line_of(code: CodeType, instruction: int) -> int:
    """A loop's last jump has no line of its own, and is where Python lets go of the GIL."""
    earlier = [line for start, _, line in code.co_lines() if line and start <= instruction]
    return earlier[-1] if earlier else code.co_firstlineno
