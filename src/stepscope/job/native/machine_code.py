"""The few routines that must run with no GIL, and so cannot be Python.

They are instructions rather than C, so that installing stepscope needs no compiler. A routine that
works on a word in memory begins with `load`, which puts that word's address into a scratch
register: rax on x86-64, and x16 on AArch64.
"""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.errors import StepscopeError
from stepscope.util.libc import libc, map_for_good


class Instructions(NamedTuple):
    load: Callable[[int], bytes]
    # To the address that the word holds, with the caller's arguments and return address.
    jump: bytes
    # Of the word, atomically, and before any later access to memory.
    increment: bytes
    return_nothing: bytes
    # An empty std::unique_ptr, which C++ returns through a hidden pointer.
    return_null: bytes
    # Takes a `Call`, makes it, and goes on with the one that it names, until there is none.
    follow_calls: bytes
    # The start of a profile function: it returns 0 for the events of C functions.
    drop_c_events: bytes
    # A signal handler, whose word is a `Parking`.
    park: bytes | None = None


class NativeCall(ctypes.Structure):
    """One call of a C function that returns an int, and the address of the `Call` after it."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("arguments", ctypes.c_size_t * 4),
        ("if_zero", ctypes.c_void_p),
        ("otherwise", ctypes.c_void_p),
    )


class Parking(ctypes.Structure):
    """A thread sleeps for good if it is between `first` and `end`, and `holds_gil` returns 0."""

    _fields_ = (
        ("first", ctypes.c_size_t),
        ("end", ctypes.c_size_t),
        ("holds_gil", ctypes.c_void_p),
        ("parked", ctypes.c_bool),
    )


_X86_64 = Instructions(
    load=lambda address: b"\x48\xb8" + struct.pack("<Q", address),  # mov rax, address
    jump=bytes.fromhex("ff20"),  # jmp [rax]
    increment=bytes.fromhex("f048ff00"),  # lock inc qword [rax]
    return_nothing=bytes.fromhex("c3"),  # ret
    return_null=bytes.fromhex(
        "48c70700000000"  # mov qword [rdi], 0
        "4889f8"  # mov rax, rdi
        "c3"  # ret
    ),
    follow_calls=bytes.fromhex(
        "53"  # push rbx
        "4889fb"  # mov rbx, rdi
        "488b7b08"  # next: mov rdi, [rbx + 8]
        "488b7310"  # mov rsi, [rbx + 16]
        "488b5318"  # mov rdx, [rbx + 24]
        "488b4b20"  # mov rcx, [rbx + 32]
        "ff13"  # call [rbx]
        "85c0"  # test eax, eax
        "488b4330"  # mov rax, [rbx + 48]
        "480f444328"  # cmovz rax, [rbx + 40]
        "4889c3"  # mov rbx, rax
        "4885db"  # test rbx, rbx
        "75db"  # jnz next
        "5b"  # pop rbx
        "c3"  # ret
    ),
    drop_c_events=bytes.fromhex(
        "83fa04"  # cmp edx, PyTrace_C_CALL
        "7203"  # jb past the ret
        "31c0"  # xor eax, eax
        "c3"  # ret
    ),
    park=bytes.fromhex(
        "488b8aa8000000"  # mov rcx, [rdx + 168], the interrupted instruction
        "483b08"  # cmp rcx, [rax]
        "721c"  # jb resume
        "483b4808"  # cmp rcx, [rax + 8]
        "7316"  # jae resume
        "50"  # push rax
        "ff5010"  # call [rax + 16]
        "59"  # pop rcx
        "85c0"  # test eax, eax
        "750d"  # jnz resume
        "c6411801"  # mov byte [rcx + 24], 1
        "b822000000"  # sleep: mov eax, SYS_pause
        "0f05"  # syscall
        "ebf7"  # jmp sleep
        "c3"  # resume: ret
    ),
)


def _words(*instructions: int) -> bytes:
    return struct.pack(f"<{len(instructions)}I", *instructions)


_AARCH64 = Instructions(
    # ldr x16, address; b past it
    load=lambda address: _words(0x58000050, 0x14000003) + struct.pack("<Q", address),
    jump=_words(0xC8DFFE10, 0xD61F0200),  # ldar x16, [x16]; br x16
    increment=_words(
        0xC85FFE11,  # again: ldaxr x17, [x16]
        0x91000631,  # add x17, x17, 1
        0xC80FFE11,  # stlxr w15, x17, [x16]
        0x35FFFFAF,  # cbnz w15, again
        0xD5033BBF,  # dmb ish
    ),
    return_nothing=_words(0xD65F03C0),  # ret
    return_null=_words(0xF900011F, 0xD65F03C0),  # str xzr, [x8]; ret
    follow_calls=_words(
        0xA9BF7BF3,  # stp x19, x30, [sp, -16]!
        0xAA0003F3,  # mov x19, x0
        0xA9400270,  # next: ldp x16, x0, [x19]
        0xA9410A61,  # ldp x1, x2, [x19, 16]
        0xF9401263,  # ldr x3, [x19, 32]
        0xD63F0200,  # blr x16
        0xA9428A61,  # ldp x1, x2, [x19, 40]
        0x7100001F,  # cmp w0, 0
        0x9A820033,  # csel x19, x1, x2, eq
        0xB5FFFF33,  # cbnz x19, next
        0xA8C17BF3,  # ldp x19, x30, [sp], 16
        0xD65F03C0,  # ret
    ),
    drop_c_events=_words(
        0x7100105F,  # cmp w2, PyTrace_C_CALL
        0x54000063,  # b.lo past the ret
        0x52800000,  # mov w0, 0
        0xD65F03C0,  # ret
    ),
)
BY_PROCESSOR = {"x86_64": _X86_64, "aarch64": _AARCH64}


@cache
def instructions() -> Instructions:
    machine = os.uname().machine
    if sys.platform != "linux" or machine not in BY_PROCESSOR:
        raise StepscopeError(
            f"it needs Linux on x86-64 or AArch64, not {sys.platform} on {machine}"
        )
    return BY_PROCESSOR[machine]


def permanent(kind: Any) -> Any:
    """Returns a zeroed ctypes object that outlives the interpreter."""
    return kind.from_address(map_for_good(ctypes.sizeof(kind)))


def executable(code: bytes) -> int:
    """Returns its address. The pages are never writable and executable at once."""
    address = map_for_good(len(code))
    ctypes.memmove(address, code, len(code))
    access = mmap.PROT_READ | mmap.PROT_EXEC
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(len(code)), access):
        why = os.strerror(ctypes.get_errno())
        raise StepscopeError(f"this system does not let a process make machine code ({why})")
    return address


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def mappings(names: tuple[str, ...]) -> Iterator[tuple[int, int, str]]:
    """Yields the start, end and access of each part of the libraries whose names begin so."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        if "/" in line and line.rpartition("/")[2].startswith(names):
            span, access = line.split()[:2]
            first, end = span.split("-")
            yield int(first, 16), int(end, 16), access
