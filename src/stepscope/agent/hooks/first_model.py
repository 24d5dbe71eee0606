"""Notices that the process has a model, so that one with no optimizer is watched too.

It goes by how a model is set up, since torch.compile would see a wrapper around its calls.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from stepscope.agent import lifecycle
from stepscope.base import dynamo
from stepscope.base.patches import Patch, patch
from stepscope.native import signals

_undo = ExitStack()


def install(torch: ModuleType) -> None:
    _wait_for_a_model(torch)
    signals.at_fork("after_in_child", functools.partial(_wait_for_a_model, torch))


def _wait_for_a_model(torch: ModuleType) -> None:
    """Anew in the child of a fork, which may set up a model of its own."""
    _undo.close()
    lifecycle.until_first_step.callback(_undo.close)
    for name in ("register_parameter", "train"):
        patch(_undo, torch.nn.Module, name, _noticing)


def _noticing(applied: Patch) -> Callable[..., Any]:
    @dynamo.never_compiled
    @functools.wraps(applied.original)
    def set_up(*args: Any, **kwargs: Any) -> Any:
        if applied.on and not dynamo.is_tracing():
            dynamo.outside_compiler(_noticed)
        return applied.original(*args, **kwargs)

    return set_up


def _noticed() -> None:
    _undo.close()
    lifecycle.watch_start_up(will_train=False)
