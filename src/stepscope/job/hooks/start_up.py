"""Notices a process before its first step: its model, its process group, or its crash."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from stepscope.job import patching
from stepscope.job.agent import lifecycle
from stepscope.job.native import signals
from stepscope.job.patching import Patch, around, patch
from stepscope.job.watch import launchers
from stepscope.protocol import notes
from stepscope.protocol.role import program, role, runs_a_tool
from stepscope.util import environment
from stepscope.util.guard import guarded
from stepscope.util.import_hooks import when_imported
from stepscope.util.signal_errors import ignoring

_undo = ExitStack()


def notice_the_first_model(torch: ModuleType) -> None:
    """Notices that the process has a model, so that one with no optimizer is watched too.

    It goes by how a model is set up, since torch.compile would see a wrapper around its calls.
    """
    _wait_for_a_model(torch)
    signals.at_fork("after_in_child", functools.partial(_wait_for_a_model, torch))


def _wait_for_a_model(torch: ModuleType) -> None:
    """Waits for a model, and does so anew in the child of a fork, which may set up its own."""
    _undo.close()
    lifecycle.until_first_step.callback(_undo.close)
    for name in ("register_parameter", "train"):
        patch(_undo, torch.nn.Module, name, _noticing)


def _noticing(applied: Patch) -> Callable[..., Any]:
    @patching.never_compiled
    @functools.wraps(applied.original)
    def set_up(*args: Any, **kwargs: Any) -> Any:
        if applied.on and not patching.is_tracing():
            patching.outside_compiler(_noticed)
        return applied.original(*args, **kwargs)

    return set_up


def _noticed() -> None:
    _undo.close()
    lifecycle.watch_start_up(will_train=False)


def notice_process_groups(module: ModuleType) -> None:
    """Notices `init_process_group`, by two calls that it makes and that return at once.

    A wrapper around the function itself would show in the traceback of each of its errors.
    """
    for name, wrapper in (("rendezvous", _meeting), ("_update_default_pg", _met)):
        if hasattr(module, name):
            patch(lifecycle.until_first_step, module, name, around(wrapper))


def _meeting(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    told = zip(("RANK", "WORLD_SIZE"), args[1:], strict=False)
    lifecycle.watch_start_up({name: str(n) for name, n in told if isinstance(n, int) and n >= 0})
    return result


def _met(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    if args and args[0] is not None:
        lifecycle.watch_start_up()
    return result


def record_early_crashes() -> None:
    """Records a crash that comes after `import torch` and before any model, and so before the
    agent.
    """
    with ignoring(RuntimeError):  # The interpreter is ending.
        # From Python 3.12 on, no thread can start in an ordinary exit handler.
        vars(threading)["_register_atexit"](_after_the_script)
    when_imported(launchers.HYDRA, _watch_hydra)
    for name in launchers.SIGNAL_HANDLING_MODULES:
        when_imported(name, partial(launchers.watch_handled_signals, tell=lifecycle.publish))


def _watch_hydra(module: ModuleType) -> None:
    if lifecycle.agent is None:
        launchers.watch_launcher_exits(lifecycle.until_the_agent, module, _note_exit)


def _after_the_script() -> None:
    error = vars(sys).get("last_value")
    if isinstance(error, Exception) and notes.has_ended_the_script(error):
        _start_the_agent()


def _note_exit(status: object, handling: BaseException | None) -> None:
    if status and isinstance(handling, Exception):
        _start_the_agent()
        if lifecycle.agent is not None:
            lifecycle.agent.note_exit(status, handling)


def _start_the_agent() -> None:
    with guarded(lambda why: None):
        if lifecycle.agent is None and lifecycle.may_start() and _is_a_job():
            lifecycle.watch_start_up(will_train=False)


def _is_a_job() -> bool:
    # A launcher is none, nor a fork. A watched job's child may fail as a matter of course.
    if role.armed_in != os.getpid():
        return False
    if runs_a_tool(program()) or os.path.exists(notes.path_of(os.getpid()) + notes.ENDING):
        return False
    from stepscope.job.agent.monitor_start import is_a_child_of_a_watched_job

    return environment.armed is not None and not is_a_child_of_a_watched_job(environment.armed)
