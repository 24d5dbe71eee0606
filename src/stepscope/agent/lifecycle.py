"""The process's one agent: made at the first step, forgotten at a fork, finished at exit."""

import atexit
import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from stepscope import boot, threads
from stepscope.agent.counter import counter
from stepscope.agent.drivers import drivers
from stepscope.agent.guard import guarded
from stepscope.backends.machine_code import libc
from stepscope.boot.environment import Mode
from stepscope.boot.signal_errors import ignoring
from stepscope.boot.stderr import say

if TYPE_CHECKING:
    from stepscope.agent.service import Agent

_IMPORT_WITHIN_S = 10.0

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
        _import_agent()
        from stepscope.agent.service import Agent

        mode = chosen
        agent = Agent(chosen, forked_mid_window=_forked_mid_window)
        _finish_at_exit()
        agent.start()


def _import_agent() -> None:
    """On a thread where no signal's handler runs, since imports swallow errors in many places.

    The job's thread waits. If it forked meanwhile, its child would have a lock that nobody holds.
    """
    names = ["stepscope.agent.service", *["stepscope.backends.kineto"] * ("torch" in sys.modules)]

    def load() -> None:
        with ignoring(Exception):  # The import that needs it tells why.
            for name in names:
                import_module(name)

    thread = threading.Thread(target=load, name="stepscope-import", daemon=False)
    threads.start(lambda: thread)
    # Bounded, in case the job's thread is itself importing something that we need.
    thread.join(_IMPORT_WITHIN_S)


def switch_off(why: str) -> None:
    global _off
    if agent is not None:
        agent.switch_off(why)
    elif not _off:
        say(f"switched off: {why}. The job runs unprofiled.")
    _off = True


def _finish() -> None:
    if agent is not None:
        with suppress(KeyboardInterrupt), guarded(lambda why: say(f"could not finish: {why}")):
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


def _run_after_each_fork() -> None:
    """With signals held back, since Python discards what their handlers would raise there."""
    every, usual = (ctypes.create_string_buffer(128) for _ in range(2))
    libc.sigfillset(every)
    block = partial(libc.pthread_sigmask, int(signal.SIG_BLOCK), every, usual)
    unblock = partial(libc.pthread_sigmask, int(signal.SIG_SETMASK), usual, None)
    for step in (block, _after_fork, unblock):
        os.register_at_fork(after_in_child=step)


_run_after_each_fork()
