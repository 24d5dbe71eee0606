"""For loops with no optimizer. As in torch_npu, a bad argument is reported and never raised."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from stepscope.errors import StepscopeError
from stepscope.job.agent import lifecycle
from stepscope.job.patching import opaque, outside_compiler
from stepscope.job.sampling import worker_hook
from stepscope.job.step_counter import tick
from stepscope.job.step_selection import selection
from stepscope.util import environment
from stepscope.util.guard import guarded
from stepscope.util.stderr import say

_BY_HAND = "stepscope.step()"
_numbered_at = 0


def init(path: str | os.PathLike[str]) -> None:
    """Watches `path`/profiler_config.json, as `PROF_CONFIG_PATH` would."""
    if environment.disabled(os.environ):
        return
    with _reported("init"):
        if not os.fspath(path).strip():
            raise StepscopeError("the path is empty")
        asked = environment.Mode(os.fspath(path))
        lifecycle.start_if_armed()
        lifecycle.start(asked)
        worker_hook.install()
        if lifecycle.mode is not None and lifecycle.mode.folder != asked.folder:
            where = lifecycle.mode.folder or "the daemon"
            raise StepscopeError(f"requests already come from {where}, so {path} is not watched")


@opaque
def step() -> None:
    """Counts one finished step. Once this is called, optimizers no longer count."""
    if selection.pinned is _BY_HAND or outside_compiler(take_over, _BY_HAND):
        tick()


def take_over(name: str) -> bool:
    """Makes `name` the step source. Returns whether its first step is yet to be counted."""
    with guarded(lifecycle.switch_off):
        lifecycle.start_if_armed()
    return selection.pin(name, _numbered_at)


def start(config_path: str | os.PathLike[str] | None = None) -> None:
    """Opens a window now, whatever the file's `start_step`. The default is the watched file."""
    if environment.disabled(os.environ):
        return
    with _reported("start"):
        lifecycle.start_if_armed()
        if lifecycle.agent is None or not lifecycle.agent.has_stepped:
            raise StepscopeError("call stepscope.init(path) first, or set PROF_CONFIG_PATH")
        lifecycle.agent.start_window(config_path)


def set_state(state_step: Mapping[str, int]) -> None:
    """Says how many steps have finished, as in `set_state({"cur_step": 5000})` after a resume."""
    global _numbered_at
    with _reported("set_state"):
        count = state_step.get("cur_step", 0) if isinstance(state_step, Mapping) else None
        if not isinstance(count, int) or isinstance(count, bool) or count < 0:
            raise StepscopeError(f'got {state_step!r}, expected {{"cur_step": N}} with N >= 0')
        _numbered_at = count
        selection.renumber(count)
        if lifecycle.agent is not None:
            lifecycle.agent.runner.renumbered()


def _reported(function: str) -> AbstractContextManager[None]:
    warn: Callable[[str], None] = say if lifecycle.agent is None else lifecycle.agent.event_log.warn
    return guarded(lambda why: warn(f"stepscope.{function}(): {why}"))
