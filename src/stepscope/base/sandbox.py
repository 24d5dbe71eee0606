"""Tells a process that has shut itself in, as one does before it runs code that a model wrote."""

import os
from posix import readlink

from stepscope.base.signal_errors import ignoring


def _user_namespace() -> str | None:
    with ignoring(OSError):
        return readlink("/proc/self/ns/user")
    return None


_FUNCTIONS = [name for name, value in vars(os).items() if callable(value)]
_AT_FIRST = _user_namespace()


def is_entered() -> bool:
    """It may run a model, but an agent could only fail there, and give us away."""
    return _user_namespace() != _AT_FIRST or None in map(vars(os).get, _FUNCTIONS)
