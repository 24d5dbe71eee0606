"""The process's one agent: made at the first step, forgotten at a fork, finished at exit."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

from stepscope import boot
from stepscope.agent.counter import counter
from stepscope.agent.drivers import drivers
from stepscope.agent.guard import guarded
from stepscope.boot.environment import Mode
from stepscope.boot.stderr import say

if TYPE_CHECKING:
    from stepscope.agent.service import Agent

agent: "Agent | None" = None
mode: Mode | None = None
_off = False
_starting = threading.RLock()
_forked_mid_window = False
# A parent's agent is kept, since its destructors would act on what the parent still uses.
_inherited: list["Agent"] = []


def start_if_armed() -> None:
    if chosen := mode or boot.armed:
        start(chosen)


def start(chosen: Mode) -> None:
    global agent, mode
    with _starting:
        if agent is not None or _off:
            return
        # Imported here, on the job's own thread: a fork in the middle of an import on another
        # thread would leave the child with a lock that nobody holds.
        from stepscope.agent.service import Agent

        mode = chosen
        agent = Agent(chosen, forked_mid_window=_forked_mid_window)
        _finish_at_exit()
        agent.start()


def switch_off(why: str) -> None:
    global _off
    if agent is not None:
        agent.switch_off(why)
    elif not _off:
        say(f"switched off: {why}. The job runs unprofiled.")
    _off = True


def _finish() -> None:
    if agent is not None:
        with guarded(lambda why: say(f"could not finish: {why}")):
            agent.finish()


def _finish_at_exit() -> None:
    atexit.unregister(_finish)
    atexit.register(_finish)
    # A forked child of multiprocessing leaves without running atexit.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _finish, exitpriority=100)


def _after_fork() -> None:
    global agent, _starting, _forked_mid_window
    _starting = threading.RLock()
    counter.reset()
    drivers.reset()
    parent, agent = agent, None
    if parent is not None:
        _inherited.append(parent)
        with guarded(lambda why: say(f"a forked child could not leave the window: {why}")):
            _forked_mid_window |= parent.forget()


os.register_at_fork(after_in_child=_after_fork)
