"""Keeps the job's signal handlers from running inside torch's Python tracer.

What a handler raises there becomes a C++ exception that nothing catches, so that Ctrl-C or SIGTERM
aborts the job. The tracer gives a handler its turn in two places: it hashes the optimizer's
parameters, and before torch 2.13 it takes the `repr` of each C function that is called.
"""

import ctypes
import sys
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from stepscope.backends import machine_code, python_hook
from stepscope.backends.patches import patch


def hash_tensors_in_c(undo: ExitStack) -> None:
    """The value stays the same: the tensor's id."""
    if getattr(torch.Tensor.__hash__, "__module__", None) == "torch._tensor":
        # `id` itself would run the job's audit hooks, which are bytecode too.
        address, as_method = map(_api, ("PyLong_FromVoidPtr", "PyInstanceMethod_New"))
        patch(undo, torch.Tensor, "__hash__", lambda _: as_method(address))


def _api(name: str) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)((name, ctypes.pythonapi))


@cache
def _filter() -> tuple[int, Any]:
    """A profile function that passes on the events of Python functions, and where to."""
    code, target = machine_code.instructions(), machine_code.permanent(ctypes.c_size_t)
    routine = code.drop_c_events + code.load(ctypes.addressof(target)) + code.jump
    return machine_code.executable(routine), target


class CallFilter:
    """Hides calls of C functions on the main thread, which is where handlers run."""

    def __init__(self) -> None:
        self._needed = torch.__version__ < (2, 13)
        self._thread = python_hook.thread_states()[-1]
        self._hook = python_hook.hook_of(self._thread)
        self._routine, self._target = _filter()

    def insert(self) -> None:
        """Straight after the tracer's start. It calls no C function itself."""
        if self._needed and self._hook.value:
            self._target.value, self._hook.value = self._hook.value, self._routine

    def remove(self) -> None:
        """With the tracer, which torch's stop would not recognise behind it."""
        # From Python 3.12 it has gone already, with the hooks of all threads.
        alive = self._thread in python_hook.thread_states()
        if sys.version_info < (3, 12) and alive and self._hook.value == self._routine:
            ctypes.pythonapi._PyEval_SetProfile(ctypes.c_void_p(self._thread), None, None)
