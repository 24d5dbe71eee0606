"""The process's one agent: made at the first step, forgotten at a fork, finished at exit."""

import atexit
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from stepscope.base import environment, signals, threads
from stepscope.base.environment import Mode
from stepscope.base.guard import guarded
from stepscope.base.signal_errors import ignoring
from stepscope.base.stderr import say
from stepscope.steps.counter import counter
from stepscope.steps.selection import selection

if TYPE_CHECKING:
    from stepscope.agent.agent import Agent
    from stepscope.agent.start_up import StartUp
    from stepscope.watch.vitals import Vitals

_IMPORT_WITHIN_S = 10.0
_FORKED = "this process was forked while its parent was profiling"

agent: "Agent | None" = None
mode: Mode | None = None
_vitals: "Vitals | None" = None
_start_up: "StartUp | None" = None
_off = False
_starting = threading.RLock()
_forked_mid_window = False
# A parent's agent is kept, since its destructors would act on what the parent still uses.
_inherited: list["Agent | StartUp"] = []


def watch_start_up(told: dict[str, str] | None = None, *, will_train: bool = True) -> None:
    """For a process with a model. An optimizer or a process group shows that it will train."""
    global _start_up
    with _starting, guarded(switch_off):
        if environment.armed and _vitals is None and not _off and (will_train or not _is_a_child()):
            import_agent()
            from stepscope.agent.start_up import StartUp

            _start_up = StartUp(environment.armed, _the_vitals())
            _finish_at_exit()
        if _start_up is not None:
            _start_up.told |= told or {}
            _start_up.will_train |= will_train


def _is_a_child() -> bool:
    """A DataLoader's worker, or a spawned process that is still running its parent's script."""
    workers, processes = (
        sys.modules.get(name) for name in ("torch.utils.data._utils.worker", "multiprocessing")
    )
    return bool(workers and workers.get_worker_info()) or bool(
        processes and getattr(processes.current_process(), "_inheriting", False)
    )


def _the_vitals() -> "Vitals":
    from stepscope.watch.vitals import Vitals

    global _vitals
    _vitals = _vitals or Vitals()
    return _vitals


def start_if_armed() -> None:
    if chosen := mode or environment.armed:
        start(chosen)


def start(chosen: Mode) -> None:
    global agent, mode
    with _starting:
        if agent is not None or _off:
            return
        import_agent()
        from stepscope.agent.agent import Agent

        mode = chosen
        blocked = _FORKED if _forked_mid_window else None
        if _start_up is not None and not _start_up.free_the_profiler():
            blocked = "a window from before the first step is still open on another thread"
        agent = Agent(chosen, _the_vitals(), blocked=blocked)
        _finish_at_exit()
        try:
            agent.start()
        finally:
            if _start_up is not None:
                _start_up.hand_over()


def import_agent() -> None:
    """On a thread where no signal's handler runs, since imports swallow errors in many places.

    The job's thread waits. If it forked meanwhile, its child would have a lock that nobody holds.
    """
    names = [
        "stepscope.agent.agent",
        "stepscope.agent.start_up",
        *["stepscope.backends.kineto.recorder"] * ("torch" in sys.modules),
    ]

    def load() -> None:
        with ignoring(Exception):  # The import that needs it tells why.
            for name in names:
                import_module(name)

    thread = threads.Thread("stepscope-import", load)
    # Bounded, in case the job's thread is itself importing something that we need.
    wait = partial(thread.join, _IMPORT_WITHIN_S)
    atexit.register(wait)  # If Ctrl-C ends the job meanwhile.
    wait()
    atexit.unregister(wait)


def switch_off(why: str) -> None:
    global _off
    if agent is not None:
        agent.switch_off(why)
    elif not _off:
        say(f"switched off: {why}. The job runs unprofiled.")
    _off = True


def _finish() -> None:
    with suppress(KeyboardInterrupt), guarded(lambda why: say(f"could not finish: {why}")):
        if _vitals is not None:
            _vitals.endings.note_the_exception_in_flight()
        if agent is not None:
            agent.finish()
        if _start_up is not None:
            _start_up.finish()
        if _vitals is not None:
            _vitals.sampler.stop()


def _finish_at_exit() -> None:
    atexit.unregister(_finish)
    atexit.register(_finish)
    # A forked child of multiprocessing leaves without running atexit.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _finish, exitpriority=100)


def _after_fork() -> None:
    global agent, _vitals, _start_up, _starting, _forked_mid_window
    _starting = threading.RLock()
    counter.reset()
    selection.reset()
    parents: list[Agent | StartUp | None] = [agent, _start_up]
    vitals = _vitals
    agent = _vitals = _start_up = None
    if vitals is not None:
        vitals.forget()
    for parent in filter(None, parents):
        _inherited.append(parent)
        with guarded(lambda why: say(f"a forked child could not leave the window: {why}")):
            _forked_mid_window |= parent.forget()


signals.after_fork_in_child(_after_fork)
