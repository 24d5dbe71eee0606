"""Whether the gate may be used on this build of torch: by the list, or by a helper's check."""

import hashlib
import json
import os
import sys
from functools import cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from stepscope._version import __version__
from stepscope.job.native.child_process import run_python
from stepscope.store.files import local_root
from stepscope.util.signal_errors import ignoring

# Where the code that relies on the insides of Python and of torch has been proved.
#
# Anywhere else, its callers take a plain path, or have it checked first. docs/internals.md says how
# to add a release.


class Proved(NamedTuple):
    pythons: tuple[str, ...]
    torches: tuple[str, ...]
    # Those of the torches on which the close may run without the GIL, and also with stacks.
    fast_closes: tuple[str, ...] = ()
    fast_closes_with_stacks: tuple[str, ...] = ()


# By processor. The stop of older torches frees objects of their Python tracer, which needs the GIL.
# QEMU does not reorder memory as an Arm core does, so it proves no fast close.
PROVED = {
    "x86_64": Proved(
        pythons=("3.10", "3.11", "3.12", "3.13", "3.14"),
        torches=tuple(f"2.{minor}" for minor in range(5, 17)),
        fast_closes=("2.5", *(f"2.{minor}" for minor in range(8, 17))),
        fast_closes_with_stacks=tuple(f"2.{minor}" for minor in range(12, 17)),
    ),
    "aarch64": Proved(pythons=("3.10", "3.11"), torches=("2.9",)),
}


@cache
def _python() -> str:
    free_threaded = "t" if "t" in sys.abiflags else ""
    name = "" if sys.implementation.name == "cpython" else f" ({sys.implementation.name})"
    return "{}.{}".format(*sys.version_info) + free_threaded + name


def torch_release() -> str:
    return ".".join(sys.modules["torch"].__version__.split(".")[:2])


def why_not_this_python() -> str | None:
    """Says why the code that reads the interpreter's own structures may not run here."""
    machine = os.uname().machine
    if machine not in PROVED or _python() not in PROVED[machine].pythons:
        return f"has not been proved on Python {_python()} on {machine}"
    return None


def why_not_this_torch() -> str | None:
    """Says why the code that also reaches into libtorch may not run here."""
    machine = os.uname().machine
    if (why := why_not_this_python()) is None and torch_release() not in PROVED[machine].torches:
        return f"has not been proved on torch {torch_release()} on {machine}"
    return why


def why_no_fast_close(*, with_stacks: bool) -> str | None:
    if why := why_not_this_torch():
        return why
    machine, release = os.uname().machine, torch_release()
    if release not in PROVED[machine].fast_closes:
        return f"has not been proved on torch {release} on {machine}"
    if with_stacks and release not in PROVED[machine].fast_closes_with_stacks:
        return f"has not been proved with stacks on torch {release}"
    return None


VERSION = 1
_CHECK = "from stepscope.job.backends.gate_check import main; main(path)"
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
    run_python(_CHECK, root)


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
