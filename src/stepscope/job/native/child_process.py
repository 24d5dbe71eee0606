"""The Python programs that the job starts for us. They have none of its settings or its files."""

import ctypes
import os
import posix
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.util import gc_hooks
from stepscope.util import libc as calls
from stepscope.util.environment import unarmed
from stepscope.util.libc import libc, memory_file
from stepscope.util.private_imports import STANDARD_PATH
from stepscope.util.programs import python_arguments
from stepscope.util.unpatched import sleep

_CLONE_VM, _CLONE_FS, _CLONE_FILES, _CLONE_VFORK = 0x100, 0x200, 0x400, 0x4000
_CLONE_PARENT_SETTID, _WAIT_FOR_CLONES_TOO, _F_DUPFD_CLOEXEC = 0x100000, 0x40000000, 1030
_AS_VFORK = _CLONE_VM | _CLONE_VFORK | signal.SIGCHLD
# A slot has one context, and then its stack. The first has the data instead.
_CONTEXT_BYTES, _SLOT_BYTES, _SLOTS = 8192, 32 << 10, 24
_Call = tuple[Any, ...]


class _Context(ctypes.Structure):
    """The beginning of `ucontext_t`, which is the same on every processor."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
    )


class HiddenChild:
    """Starts a program so that the job's `os.wait` and its handler of SIGCHLD never hear of it.

    They pass over a child that was cloned with no exit signal, but `execve` would give it one. So
    that child, the keeper, starts the program as a child of its own. The keeper shares our memory,
    to copy none of it, and so cannot run Python. It runs a list of C calls, each of which is a
    context from `makecontext` that is linked to the next.

    The program has a session of its own, and begins with every signal blocked.
    """

    def __init__(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        streams: Sequence[int],
        *,
        is_kept: bool,
        outlives_us: bool,
    ) -> None:
        # A keeper stays while its program and this thread do. Otherwise it leaves an orphan.
        # Python must not free these pages while the keeper runs on them.
        self._memory, self._slots = calls.map_for_good(_SLOTS * _SLOT_BYTES), 0
        self._pid, self._status = (ctypes.c_int.from_address(self._memory + at) for at in (0, 4))
        self._words, self._variables = _strings(command), _strings(map("=".join, environ.items()))
        self._code: int | None = None
        with ExitStack() as undo:
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, usual)
            # Above the three that they replace, which the job may have closed.
            copies = [calls.checked(libc.fcntl(each, _F_DUPFD_CLOEXEC, 3)) for each in streams]
            for copy in copies:
                undo.callback(os.close, copy)
            program = self._program(copies, outlives_us=outlives_us)
            if not is_kept:
                undo.enter_context(calls.adopting_no_orphans())
            self._keeper = self._start_keeper(program, is_kept=is_kept)
            while (not is_kept or not self._pid.value) and not self.has_ended():
                sleep(0.0005)
        if not self._pid.value:
            raise StepscopeError("no process can be started; is there a limit on their number?")

    def has_ended(self) -> bool:
        return self._reap(os.WNOHANG) is not None

    def exit_code(self) -> int:
        """Waits for a program that is kept."""
        return self._reap(0) or 0

    def _program(self, streams: list[int], *, outlives_us: bool) -> _Call:
        steps: list[_Call] = [(libc.dup2, stream, n) for n, stream in enumerate(streams)]
        steps += [(libc.signal, n, signal.SIG_DFL) for n in (signal.SIGCHLD, signal.SIGHUP)]
        if not outlives_us:
            steps.append((libc.prctl, calls.PR_SET_PDEATHSIG, signal.SIGKILL))
        words, variables = map(ctypes.addressof, (self._words, self._variables))
        path = ctypes.c_size_t.from_address(words).value
        steps += [(libc.setsid,), (libc.execve, path, words, variables), (libc._exit, 127)]
        return self._clone(steps, _AS_VFORK | _CLONE_PARENT_SETTID)

    def _start_keeper(self, program: _Call, *, is_kept: bool) -> int:
        steps = [program, (libc._exit, 0)]
        if is_kept:
            steps[:1] = [
                (libc.prctl, calls.PR_SET_PDEATHSIG, signal.SIGKILL),
                (libc.prctl, calls.PR_SET_CHILD_SUBREAPER, 1),
                (libc.signal, signal.SIGCHLD, signal.SIG_DFL),
                program,
                (libc.waitpid, -1, ctypes.addressof(self._status), 0),
                # With that signal ignored, one wait lasts until every orphan has ended too.
                (libc.signal, signal.SIGCHLD, signal.SIG_IGN),
                (libc.waitpid, -1, 0, 0),
            ]
        if (keeper := _make(self._clone(steps, _CLONE_VM | _CLONE_FS | _CLONE_FILES))) > 0:
            return keeper
        # An emulator such as QEMU clones only threads and ordinary children.
        keeper = calls.checked(_make(program if is_kept else self._clone(steps, _AS_VFORK)))
        self._pid.value = keeper
        return keeper

    def _clone(self, steps: list[_Call], flags: int) -> _Call:
        """Gives the call that starts a process which takes those steps."""
        following = 0
        for function, *arguments in reversed(steps):
            context = _Context.from_address(address := self._new_slot())
            libc.getcontext(ctypes.byref(context))
            context.link, context.stack = following, address + _CONTEXT_BYTES
            context.stack_bytes = _SLOT_BYTES - _CONTEXT_BYTES
            _make((libc.makecontext, address, _address(function), len(arguments), *arguments))
            following = address
        stack, pid = self._new_slot() + _SLOT_BYTES, ctypes.addressof(self._pid)
        return libc.clone, _address(libc.setcontext), stack, flags, following, pid

    def _new_slot(self) -> int:
        self._slots += 1
        return self._memory + self._slots * _SLOT_BYTES

    def _reap(self, options: int) -> int | None:
        if self._code is None:
            wait = partial(posix.waitpid, self._keeper, options | _WAIT_FOR_CLONES_TOO)
            try:
                pid, status = gc_hooks.lifted_for(wait)
            except ChildProcessError:  # This is a fork of the process that started it.
                pid, status = self._keeper, 0
            if pid:
                self._code = os.waitstatus_to_exitcode(status or self._status.value)
                self._pid = ctypes.c_int(self._pid.value)
                _make((libc.munmap, self._memory, _SLOTS * _SLOT_BYTES))
        return self._code


def _make(call: _Call) -> int:
    function, *arguments = call
    return int(function(*map(ctypes.c_long, arguments)))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _strings(texts: Any) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [*map(os.fsencode, texts), None]
    return (ctypes.c_char_p * len(encoded))(*encoded)


PACKAGE = Path(__file__).parents[2]


def search_path() -> list[str]:
    """Returns the job's search path without its script's folders, where a file may have a module's
    name.
    """
    script = vars(sys.modules["__main__"]).get("__file__")
    own = {os.path.realpath("/proc/self/cwd"), os.path.dirname(os.path.realpath(script or "/"))}
    entries = filter(os.path.isabs, map(str, sys.path))
    theirs = [entry for entry in entries if os.path.realpath(entry) not in own]
    return [*STANDARD_PATH, *theirs, str(PACKAGE.parent)]


def start_python(
    arguments: Sequence[str], environ: dict[str, str], *, stdin: int | None, output: int | None
) -> HiddenChild:
    """Starts Python as a hidden child.

    One whose output is not wanted lives on by itself.

    A container's first process adopts every orphan, so there it stays with its keeper.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise StepscopeError("this program has no Python interpreter that could be started")
    os.stat(sys.executable)
    with open(os.devnull, "r+b", buffering=0) as nothing:
        return HiddenChild(
            [sys.executable, *arguments],
            unarmed(environ) | {"OPENBLAS_NUM_THREADS": "1"},
            [nothing.fileno() if each is None else each for each in (stdin, output, output)],
            is_kept=output is not None or os.getpid() == 1,
            outlives_us=output is None,
        )


def run_program(module: str, path: Path) -> str:
    """Runs a module of ours on a path, at low priority, and returns what it has printed."""
    command = python_arguments(module, str(path), search_path(), nice=19)
    with open(memory_file(), "rb") as output:
        child = start_python(command, {**os.environ}, stdin=None, output=output.fileno())
        status = child.exit_code()
        output.seek(0)
        said = output.read().decode(errors="replace").strip()
    if status:
        raise StepscopeError(said.rpartition("\n")[2] or f"it ended with code {status}")
    return said
