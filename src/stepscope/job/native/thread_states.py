"""Python's own record of each thread. It is read with no bytecode, so no thread ends meanwhile."""

import ctypes
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, repeat, takewhile, tee

# By name, so that these stay the real ones while `sys` is patched.
from sys import getprofile, setprofile
from types import CodeType, FrameType
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.job.native import machine_code, proved
from stepscope.protocol.shared_memory import GilLayout
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import get_ident, get_native_id

WORD = ctypes.sizeof(ctypes.c_size_t)
_THREAD_STATE_WORDS = 24
# Where a PyThreadState holds the next one, in every release.
_NEXT = WORD
# All words but the first, since ctypes refuses a null pointer.
_MEMORY: Any = ctypes.cast(WORD, ctypes.POINTER(ctypes.c_size_t))
_METHOD_NAME, _NO_ARGUMENTS = b"code", 4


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


def unaudited_code_reader() -> Callable[[FrameType], CodeType]:
    """Returns PyFrame_GetCode as a method of frames. Their `f_code` raises an audit event."""
    definition = machine_code.permanent(_MethodDefinition)
    definition.name, definition.flags = _METHOD_NAME, _NO_ARGUMENTS
    definition.function = machine_code.address_of(ctypes.pythonapi["PyFrame_GetCode"])
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    method: Callable[[FrameType], CodeType] = new(("PyDescr_NewMethod", ctypes.pythonapi))(
        FrameType, ctypes.addressof(definition)
    )
    return method


def offset_of(value: int) -> int:
    """Finds where this thread's PyThreadState holds that value now.

    Its layout differs by release.
    """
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
    """Yields each thread's state, and the main one last."""
    first, interpreter = _first_state()
    # A list's iterator also yields what is appended while it runs.
    found: list[int] = []
    states, kept = tee(takewhile(bool, chain(map(first, [interpreter]), _words(found, _NEXT))))
    return map(operator.itemgetter(0), zip(states, map(found.append, kept), strict=False))


def words_at(offset: int) -> dict[int, int]:
    """Reads the word at that offset of each thread's state."""
    states, addresses = tee(each_thread_state())
    return dict(zip(states, _words(addresses, offset), strict=False))


@cache
def _ident_offset() -> int:
    return offset_of(get_ident())


def idents_by_state() -> dict[int, int]:
    return words_at(_ident_offset())


@cache
def _hook_offset() -> int:
    """Finds where a PyThreadState keeps its profile function: two words before that one's
    argument.
    """
    marker: Any = slice  # Takes a hook's three arguments, and does nothing.
    before = getprofile()
    setprofile(marker)
    try:
        return offset_of(id(marker)) - 2 * WORD
    finally:
        setprofile(before)


def profile_hook_of(thread_state: int) -> ctypes.c_size_t:
    """Returns the address of that thread's profile function, in place."""
    return ctypes.c_size_t.from_address(thread_state + _hook_offset())


def any_has_a_profile_hook() -> bool:
    """Tells whether any thread has a profile hook. Python shows a thread only its own."""
    return any(words_at(_hook_offset()).values())


# Finds the GIL in this process's memory, so that a sampler can tell who holds it.


# How far into the runtime's state (until Python 3.11) or the interpreter's the GIL may lie.
_SEARCHED_BYTES = 16384 if sys.version_info >= (3, 12) else 512
_PTHREAD_BYTES = 1024


class Gil(ctypes.Structure):
    """CPython's `_gil_runtime_state`."""

    _fields_ = (
        ("interval", ctypes.c_ulong),
        ("holder", ctypes.c_size_t),
        ("locked", ctypes.c_int),
        ("locks_and_conditions", ctypes.c_size_t * 25),
    )


@cache
def gil_address() -> int:
    """Finds the GIL.

    It begins with the switch interval, and then this thread's state, since we hold it.
    """
    if sys.version_info >= (3, 12):
        start: int = python_api("PyInterpreterState_Get")()
    else:
        start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    wanted = round(sys.getswitchinterval() * 1e6), python_api("PyThreadState_Get")()
    words = list((ctypes.c_size_t * (_SEARCHED_BYTES // WORD)).from_address(start))
    for index in range(len(words) - 1):
        if (words[index], words[index + 1]) == wanted:
            return start + index * WORD
    raise StepscopeError("this build of Python has no GIL of a known layout")


@cache
def gil_layout() -> GilLayout | None:
    """Describes the GIL for a reader in another process. To find it changes nothing here."""
    if proved.why_not_this_python() is None:
        with ignoring(AttributeError, StepscopeError, ValueError):
            numbers = list((ctypes.c_int * (_PTHREAD_BYTES // 4)).from_address(get_ident()))
            native_id_offset = 4 * numbers.index(get_native_id())
            ident_offset = offset_of(get_ident())
            return GilLayout(gil_address(), ctypes.sizeof(Gil), ident_offset, native_id_offset)
    return None
