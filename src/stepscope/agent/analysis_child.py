"""Parsing a result takes a core and much memory, so a child process does it, at low priority."""

import os
import subprocess
import sys
from pathlib import Path

from stepscope.boot.environment import unarmed
from stepscope.errors import StepscopeError

_PRELUDE = """\
import os, sys
trace, parent, *sys.path = sys.argv[1:]
from stepscope.boot.orphans import die_with_parent
die_with_parent(int(parent))
os.nice(19)
"""
_WORK = {
    "ascend": "from torch_npu.profiler.profiler import analyse; analyse(trace)",
}


def run(backend: str, trace: Path) -> None:
    if backend not in _WORK:
        return
    home = str(Path(__file__).parents[2])
    arguments = [str(trace), str(os.getpid()), *map(str, sys.path), home]
    child = subprocess.run(
        [sys.executable, "-c", _PRELUDE + _WORK[backend], *arguments],
        env=unarmed(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        check=False,
    )
    said = child.stdout.decode(errors="replace").strip().splitlines()
    # torch_npu prints its errors and carries on.
    no_output = backend == "ascend" and not any(trace.glob("ASCEND_PROFILER_OUTPUT/*"))
    if child.returncode or no_output:
        raise StepscopeError(said[-1] if said else f"it ended with code {child.returncode}")
