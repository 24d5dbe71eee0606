"""Keeps the Python tracers of torch and of torch_npu from crashing the job."""

import ctypes
import mmap
import re
import struct
import sys
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from stepscope.job.native import machine_code, proved
from stepscope.job.native.thread_states import (
    WORD,
    each_thread_state,
    profile_hook_of,
    python_api,
)
from stepscope.util.libc import checked, libc

# Keeps a tracer to the thread that starts it.
#
# To hook a thread, some tracers swap its state in. A finaliser or an audit hook then runs on that
# thread's stack, and may let the thread itself run too. And the next thread in a tracer's list may
# end while an audit hook runs, or from Python 3.12 during the swap, which lets go of the GIL.


AUDITS_EACH_THREAD = sys.version_info < (3, 14)
_NEXT_THREAD = "PyThreadState_Next"
# With these, the list begins with the caller and ends there, since no exception is set in a call.
_STAND_INS = {_NEXT_THREAD: "PyErr_Occurred", "PyInterpreterState_ThreadHead": "PyThreadState_Get"}
if sys.version_info >= (3, 12):
    _STAND_INS["PyEval_SetProfileAllThreads"] = "PyEval_SetProfile"


class _Import(NamedTuple):
    """A word in which the dynamic linker has left a library the address of a function."""

    function: str
    address: int
    is_read_only: bool

    def point_at(self, function: str) -> None:
        page = ctypes.c_void_p(self.address & -mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
        checked(libc.mprotect(*page, mmap.PROT_READ | mmap.PROT_WRITE))
        ctypes.c_size_t.from_address(self.address).value = _address_of(function)
        if self.is_read_only:
            libc.mprotect(*page, mmap.PROT_READ)


def _address_of(function: str) -> int:
    return machine_code.address_of(ctypes.pythonapi[function])


@cache
def _imports(library: str) -> list[_Import]:
    """Finds where a library looks up the functions that reach other threads.

    That is in its writable data, or in the part just before, which is read-only once it is filled.
    """
    found = []
    mappings = [*machine_code.mappings((library,)), (0, 0, "")]
    for (first, end, access), (_, _, next_access) in pairwise(mappings):
        if access.startswith("rw") or (access.startswith("r--") and "w" in next_access):
            data = ctypes.string_at(first, end - first)
            found += [
                _Import(function, first + match.start(), "w" not in access)
                for function in _STAND_INS
                for match in re.finditer(re.escape(struct.pack("N", _address_of(function))), data)
                if match.start() % WORD == 0
            ]
    return found


def lets_threads_end_meanwhile() -> bool:
    """Tells whether an audit hook runs for each thread, as a tracer goes through them all."""
    try:
        # The format is bad, and Python reads it only if there is a hook to call.
        ctypes.pythonapi.PySys_Audit(b"stepscope", b"!")
    except SystemError:
        return AUDITS_EACH_THREAD
    return False


def why_unguarded(library: str | None) -> str | None:
    """Says why a tracer could crash the job. `library` is its own, if it needs to be confined."""
    if why := proved.why_not_this_python():
        return f"the guard that keeps signals out of torch's tracer {why}"
    if library and _NEXT_THREAD not in (each.function for each in _imports(library)):
        return f"the tracer in {library} could crash the job, and cannot be kept to one thread"
    return None


def keep_to_one_thread(undo: ExitStack, library: str) -> None:
    """Has the library find only the thread that calls it, until `undo`."""
    for each in _imports(library):
        undo.callback(each.point_at, each.function)
        each.point_at(_STAND_INS[each.function])


# Keeps the job's signal handlers from running inside a tracer.
#
# What a handler raises there becomes a C++ exception that nothing catches, so that Ctrl-C or
# SIGTERM aborts the job. A tracer gives a handler its turn in two places: it hashes the optimizer's
# parameters, and some take the `repr` of each C function that is called.


_HASH_SLOT = 59  # Py_tp_hash
_HASH_OFFSET = 15 * WORD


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

    def __init__(self, *, needed: bool) -> None:
        self._needed, self._tracer = needed, 0
        self._main, self._starter = [*each_thread_state()][-1], python_api("PyThreadState_Get")()
        self._hook, self._starters_hook = map(profile_hook_of, (self._main, self._starter))
        self._routine, self._target = _filter()

    def insert(self) -> None:
        """Puts the filter in, straight after the tracer's start. It calls no C function itself."""
        self._tracer = self._starters_hook.value
        if self._needed and self._hook.value:
            self._target.value, self._hook.value = self._hook.value, self._routine

    def remove(self) -> None:
        """Takes the tracer off the main thread and off the one that started it.

        Its stop would not recognise it behind the filter, and might swap a thread's state in.
        """
        self._needed = False
        if sys.version_info >= (3, 13):  # It has no call for one other thread.
            return
        for thread, ours in ((self._main, self._routine), (self._starter, self._tracer)):
            if ours and thread in each_thread_state() and profile_hook_of(thread).value == ours:
                ctypes.pythonapi._PyEval_SetProfile(ctypes.c_void_p(thread), None, None)
