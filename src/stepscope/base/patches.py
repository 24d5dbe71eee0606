"""Temporary replacements, which may be undone in any order."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patch:
    """Once `on` is false, the replacement must do nothing but call `original`.

    Another wrapper may lie on top of it by then, or the job may have kept it.
    """

    def __init__(self, original: Any, *, inherited: bool) -> None:
        self.original = original
        self.inherited = inherited
        self.on = True
        self.replacement: Any = None


# Those that were undone while they lay under another wrapper.
_covered: list[Patch] = []


def patch(undo: ExitStack, owner: object, name: str, wrap: Callable[[Patch], Any]) -> None:
    applied = Patch(getattr(owner, name), inherited=name not in vars(owner))
    applied.replacement = wrap(applied)
    undo.callback(_undo, owner, name, applied)
    setattr(owner, name, applied.replacement)


def _undo(owner: object, name: str, applied: Patch) -> None:
    applied.on = False
    _covered.append(applied)
    while top := next((p for p in _covered if p.replacement is vars(owner).get(name)), None):
        if top.inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, top.original)
        _covered.remove(top)
