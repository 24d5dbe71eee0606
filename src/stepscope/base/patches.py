"""Temporary replacements, which may be undone in any order."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from types import ModuleType
from typing import Any

_INHERITED = object()


class Patch:
    """Once `on` is false, the replacement must do nothing but call `original`.

    Another wrapper may lie on top of it by then, or the job may have kept it.
    """

    def __init__(self, original: Any, stored: Any) -> None:
        self.original = original
        # What the owner itself held. A descriptor, such as pybind's method, is not `original`.
        self.stored = stored
        self.on = True
        self.replacement: Any = None


# Those that were undone while they lay under another wrapper.
_covered: list[Patch] = []


def patch(undo: ExitStack, owner: object, name: str, wrap: Callable[[Patch], Any]) -> None:
    applied = Patch(getattr(owner, name), vars(owner).get(name, _INHERITED))
    applied.replacement = wrap(applied)
    if isinstance(owner, ModuleType) and not hasattr(applied.original, "__get__"):
        applied.replacement = _like_a_builtin(applied.replacement, applied.original, owner, name)
    undo.callback(_undo, owner, name, applied)
    setattr(owner, name, applied.replacement)


def _like_a_builtin(call: Any, original: Any, module: ModuleType, name: str) -> Any:
    """A function would become a method in a class that keeps it, and cloudpickle would copy it."""
    members = {
        "__call__": staticmethod(call),
        "__reduce__": lambda self: name,
        "__repr__": lambda self: repr(original),
    }
    stand_in = update_wrapper(type("Builtin", (), members)(), original, updated=())
    stand_in.__module__ = module.__name__
    return stand_in


def _undo(owner: object, name: str, applied: Patch) -> None:
    applied.on = False
    _covered.append(applied)
    while top := next((p for p in _covered if p.replacement is vars(owner).get(name)), None):
        if top.stored is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, top.stored)
        _covered.remove(top)
