"""Starts a module of ours as a program. Such a module has a function `main(argument: str)`."""

import _signal  # type: ignore[import-not-found]
import os
from importlib import import_module

# The search path must be in place before anything of ours can be imported.
_START = (
    "import sys; arguments, sys.path[:] = sys.argv[1:4], sys.argv[4:]; "
    "from stepscope.util.programs import run; run(*arguments)"
)


def python_arguments(module: str, argument: str, path: list[str], *, nice: int = 0) -> list[str]:
    """Returns the arguments that have Python run the module, with that search path."""
    return ["-c", _START, module, argument, str(nice), *path]


def run(module: str, argument: str, nice: str) -> None:
    """Runs in the new process. The priority is lowered first, since imports take most of a core."""
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.nice(int(nice))
    import_module(module).main(argument)
