"""Run a function once the job has imported a module.

Libraries have such hooks, but to import one would cost every armed process, torch or not, many
times the start-up of Python itself.
"""

import sys
from _thread import get_ident
from posix import getpid
from time import monotonic

from stepscope.util.signal_errors import ignoring, is_the_jobs
from stepscope.util.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Hook = Callable[[ModuleType], object]

_LOOK_EVERY_S, _MOST_LINES = 0.02, 200
_OURS = __file__.rpartition("/util/")[0] + "/"
_NOT_THE_USERS = ("-packages/", "/lib/python", "/lib64/python", "<", _OURS)
# A function, a file and a line.
Line = tuple[str, str, int]


class ImportTimes:
    """How long each of the user's import statements takes, until a monitor samples the process.

    Python asks our finder about every module. The time between two such calls below one statement
    is that statement's.
    """

    def __init__(self) -> None:
        self._pid = getpid()
        self._seconds: dict[Line, float] = {}
        self._is_on = True
        self._thread, self._looked_at, self._seen_at = get_ident(), 0.0, 0.0
        self._line: Line | None = None

    def note(self) -> None:
        if not self._is_on or get_ident() != self._thread:
            return
        now, line = monotonic(), self._line
        if now - self._looked_at > _LOOK_EVERY_S:
            self._looked_at, line = now, None
            with ignoring(Exception):  # An audit hook may forbid frames.
                self._forget_a_parents()
                line = _statement()
        if line is not None and line == self._line:
            self._seconds[line] = self._seconds.get(line, 0) + now - self._seen_at
        self._line, self._seen_at = line, now
        self._is_on = len(self._seconds) < _MOST_LINES

    def finish(self) -> dict[Line, float]:
        self._forget_a_parents()
        self._is_on = False
        return self._seconds

    def _forget_a_parents(self) -> None:
        if self._pid != getpid():
            self._pid, self._seconds, self._line = getpid(), {}, None


def _statement() -> Line | None:
    """Gives None where a library imports as it works, since the call is then no import."""
    callee = sys._getframe()
    while (frame := callee.f_back) is not None:
        file = frame.f_code.co_filename
        if not any(map(file.__contains__, _NOT_THE_USERS)):
            imports = "importlib" in callee.f_code.co_filename
            return (frame.f_code.co_name, file, frame.f_lineno) if imports else None
        callee = frame
    return None


import_times = ImportTimes()


_waiting: "dict[str, list[Hook]]" = {}
_around: "dict[str, AbstractContextManager[None]]" = {}


def when_imported(name: str, hook: "Hook") -> None:
    """Calls `hook(module)` after the import of `name`, or now if that has happened."""
    if name in sys.modules:
        _call(hook, sys.modules[name])
        return
    _waiting.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def while_imported(name: str, context: "AbstractContextManager[None]") -> None:
    """Runs the import of `name` inside `context`."""
    _around[name] = context
    when_imported(name, lambda module: None)


def _call(hook: "Hook", module: "ModuleType") -> None:
    try:
        hook(module)
    except Exception as error:
        if is_the_jobs(error):
            raise
        say(f"cannot hook {module.__name__} ({type(error).__name__}: {error}); that part is off.")


class _Loader:
    """Stands in for the real loader until the module runs, and leaves no trace on it."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._real
        if self._spec.name in _around:
            with _around[self._spec.name]:
                self._real.exec_module(module)
        else:
            self._real.exec_module(module)
        for hook in _waiting.pop(self._spec.name, ()):
            # A lazy package, such as transformers, puts another object in its own place.
            _call(hook, sys.modules.get(self._spec.name, module))


class _Finder:
    def __init__(self) -> None:
        # Other hooks of this kind ask every finder in turn, including this one.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        import_times.note()
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


_FINDER = _Finder()
