"""Parsing a result takes a core and much memory, so a child process does it, at low priority."""

import os
import subprocess
import sys
from pathlib import Path

from stepscope.boot.environment import unarmed
from stepscope.errors import StepscopeError

_PRELUDE = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_SETMASK, ())
trace, parent, *sys.path = sys.argv[1:]
from stepscope.boot.orphans import die_with_parent
die_with_parent(int(parent))
os.nice(19)
"""
_PARSE_ASCEND = "from torch_npu.profiler.profiler import analyse; analyse(trace)"
_DIGEST = """\
from pathlib import Path
from stepscope.analysis.digesting import store_digest
store_digest(Path(trace))
"""


def run(backend: str, trace: Path, *, digest: bool) -> None:
    if backend == "ascend":
        said = _in_child(_PARSE_ASCEND, trace)
        # torch_npu prints its errors and carries on.
        if not any(trace.glob("ASCEND_PROFILER_OUTPUT/*")):
            raise StepscopeError(said or "torch_npu wrote nothing")
    if digest:
        _in_child(_DIGEST, trace)


def _in_child(work: str, trace: Path) -> str:
    """Returns the last line that it printed."""
    home = str(Path(__file__).parents[2])
    arguments = [str(trace), str(os.getpid()), *map(str, sys.path), home]
    child = subprocess.run(
        [sys.executable, "-c", _PRELUDE + work, *arguments],
        env=unarmed(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        check=False,
    )
    said = child.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode:
        raise StepscopeError(said or f"it ended with code {child.returncode}")
    return said
