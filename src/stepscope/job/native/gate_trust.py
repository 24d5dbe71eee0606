"""Whether the gate may be used on this build of torch: by the list, or by a helper's check."""

import hashlib
import json
import os
import sys
from functools import cache
from pathlib import Path
from time import monotonic

from stepscope._version import __version__
from stepscope.job.native.child_process import run_program
from stepscope.job.native.proved import PROVED, why_not_this_torch
from stepscope.store.files import local_root
from stepscope.util.signal_errors import ignoring

VERSION = 1
_CHECK_ENDS_WITHIN_S = 90.0
_expected_until = 0.0
# The verdict, once it is known: nothing, or why the check has failed.
_failure: str | None = None
# A range of a profiler with no gate would write into freed memory if it ended in our window.
job_has_profiled_without_it = False


def why_not() -> str | None:
    if "torch" not in sys.modules or (unlisted := why_not_this_torch()) is None:
        return None
    if os.uname().machine not in PROVED:
        return f"the gate {unlisted}"
    if job_has_profiled_without_it:
        return f"the gate {unlisted}, and the job ran its own profiler before it was checked"
    if (failure := _verdict()) is None:
        return f"the gate {unlisted}, and its check has not finished"
    return f"the gate {unlisted}, and has failed its check ({failure})" if failure else None


def needs_a_check() -> bool:
    is_unlisted = "torch" in sys.modules and why_not_this_torch() is not None
    return is_unlisted and os.uname().machine in PROVED and _verdict() is None


def expect_a_check() -> bool:
    """Tells whether the monitor should make one."""
    global _expected_until
    _expected_until = monotonic() + _CHECK_ENDS_WITHIN_S
    return needs_a_check()


def is_being_checked() -> bool:
    return monotonic() < _expected_until and needs_a_check()


def check(root: Path) -> None:
    """Tries the gate in a helper process with the job's torch, which leaves its verdict under
    `root`.
    """
    run_program("stepscope.job.backends.gate_check", root)


def take_on_trust() -> None:
    """Lets that helper, and it alone, use the gate unchecked."""
    global _failure
    _failure = ""


@cache
def verdict_name() -> str:
    library = Path(sys.modules["torch"].__file__ or "").with_name("lib") / "libtorch_cpu.so"
    build = [__version__, sys.version, os.uname().machine, str(sys.modules["torch"].__version__)]
    with ignoring(OSError):
        build += map(str, (library.resolve(), library.stat().st_size, library.stat().st_mtime_ns))
    return f"gate-{hashlib.sha256(repr(build).encode()).hexdigest()[:16]}.json"


def _verdict() -> str | None:
    global _failure
    if _failure is None:
        with ignoring(OSError, ValueError, KeyError, TypeError):
            if (path := local_root() / verdict_name()).stat().st_uid == os.getuid():
                _failure = str(json.loads(path.read_bytes())["failure"])
    return _failure
