"""Calls into libtorch that its Python bindings make only while holding the GIL.

The profiler's state belongs to the thread that started it. We start it exactly as torch does, take
it off that thread in microseconds, and put it on another, which does the slow work without the
GIL. docs/internals.md says why that is safe.
"""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from stepscope.backends.cxx_trap import Trap

PROVED_TORCH = ("2.5", "2.8", "2.10", "2.13", "2.14")

_PROFILER = "_ZN5torch8autograd8profiler"
_RESULT = _PROFILER + "14ProfilerResult"
_THREAD_INFO = "_ZN3c1020ThreadLocalDebugInfo"
_STRING_REF = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class _SmartPointer(ctypes.Structure):
    """Too large for registers, so ctypes passes the hidden result pointer that C++ expects."""

    _fields_ = (("target", ctypes.c_void_p), ("rest", ctypes.c_void_p * 3))


class _String(ctypes.Structure):
    """A libstdc++ std::string that borrows its text, for const references only."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("room", ctypes.c_size_t * 2))


class _Library:
    def __init__(self) -> None:
        without_gil = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        with_gil = ctypes.PyDLL("libtorch_cpu.so", os.RTLD_NOLOAD)

        def bind(library: ctypes.CDLL, name: str, result: Any = None, arguments: int = 0) -> Any:
            function = library[name]
            function.restype, function.argtypes = result, [ctypes.c_void_p] * arguments
            return function

        self.share_state = bind(with_gil, _THREAD_INFO + "7currentEv", _SmartPointer)
        adopt = _THREAD_INFO + "22_forceCurrentDebugInfoESt10shared_ptrIS0_E"
        self.adopt_state = bind(with_gil, adopt, arguments=1)
        self.drop_state = bind(with_gil, _PROFILER + "28disableProfilerInChildThreadEv")
        self.finalize = bind(without_gil, _PROFILER + "15disableProfilerEv", _SmartPointer)
        self.save = bind(without_gil, _RESULT + "4saveE" + _STRING_REF, arguments=2)
        self.destroy = bind(without_gil, _RESULT + "D1Ev", arguments=1)
        self.construct = bind(without_gil, _RESULT + "C1Ev", arguments=1)
        self.delete = bind(without_gil, "_ZdlPv", arguments=1)
        self.trap = Trap(without_gil)


@cache
def _library() -> _Library:
    return _Library()


def why_unavailable() -> str | None:
    """Probes the loaded torch for every function that we call."""
    if sys.platform != "linux":
        return "the fast close needs Linux"
    try:
        library = _library()
    except (OSError, AttributeError):
        return f"this build of torch {_torch_version()} lacks functions that the fast close needs"
    return "an earlier close failed inside torch" if library.trap.sprung else None


def why_unproved() -> str | None:
    if platform.machine() != "x86_64":
        return f"the fast close has not been proved on {platform.machine()}"
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "the fast close has not been proved on free-threaded Python"
    if _torch_version() not in PROVED_TORCH:
        return f"the fast close has not been proved on torch {_torch_version()}"
    return None


def usable() -> bool:
    return why_unavailable() is None and why_unproved() is None


def _torch_version() -> str:
    return ".".join(sys.modules["torch"].__version__.split(".")[:2])


def get_ready() -> None:
    _library().trap.start()


def drop_state() -> None:
    """Take the running profiler off this thread, without finishing it."""
    _library().drop_state()


def leak_state() -> None:
    """For a forked child. Freeing the state copies the parent's pages, and at exit may hang."""
    with suppress(AttributeError, OSError):
        share = ctypes.PyDLL("libc10.so", os.RTLD_NOLOAD)[_THREAD_INFO + "7currentEv"]
        share.restype = _SmartPointer
        share()


class ProfilerState:
    """The state of the profiler that has just been started on this thread."""

    def __init__(self) -> None:
        self._for_work = _library().share_state()
        # Its Python tracer frees Python objects, so the last reference must go under the GIL.
        self._for_release = _library().share_state()

    def adopt(self) -> None:
        """Put the state on this thread. The call takes over the reference."""
        _library().adopt_state(ctypes.byref(self._for_work))

    def finish(self, path: Path | None) -> None:
        """After `drop_state` on the first thread: stop the profiler, save and free its result."""
        library = _library()

        def work() -> None:
            self.adopt()
            result = library.finalize().target
            library.adopt_state(ctypes.byref(self._for_release))
            library.drop_state()
            if result:
                _save_and_destroy(result, path)
                library.delete(result)

        library.trap.run(work)


def save_stopped(result: Any, path: Path | None) -> None:
    """Save and empty the result of a stock stop, which its own methods would do under the GIL."""
    # pybind11 keeps the C++ object's address right after the Python object's header.
    address = ctypes.c_void_p.from_address(id(result) + object.__basicsize__).value
    if not address or ctypes.c_uint64.from_address(address).value != result.trace_start_ns():
        raise RuntimeError("the profiler's result has an unexpected layout")

    def work() -> None:
        _save_and_destroy(address, path)
        _library().construct(address)

    _library().trap.run(work)


def _save_and_destroy(result: int, path: Path | None) -> None:
    if path is not None:
        name = os.fsencode(path)
        _library().save(result, ctypes.byref(_String(name, len(name))))
    _library().destroy(result)
