"""Work that takes a core and much memory runs in a child of the job, at low priority."""

import os
import subprocess
import sys
from pathlib import Path

from stepscope.base.environment import unarmed
from stepscope.errors import StepscopeError

_PRELUDE = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_SETMASK, ())
path, parent, *sys.path = sys.argv[1:]
from stepscope.base.orphans import die_with_parent
die_with_parent(int(parent))
os.nice(19)
"""


def run_python(code: str, path: Path) -> str:
    """`code` finds the path as text in its variable `path`. Returns what it printed."""
    home = str(Path(__file__).parents[2])
    arguments = [str(path), str(os.getpid()), *map(str, sys.path), home]
    child = subprocess.run(
        [sys.executable, "-c", _PRELUDE + code, *arguments],
        env=unarmed(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        check=False,
    )
    said = child.stdout.decode(errors="replace").strip()
    if child.returncode:
        raise StepscopeError(said.rpartition("\n")[2] or f"it ended with code {child.returncode}")
    return said
