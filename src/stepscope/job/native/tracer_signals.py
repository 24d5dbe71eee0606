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

from stepscope.job.native import machine_code
from stepscope.job.native.thread_states import each_thread_state, profile_hook_of
from stepscope.util.libc import libc

_HASH_SLOT = 59  # Py_tp_hash
_HASH_OFFSET = 15 * ctypes.sizeof(ctypes.c_size_t)


def hash_tensors_in_c(undo: ExitStack) -> None:
    """Hashes tensors in the types' own slot, which the job cannot see.

    The value stays the tensor's address.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    identity = machine_code.address_of(libc.labs)
    # The tracer looks at no other subclass.
    for kind in (torch.Tensor, torch.nn.Parameter):
        slot = ctypes.c_size_t.from_address(id(kind) + _HASH_OFFSET)
        in_place = slot.value == get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _HASH_SLOT)
        if in_place and getattr(kind.__hash__, "__module__", None) == "torch._tensor":
            undo.callback(_replace, slot, identity, slot.value)
            slot.value = identity


def _replace(slot: ctypes.c_size_t, old: int, new: int) -> None:
    if slot.value == old:
        slot.value = new


@cache
def _filter() -> tuple[int, Any]:
    """Returns a profile function that passes on the events of Python functions, and where to."""
    code, target = machine_code.instructions(), machine_code.permanent(ctypes.c_size_t)
    routine = code.drop_c_events + code.load(ctypes.addressof(target)) + code.jump
    return machine_code.executable(routine), target


class CallFilter:
    """Hides calls of C functions on the main thread, which is where handlers run."""

    def __init__(self) -> None:
        self._needed = torch.__version__ < (2, 13)
        self._thread = [*each_thread_state()][-1]
        self._hook = profile_hook_of(self._thread)
        self._routine, self._target = _filter()

    def insert(self) -> None:
        """Puts the filter in, straight after the tracer's start. It calls no C function itself."""
        if self._needed and self._hook.value:
            self._target.value, self._hook.value = self._hook.value, self._routine

    def remove(self) -> None:
        """Removes the filter with the tracer, which torch's stop would not recognise behind it."""
        self._needed = False
        # From Python 3.12 it has gone already, with the hooks of all threads.
        alive = self._thread in each_thread_state()
        if sys.version_info < (3, 12) and alive and self._hook.value == self._routine:
            ctypes.pythonapi._PyEval_SetProfile(ctypes.c_void_p(self._thread), None, None)
