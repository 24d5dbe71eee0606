"""Where the code that relies on the insides of Python and of torch has been proved.

Anywhere else, its callers take a plain path, or have it checked first. docs/internals.md says how
to add a release.
"""

import os
import sys
from functools import cache
from typing import NamedTuple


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
