"""Temporary replacements, which may be undone in any order."""

from collections.abc import Callable
from contextlib import ExitStack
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
    undo.callback(_undo, owner, name, applied)
    setattr(owner, name, applied.replacement)


def _undo(owner: object, name: str, applied: Patch) -> None:
    applied.on = False
    _covered.append(applied)
    while top := next((p for p in _covered if p.replacement is vars(owner).get(name)), None):
        if top.stored is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, top.stored)
        _covered.remove(top)
