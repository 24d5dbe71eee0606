"""Notices the processes of a job that may never have a model: its driver, workers and servers."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from types import ModuleType
from typing import Any
from weakref import WeakSet

from stepscope.base import processes
from stepscope.base.guard import guarded
from stepscope.base.patches import FOR_GOOD, around, patch
from stepscope.base.role import role, runs_a_tool
from stepscope.base.stderr import say

# The attribute of a `multiprocessing.Process` that tells the child about itself.
_MARK = "_stepscope_role"
_CHILD_BEGINS = "child process calling self.run()"
# What these start works for the process that starts it, and has no role of its own.
_START_HELPERS = (
    *("loky", "joblib", "multiprocessing.managers", "stepscope.process_pool", "torch._inductor"),
    *("torch.distributed.checkpoint", "torch.utils.data", "torchdata"),
)
_BRIEF_CHILDREN_EVERY_S = 60.0
_PYTHON = re.compile(r"python[\d.]*")


def watch() -> None:
    from stepscope.agent import lifecycle

    lifecycle.watch_start_up(will_train=False)


def _is_watched() -> bool:
    return getattr(sys.modules.get("stepscope.agent.lifecycle"), "agent", None) is not None


def _before(notice: Callable[..., None]) -> Any:
    """`notice` gets the arguments of the patched function, before that runs."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with guarded(lambda why: say(f"cannot tell this process's role: {why}")):
            notice(*args, **kwargs)
        return original(*args, **kwargs)

    return around(call)


# multiprocessing


class _Children:
    """Those with one entry function. A job may start one for each call, and must not pay for it."""

    def __init__(self) -> None:
        self._watched: WeakSet[Any] = WeakSet()
        self._count, self._last_at = 0, 0.0

    def admit(self, child: Any) -> bool:
        running = self._watched & WeakSet(sys.modules["multiprocessing.process"]._children)
        if monotonic() - self._last_at > _BRIEF_CHILDREN_EVERY_S:
            self._count = len(running)
        if len(running) < self._count:
            return False
        self._watched.add(child)
        self._count, self._last_at = self._count + 1, monotonic()
        return True


_children: dict[tuple[int, str], _Children] = {}


def hook_multiprocessing(util: ModuleType) -> None:
    patch(FOR_GOOD, util.process.BaseProcess, "start", _before(_starting_a_child))
    patch(FOR_GOOD, util, "info", _before(_logging))


def _starting_a_child(child: Any) -> None:
    if _is_for_a_helper():
        return
    target = getattr(child, "_target", None)
    by_torch = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
    target = child._args[0] if by_torch else target
    while isinstance(target, partial):
        target = target.func
    is_the_scripts = getattr(target or child, "__module__", "") in ("__main__", "__mp_main__")
    is_a_job = _is_watched() or (not runs_a_tool() and (is_the_scripts or "torch" in sys.modules))
    entry = _entry_of(child, target)
    sys.modules["multiprocessing"].active_children()  # As `start` will, it forgets ended ones.
    is_wanted = is_a_job and _children.setdefault((os.getpid(), entry), _Children()).admit(child)
    vars(child)[_MARK] = entry, [*role.ties, processes.unique_name(os.getpid())], is_wanted
    if is_wanted and not by_torch and not (role.starts_workers and _is_watched()):
        role.starts_workers = True
        watch()


def _is_for_a_helper() -> bool:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        if str(frame.f_globals.get("__name__")).startswith(_START_HELPERS):
            return True
        frame = frame.f_back
    return False


def _entry_of(child: Any, target: Any) -> str:
    """A library's entry function says less than its name for the process, as in `EngineCore_0`."""
    file = getattr(getattr(target, "__code__", None), "co_filename", "")
    name = getattr(target, "__name__", "<")
    named = re.sub(r"([-_ :]?(DP)?\d+)+$", "", str(child.name))
    if target is None:
        return type(child).__name__
    if "/lib/python" in file or "-packages/" in file or name.startswith("<"):
        if getattr(target, "__module__", "") == "concurrent.futures.process":
            return "ProcessPoolExecutor"
        return str(name) if named.endswith("Process") and name[0] not in "<_" else named
    return str(name)


def _logging(message: object, *_: object) -> None:
    """The one call that every child makes after its set-up, and which leaves no frame behind."""
    if message != _CHILD_BEGINS:
        return
    if mark := vars(sys.modules["multiprocessing"].current_process()).get(_MARK):
        role.entry, role.ties, is_wanted = mark
        role.is_a_worker, role.starts_workers = True, False
        groups = sys.modules.get("torch.distributed.distributed_c10d")
        role.inherited = os.environ.get("RANK"), groups and groups.GroupMember.WORLD
        if is_wanted:
            watch()


# Programs that start, or serve, other programs


def hook_subprocess(subprocess: ModuleType) -> None:
    patch(FOR_GOOD, subprocess.Popen, "_get_handles", _before(_starting_a_program))


def _starting_a_program(process: Any, *_: object) -> None:
    words = process.args if isinstance(process.args, list | tuple) else ()
    words = [str(word) for word in words[:4]]
    is_python = bool(words) and _PYTHON.fullmatch(os.path.basename(words[0]))
    is_a_script = any(word.endswith(".py") and "-packages/" not in word for word in words)
    if is_python and is_a_script and not role.starts_workers:
        role.starts_workers = True
        watch()


def hook_sockets(socket: ModuleType) -> None:
    patch(FOR_GOOD, socket.socket, "listen", _before(_listening))


def _listening(*_: object) -> None:
    """multiprocessing listens for itself, to pass files between processes."""
    is_a_child = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    if not is_a_child and not _is_watched():
        watch()


def watch_below_a_driver() -> None:
    """For a script that has imported torch."""
    from stepscope.host.worker_folders import is_watched

    if is_watched(os.getppid()):
        watch()


# Ray

_until_an_actor = ExitStack()


def hook_ray(worker: ModuleType) -> None:
    worker._post_init_hooks.append(partial(_connected_to_ray, worker.global_worker))
    manager = worker.FunctionActorManager
    patch(_until_an_actor, manager, "get_execution_info", _before(_given_a_task))


def _connected_to_ray(worker: Any) -> None:
    with guarded(lambda why: say(f"cannot watch Ray's driver: {why}")):
        if not runs_a_tool() and not role.is_a_worker:
            role.entry, role.starts_workers = "driver", True
            role.ties = [*role.ties, _ray_job(worker)]
            watch()


def _given_a_task(manager: Any, job: object, task: Any) -> None:
    """A worker of plain tasks keeps the name of its first, unless it becomes an actor."""
    if task.class_name:
        _until_an_actor.close()
    elif role.is_a_worker:
        return
    role.entry = (task.class_name or task.function_name).rpartition(".")[2]
    role.is_a_worker, role.ties = True, [_ray_job(manager._worker)]
    if not task.module_name.startswith("ray."):
        watch()


def _ray_job(worker: Any) -> str:
    """Every cluster numbers its jobs from one."""
    return f"ray-{worker.current_job_id.hex()}-{worker.node.session_name}"
