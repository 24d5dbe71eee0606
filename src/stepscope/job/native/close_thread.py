"""The thread that makes the slow calls into libtorch, and can do the job no harm while it does.

ctypes cannot catch a C++ exception, so C++ would call std::terminate and abort the job. Our own
terminate handler is in place for the length of each call. A handler must not return, so ours
reports the failure and leaves the thread asleep.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeVar

from stepscope.errors import StepscopeError
from stepscope.job.native import machine_code, proved, signals
from stepscope.job.native.machine_code import mappings
from stepscope.util.libc import libc
from stepscope.util.signal_errors import ignoring
from stepscope.util.threads import Flag, Worker
from stepscope.util.unpatched import get_ident, sleep

# Keeps torch's static destructors from running at exit, where they would do harm.
#
# In the child of a fork, Kineto's wait for a thread that only the parent has. After a close that
# was halted, they find their objects half changed. Every other library's exit handlers still run.


_TORCH = ("libtorch", "libc10")
_HANDLERS_IN_A_BLOCK = 32
_UNUSED, _WITH_LIBRARY = 0, 4


class _ExitHandler(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_long),
        ("function", ctypes.c_size_t),
        ("argument", ctypes.c_size_t),
        ("library", ctypes.c_size_t),
    )


class _Block(ctypes.Structure):
    """glibc's `exit_function_list`."""

    _fields_ = (
        ("older", ctypes.c_void_p),
        ("used", ctypes.c_size_t),
        ("handlers", _ExitHandler * _HANDLERS_IN_A_BLOCK),
    )


def cancel_torchs_exit_handlers() -> None:
    """Cancels torch's static destructors.

    glibc has no call for this, so their entries in its list are marked as unused.
    """
    torch = [range(first, end) for first, end, _ in mappings(_TORCH)]
    address = None if proved.why_not_this_python() else _newest_block()
    if address is None:
        # Then all have to go. Handlers run newest first: a flush, and `_exit` with the job's code.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
    is_torch: dict[int, bool] = {}
    while address:
        block = _Block.from_address(address)
        for handler in block.handlers[: block.used]:
            if (library := handler.library) not in is_torch:
                is_torch[library] = any(library in span for span in torch)
            if handler.kind == _WITH_LIBRARY and is_torch[library]:
                handler.kind = _UNUSED
        address = block.older


def code_of(library: str) -> tuple[int, int]:
    spans = [(first, end) for first, end, access in mappings((library,)) if "x" in access]
    return spans[0][0], spans[-1][1]


def _newest_block() -> int | None:
    # glibc does not export it. It is the word of glibc's data that leads to a handler we add.
    marker = int.from_bytes(os.urandom(8), "little")
    libc["__cxa_atexit"](libc.getpid, ctypes.c_size_t(marker), None)
    # A write of memory that is not mapped fails, where a read of it would crash.
    reader, writer = os.pipe()
    try:
        for first, end, access in mappings(("libc.so", "libc-")):
            data = ctypes.string_at(first, end - first) if "w" in access else b""
            for (address,) in set(struct.iter_unpack("N", data)):
                size = libc.write(writer, ctypes.c_void_p(address), ctypes.sizeof(_Block))
                with ignoring(ValueError, IndexError):
                    block = _Block.from_buffer_copy(os.read(reader, size) if size > 0 else b"")
                    if block.used and block.handlers[block.used - 1].argument == marker:
                        return int(address)
    finally:
        os.close(reader)
        os.close(writer)
    return None


T = TypeVar("T")
_Handler = ctypes.CFUNCTYPE(None)
_PARK_WITHIN_S = 5.0

_worker: Worker | None = None
_busy = False
_halted = _parked = False
_previous_handler: int | None = None
crashed = False


def start() -> None:
    """Starts the thread ahead of need, since Python may refuse new threads once it is exiting."""
    global _worker, _busy
    if _worker is None or not _worker.thread.is_alive():
        _worker, _busy = Worker("stepscope-close"), False


def stop() -> None:
    """Ends the thread, once its window has closed."""
    global _worker
    worker, _worker = _worker, None
    if worker is not None:
        worker.close()


def run(work: Callable[[], T]) -> T:
    assert _worker is not None
    return _worker.call(partial(_trapped, work))


def halt() -> None:
    """Halts the close, for an exit that cannot wait for it.

    A thread that asks for the GIL of an interpreter that is ending is unwound, which C++ answers by
    aborting. So this one is stopped for good, at a moment when it holds neither the GIL nor a lock
    of the C library.
    """
    global _halted, _parked
    _halted = True
    if _parked or not _busy or _worker is None or not _worker.thread.is_alive():
        return
    code, parking = machine_code.instructions(), machine_code.permanent(machine_code.Parking)
    number, deadline = 0, float("inf")
    if code.park is not None:
        parking.first, parking.end = code_of("libtorch_cpu")
        parking.holds_gil = machine_code.address_of(ctypes.pythonapi.PyGILState_Check)
        handler = machine_code.executable(code.load(ctypes.addressof(parking)) + code.park)
        number, deadline = signals.install_on_spare(handler), monotonic() + _PARK_WITHIN_S
    while _busy and not parking.parked and monotonic() < deadline:
        signal.pthread_kill(_worker.thread.ident, number)
        sleep(0.001)
    cancel_torchs_exit_handlers()
    _parked = True
    _set_terminate(_previous_handler)


def _trapped(work: Callable[[], T]) -> T:
    global _busy, _previous_handler
    _busy = True
    try:
        if _halted:
            _busy = False
            Flag().wait()  # The exit tells what became of the window.
        _previous_handler = _set_terminate(machine_code.address_of(_on_terminate))
        try:
            return work()
        finally:
            _set_terminate(_previous_handler)
    finally:
        _busy = False


def _set_terminate(handler: int | None) -> int | None:
    function = ctypes.PyDLL("libtorch_cpu.so", os.RTLD_NOLOAD)["_ZSt13set_terminatePFvvE"]
    function.restype = ctypes.c_void_p
    return function(ctypes.c_void_p(handler))  # type: ignore[no-any-return]


@_Handler  # type: ignore[untyped-decorator]
def _on_terminate() -> None:
    global _worker, _busy, crashed
    worker = _worker
    if worker is None or get_ident() != worker.thread.ident:
        if _previous_handler:
            _Handler(_previous_handler)()
        os.abort()
    _set_terminate(_previous_handler)
    _worker, _busy, crashed = None, False, True
    worker.fail(StepscopeError("torch threw a C++ exception while closing the window"))
    Flag().wait()
