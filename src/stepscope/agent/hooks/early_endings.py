"""Records a crash that comes after `import torch` and before any model, and so before the agent."""

import os
import sys
import threading
from functools import partial
from types import ModuleType

from stepscope.agent import lifecycle
from stepscope.base import environment, launcher_exits, notes
from stepscope.base.guard import guarded
from stepscope.base.import_hooks import when_imported
from stepscope.base.role import program, role, runs_a_tool
from stepscope.base.signal_errors import ignoring
from stepscope.watch import handled_signals


def install() -> None:
    with ignoring(RuntimeError):  # The interpreter is ending.
        # From Python 3.12 on, no thread can start in an ordinary exit handler.
        vars(threading)["_register_atexit"](_after_the_script)
    when_imported(launcher_exits.HYDRA, _watch_hydra)
    for name in handled_signals.MODULES:
        when_imported(name, partial(handled_signals.install, tell=lifecycle.publish))


def _watch_hydra(module: ModuleType) -> None:
    if lifecycle.agent is None:
        launcher_exits.watch(lifecycle.until_the_agent, module, _note_exit)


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
    """A launcher is none, nor a fork. A watched job's child may fail as a matter of course."""
    if role.armed_in != os.getpid():
        return False
    if runs_a_tool(program()) or os.path.exists(notes.path_of(os.getpid()) + notes.ENDING):
        return False
    from stepscope.agent.monitor_start import is_a_child_of_a_watched_job

    return environment.armed is not None and not is_a_child_of_a_watched_job(environment.armed)
