"""Wraps backward, also where the job calls the autograd engine itself, as Megatron does."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stepscope.base import dynamo
from stepscope.base.patches import Patch, patch

Function = Callable[..., Any]


def patch_backward(undo: ExitStack, wrap: Callable[[Patch, Function], Function]) -> None:
    """`wrap` gets the patch, and the function that its wrapper is to call."""
    torch = sys.modules["torch"]

    def wrap_engine(applied: Patch) -> Any:
        class Engine(torch._C._ImperativeEngine):  # type: ignore[misc, name-defined]
            """torch has one engine, so any instance stands for it."""

            def __init__(self) -> None:
                self._wrapped = wrap(applied, self._run_backward)

            @dynamo.never_compiled
            def _run_backward(self, *args: Any, **kwargs: Any) -> Any:
                return applied.original.run_backward(*args, **kwargs)

            @property
            @dynamo.never_compiled
            def run_backward(self) -> Any:
                # torch's own calls get no frame of ours, to which warnings would be ascribed.
                caller = str(sys._getframe(1).f_globals.get("__name__"))
                if caller.startswith("torch."):
                    return super().run_backward
                return self._wrapped

        return Engine()

    patch(undo, torch.autograd, "backward", lambda applied: wrap(applied, applied.original))
    patch(undo, torch.autograd.Variable, "_execution_engine", wrap_engine)
