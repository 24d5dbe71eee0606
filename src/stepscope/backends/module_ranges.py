"""A range around each call of a module, so that a full window has them with no Python tracer."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stepscope.backends import marks, ranges
from stepscope.base import dynamo
from stepscope.base.patches import Patch

_DEEPEST_CONTAINER = 3


class _Thread(threading.local):
    def __init__(self) -> None:
        # The modules that are being called, each with its children's names once one is needed.
        self.callers: list[list[Any]] = []


def mark_modules(undo: ExitStack) -> None:
    thread = _Thread()
    # By address, so that no module is kept alive. A later one at that address has another type.
    names: dict[tuple[int, int, type], str] = {}

    def name_of(module: Any) -> str:
        caller = thread.callers[-1] if thread.callers else [None, {}]
        key = id(caller[0]), id(module), type(module)
        if key not in names:
            if caller[1] is None:
                caller[1] = _attributes(caller[0], _DEEPEST_CONTAINER)
            kind, attribute = type(module).__name__, caller[1].get(id(module))
            label = f"{attribute} ({kind})" if attribute else kind
            names[key] = marks.range_name(f"nn.Module: {label}")
        return names[key]

    def wrap(applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @dynamo.never_compiled
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or not applied.on:
                return original(self, *args, **kwargs)
            handle, depth = (
                ranges.begin(dynamo.outside_compiler(name_of, self)),
                len(thread.callers),
            )
            try:
                thread.callers.append([self, None])
                return original(self, *args, **kwargs)
            finally:
                del thread.callers[depth:]
                ranges.end(handle)

        return forward

    ranges.patch_module_call(undo, wrap)


def _attributes(module: Any, depth: int) -> dict[int, str]:
    """Of its children, and of theirs, since a ModuleList is never called itself."""
    held = vars(module).get("_modules")
    children = list(held.items()) if isinstance(held, dict) and depth else []
    found: dict[int, str] = {}
    for name, child in children:
        if child is not None:
            found |= {key: f"{name}.{rest}" for key, rest in _attributes(child, depth - 1).items()}
    return found | {id(child): str(name) for name, child in children}
