"""The Python programs that the job starts for us. They have none of its settings or its files."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from stepscope.base.environment import unarmed
from stepscope.base.private_imports import STANDARD_PATH
from stepscope.errors import StepscopeError
from stepscope.native.hidden_child import HiddenChild
from stepscope.native.libc import memory_file

PACKAGE = Path(__file__).parents[1]
_PRELUDE = """\
import _signal, os, sys
_signal.pthread_sigmask(_signal.SIG_SETMASK, ())
os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
path, *sys.path = sys.argv[1:]
os.nice(19)
"""


def search_path() -> list[str]:
    """The job's, but without the folders of its script, where a file may have a module's name."""
    script = vars(sys.modules["__main__"]).get("__file__")
    own = {os.path.realpath("/proc/self/cwd"), os.path.dirname(os.path.realpath(script or "/"))}
    entries = filter(os.path.isabs, map(str, sys.path))
    theirs = [entry for entry in entries if os.path.realpath(entry) not in own]
    return [*STANDARD_PATH, *theirs, str(PACKAGE.parent)]


def start_python(
    arguments: Sequence[str], environ: dict[str, str], *, stdin: int | None, output: int | None
) -> HiddenChild:
    """One whose output is not wanted lives on by itself.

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


def run_python(code: str, path: Path) -> str:
    """For work that takes a core and much memory, at low priority. Returns what it printed.

    `code` finds the path as text in its variable `path`.
    """
    command = ["-c", _PRELUDE + code, str(path), *search_path()]
    with open(memory_file(), "rb") as output:
        child = start_python(command, {**os.environ}, stdin=None, output=output.fileno())
        status = child.exit_code()
        output.seek(0)
        said = output.read().decode(errors="replace").strip()
    if status:
        raise StepscopeError(said.rpartition("\n")[2] or f"it ended with code {status}")
    return said
