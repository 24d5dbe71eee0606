"""Temporary replacements that leave nothing behind."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def patch(undo: ExitStack, owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    replacement = wrap(original)
    setattr(owner, name, replacement)

    def restore() -> None:
        # Whoever has wrapped ours in the meantime keeps their wrapper.
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    undo.callback(restore)
