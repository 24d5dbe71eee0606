"""The process's one agent: made when it is noticed, forgotten at a fork, finished at exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from stepscope.job.native import signals
from stepscope.job.step_counter import counter, meter
from stepscope.job.step_selection import selection
from stepscope.protocol.role import is_in_a_sandbox, parent_in_multiprocessing, role
from stepscope.util import environment, gc_hooks, private_imports, threads
from stepscope.util.environment import Mode
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring
from stepscope.util.stderr import say
from stepscope.util.unpatched import RLock, sleep

if TYPE_CHECKING:
    from stepscope.job.agent.agent import Agent

_IMPORT_WITHIN_S, _PEEK_WITHIN_S, _THREAD_ENDS_WITHIN_S = 10.0, 0.3, 0.2
_FORKED = "this process was forked while its parent was profiling"

agent: "Agent | None" = None
# Set at the first step, and kept in the child of a fork.
mode: Mode | None = None
# For the hooks that only notice a start-up.
until_first_step, until_the_agent = ExitStack(), ExitStack()
_off = False
_starting = RLock()
_forked_mid_window = False
# A parent's agent is kept, since its destructors would act on what the parent still uses.
_inherited: list["Agent"] = []


def watch_start_up(told: dict[str, str] | None = None, *, will_train: bool = True) -> None:
    """Starts the agent at the first model.

    An optimizer or a process group shows that the process will train.
    """
    with _starting, guarded(switch_off):
        if (
            environment.armed
            and agent is None
            and may_start()
            and (will_train or not _is_a_child())
        ):
            _make_agent(environment.armed)
        if agent is not None and not agent.has_stepped:
            agent.notice(told or {}, will_train=will_train)


def may_start() -> bool:
    global _off
    _off = _off or (agent is None and is_in_a_sandbox())
    return not _off


def _is_a_child() -> bool:
    """Tells a DataLoader's worker, or a spawned process that is still running its
    parent's script.
    """
    workers, processes = (
        sys.modules.get(name) for name in ("torch.utils.data._utils.worker", "multiprocessing")
    )
    return bool(workers and workers.get_worker_info()) or bool(
        processes and getattr(processes.current_process(), "_inheriting", False)
    )


def start_if_armed() -> None:
    if chosen := mode or environment.armed:
        start(chosen)


def start(chosen: Mode) -> None:
    """Starts the agent at the first step."""
    global mode
    with _starting:
        if may_start() and (agent is None or not agent.has_stepped):
            mode = chosen
            starting = agent or _make_agent(chosen)
            _finish_at_exit()  # Again, to come before the handlers that the job has added since.
            until_first_step.close()
            starting.begin_to_step()


def _make_agent(chosen: Mode) -> "Agent":
    global agent
    _import_agent()
    from stepscope.job.agent.agent import Agent

    until_the_agent.close()
    config = _peek_at_the_config(chosen)
    agent = made = Agent(chosen, config, blocked=_FORKED if _forked_mid_window else None)
    _finish_at_exit()
    with ignoring(RuntimeError):  # The interpreter is ending.
        # Python waits for the job's other threads before its exit handlers, perhaps for ever.
        vars(threading)["_register_atexit"](publish)
    made.start()
    return made


def _import_agent() -> None:
    """Imports the agent on a thread where no signal's handler runs, since imports swallow
    errors.
    """
    names = ["stepscope.job.agent.agent"]
    if "torch" in sys.modules:
        names.append("stepscope.job.backends.kineto_recorder")

    def load() -> None:
        with ignoring(Exception):  # The import that needs it tells why.
            for name in names:
                private_imports.load(name)

    _wait_for_a_thread("stepscope-import", load, _IMPORT_WITHIN_S)


def _peek_at_the_config(chosen: Mode) -> bytes:
    # The monitor's word on the config comes only after the first step.
    from stepscope.store.control import CONFIG_NAME

    content = [b""]

    def read() -> None:
        path = f"{chosen.folder}/{CONFIG_NAME}"
        with ignoring(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            content.append(file.read(1 << 16) or b"")

    if chosen.folder is not None:
        _wait_for_a_thread("stepscope-peek", read, _PEEK_WITHIN_S)
    return content[-1]


def _wait_for_a_thread(name: str, work: Callable[[], None], within_s: float) -> None:
    thread = threads.Thread(name, work, stack_bytes=threads.SMALL_STACK)
    # Bounded, in case the disk does not answer.
    wait = partial(thread.join, within_s)
    atexit.register(wait)  # If Ctrl-C ends the job meanwhile.
    wait()
    atexit.unregister(wait)
    # Only once the kernel has ended it does the next thread get its 64 MB arena, and not another.
    deadline = monotonic() + _THREAD_ENDS_WITHIN_S
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and monotonic() < deadline:
        sleep(0.001)


def switch_off(why: str) -> None:
    global _off
    if agent is not None:
        agent.switch_off(why)
    elif not _off:
        say(f"switched off: {why}. The job runs unprofiled.")
    _off = True


def publish() -> None:
    if agent is not None:
        agent.publish()


def _finish() -> None:
    with suppress(KeyboardInterrupt), guarded(lambda why: say(f"could not finish: {why}")):
        if agent is not None:
            agent.finish()


def _finish_at_exit() -> None:
    atexit.unregister(_finish)
    atexit.register(_finish)
    # A forked child of multiprocessing leaves without running atexit.
    if parent_in_multiprocessing() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, _finish, exitpriority=100)


def _after_fork() -> None:
    global agent, _starting, _forked_mid_window
    _starting = RLock()
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
    role.inherited = os.environ.get("RANK"), world and world.WORLD
    gc_hooks.forget_pause()
    counter.reset()
    selection.reset()
    meter.stop_sharing()
    parent, agent = agent, None
    if parent is not None:
        _inherited.append(parent)
        with guarded(lambda why: say(f"a forked child could not leave the window: {why}")):
            _forked_mid_window |= parent.forget()


signals.at_fork("after_in_child", _after_fork)
