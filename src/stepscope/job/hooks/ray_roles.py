"""Has Ray's driver and workers note their role and their job, which nothing else shows."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.job.patching import around, patch
from stepscope.protocol import notes
from stepscope.protocol.notes import remove_stale_notes
from stepscope.protocol.role import RAYS_DRIVER, program, role, runs_a_tool
from stepscope.store.files import make_private
from stepscope.util.signal_errors import ignoring

_until_an_actor = ExitStack()


def install(worker: ModuleType) -> None:
    worker._post_init_hooks.append(partial(_connected, worker.global_worker))
    patch(_until_an_actor, worker.FunctionActorManager, "get_execution_info", around(_given_a_task))


def _connected(worker: Any) -> None:
    if not runs_a_tool(program()) and role.in_ray in ("", RAYS_DRIVER):
        with ignoring(Exception):
            _take_the_role(RAYS_DRIVER, worker)
            remove_stale_notes()


def _given_a_task(original: Callable[..., Any], manager: Any, job: object, task: Any) -> Any:
    # A worker of plain tasks keeps the name of its first, unless it becomes an actor.
    with ignoring(Exception):
        if task.class_name:
            _until_an_actor.close()
        if task.class_name or not role.in_ray:
            name = (task.class_name or task.function_name).rpartition(".")[2]
            _take_the_role(name, manager._worker, is_rays_own=task.module_name.startswith("ray."))
    return original(manager, job, task)


def _take_the_role(name: str, worker: Any, *, is_rays_own: bool = False) -> None:
    # Every cluster numbers its jobs from one.
    role.in_ray = name
    role.ray_job = f"ray-{worker.current_job_id.hex()}-{worker.node.session_name}"
    if not is_rays_own:
        make_private(folder := Path(notes.folder()), folder)
        notes.note(notes.ROLE, (name, role.ray_job, role.given), os.O_CREAT)
