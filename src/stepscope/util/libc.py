"""Documented calls of the C library that Python does not offer. They need no proof."""

import ctypes
import mmap
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stepscope.util.signal_errors import ignoring

libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
PR_SET_PDEATHSIG, _PR_SET_PTRACER = 1, 0x59616D61
PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memory_file() -> int:
    """Makes a file in memory.

    Some builds of Python, such as conda-forge's, lack `os.memfd_create`.
    """
    return checked(libc.memfd_create(b"stepscope", _MFD_CLOEXEC))


def map_for_good(size: int, descriptor: int = -1) -> int:
    """Returns the address of a file's shared pages, or of private ones. They outlive Python."""
    function = libc["mmap"]
    function.restype = ctypes.c_ssize_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if descriptor < 0 else mmap.MAP_SHARED
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return checked(
        function(None, ctypes.c_size_t(size), access, flags, descriptor, ctypes.c_long(0))
    )


def view_of(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def store_exit_code_at(address: int) -> None:
    """Has the C library store the exit code there, when Python has long ended.

    It takes 24 bytes.

    `on_exit` calls a function with the code and an address. `srand48_r` takes just those, and
    stores three 16-bit numbers: a constant, and then the low and the high half of its seed.
    """
    with ignoring(AttributeError):  # Only glibc has them.
        libc.on_exit(libc.srand48_r, ctypes.c_void_p(address))


def wait_at_exit_for(socket: int) -> None:
    """Makes the process wait after Python has ended, until the socket's other end closes or it
    times out.
    """
    open_stream = libc["fdopen"]
    open_stream.restype = ctypes.c_void_p
    if stream := open_stream(socket, b"r"):
        libc["__cxa_atexit"](libc.fgetc, ctypes.c_void_p(stream), None)
        # This runs first, so that a timer of the job's cannot end it while it waits.
        libc["__cxa_atexit"](libc.alarm, None, None)


def wait_and_exit(socket: int, code: int) -> None:
    """Waits and exits with the GIL held and no bytecode in between, so that no more of the job
    runs.
    """
    with_the_gil, byte = ctypes.PyDLL(None), ctypes.create_string_buffer(1)
    calls = partial(with_the_gil.read, socket, byte, 1), partial(with_the_gil._exit, code)
    list(map(partial.__call__, calls))


def allow_reading_by(pid: int) -> None:
    """Has Yama let that process and its children read our memory, and no longer any other."""
    libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


@contextmanager
def adopting_no_orphans() -> Iterator[None]:
    """Stops being a subreaper meanwhile.

    A job that has made itself a subreaper would otherwise become the monitor's parent.
    """
    adopts = ctypes.c_int()
    libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    if adopts:
        libc.prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    try:
        yield
    finally:
        if adopts:
            libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc would keep the hundreds of megabytes that a close has just freed.
    """
    with ignoring(AttributeError):
        libc.malloc_trim(0)
