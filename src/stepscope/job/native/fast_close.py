"""The stop, save and destructor of libtorch, which its Python bindings call only under the GIL."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

from stepscope.job.native import close_thread, proved
from stepscope.job.native.gate import SmartPointer
from stepscope.util.signal_errors import ignoring

_PROFILER = "_ZN5torch8autograd8profiler"
_RESULT = _PROFILER + "14ProfilerResult"
_STRING_REF = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class _String(ctypes.Structure):
    """A libstdc++ std::string that borrows its text, for const references only."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("room", ctypes.c_size_t * 2))


class _Library:
    def __init__(self) -> None:
        without_gil = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)

        def bind(name: str, result: Any = None, arguments: int = 0) -> Any:
            function = without_gil[name]
            function.restype, function.argtypes = result, [ctypes.c_void_p] * arguments
            return function

        self.finalize = bind(_PROFILER + "15disableProfilerEv", SmartPointer)
        self.save = bind(_RESULT + "4saveE" + _STRING_REF, arguments=2)
        self.destroy = bind(_RESULT + "D1Ev", arguments=1)
        self.construct = bind(_RESULT + "C1Ev", arguments=1)
        self.delete = bind("_ZdlPv", arguments=1)


@cache
def _library() -> _Library:
    return _Library()


def why_unavailable() -> str | None:
    """Probes the loaded torch for every function that we call."""
    with ignoring(OSError, AttributeError):
        _library()
        return "an earlier close failed inside torch" if close_thread.crashed else None
    release = proved.torch_release()
    return f"this build of torch {release} lacks functions that the fast close needs"


def usable(*, with_stacks: bool) -> bool:
    return proved.why_no_fast_close(with_stacks=with_stacks) is None and why_unavailable() is None


def stop_and_save(path: Path | None) -> None:
    """Stops and saves the profiler whose state is this thread's."""
    if result := _library().finalize().target:
        _save_and_destroy(result, path)
        _library().delete(result)


def save_stopped(result: Any, path: Path | None) -> None:
    """Saves and empties the result of a stock stop."""
    # pybind11 keeps the C++ object's address right after the Python object's header.
    address = ctypes.c_void_p.from_address(id(result) + object.__basicsize__).value
    if not address or ctypes.c_uint64.from_address(address).value != result.trace_start_ns():
        raise RuntimeError("the profiler's result has an unexpected layout")
    _save_and_destroy(address, path)
    _library().construct(address)


def _save_and_destroy(result: int, path: Path | None) -> None:
    if path is not None:
        name = os.fsencode(path)
        _library().save(result, ctypes.byref(_String(name, len(name))))
    _library().destroy(result)
