"""Arming. It adds no thread and no child, and loads only what Python has loaded as it started."""

import os

from stepscope.protocol import notes
from stepscope.protocol.role import is_in_a_sandbox, program, role, runs_a_tool
from stepscope.util import environment
from stepscope.util.import_hooks import when_imported, while_imported
from stepscope.util.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

_SAID, _ROLE_IS_TAKEN = "_STEPSCOPE_SAID", "_STEPSCOPE_ROLE"
_tried = False


def arm(*, again: bool = False) -> None:
    """Waits for torch to be imported, if the environment asks for it.

    A second call does nothing.

    `again` is for a process in which it did not ask before.
    """
    global _tried
    if _tried and not again:
        return
    _tried = True
    try:
        mode, complaints = environment.read_mode(os.environ)
        if mode is None:
            _complain_once(complaints)
            return
        if mode.folder is not None:
            # A child that starts in another folder must find the same control folder.
            os.environ[environment.CONFIG_PATH] = mode.folder
        environment.armed = mode
        if environment.OLD_USE_DAEMON in os.environ:
            environment.hides_kineto_daemon = True
            while_imported("torch", environment.KinetoDaemonHidden())
        _unless_in_a_sandbox("torch.optim.optimizer", _hook_optimizers)
        _unless_in_a_sandbox("torch", _hook_models)
        _unless_in_a_sandbox("torch.distributed.distributed_c10d", _hook_process_groups)
        _unless_in_a_sandbox("torch.utils.data._utils.worker", _hook_workers)
        if step := os.environ.get(environment.STEP, "").strip():
            _wait_for_step(step, complaints)
        else:
            _unless_in_a_sandbox("deepspeed.runtime.engine", _hook_deepspeed)
        when_imported("torch_npu.profiler.dynamic_profile", _take_over_npu_api)
        when_imported("torch_npu.profiler._non_intrusive_profile", _stand_down_npu)
        when_imported("ray._private.worker", _hook_ray)
        notes.install()
        _complain_once(complaints)
        _watch_a_named_role(mode)
    except Exception as error:
        say(f"cannot start ({error}). The job runs unprofiled.")


def _unless_in_a_sandbox(name: str, hook: "Callable[[ModuleType], None]") -> None:
    when_imported(name, lambda module: None if is_in_a_sandbox() else hook(module))


def _complain_once(complaints: list[str]) -> None:
    """Launchers and workers inherit the same mistake; only the first process reports it."""
    text = " ".join(complaints)
    if text and os.environ.get(_SAID) != text:
        os.environ[_SAID] = text
        for complaint in complaints:
            say(complaint)


def _watch_a_named_role(mode: environment.Mode) -> None:
    """Has a named role watched, but not the programs that it starts, which may be many
    and brief.
    """
    is_a_tool = program() != "-c" and runs_a_tool(program())
    if role.given not in ("", os.environ.get(_ROLE_IS_TAKEN)) and not is_a_tool:
        os.environ[_ROLE_IS_TAKEN] = role.given
        from stepscope.job.agent.monitor_start import ask_to_be_watched

        ask_to_be_watched(mode)


def _wait_for_step(name: str, complaints: list[str]) -> None:
    from stepscope.job.hooks import step_name

    if malformed := step_name.why_malformed(name):
        complaints.append(malformed)
    else:
        step_name.wait_for(name)


def _hook_optimizers(module: "ModuleType") -> None:
    from stepscope.job.hooks import optimizer

    optimizer.hook_optimizers(module.Optimizer)
    optimizer.hook_gradient_clipping()
    optimizer.hook_gradient_scalers()
    optimizer.hook_device_graphs()


def _hook_models(torch: "ModuleType") -> None:
    from stepscope.job.hooks import backward, start_up

    start_up.notice_the_first_model(torch)
    start_up.record_early_crashes()
    backward.count_passes_until_a_step()


def _hook_process_groups(module: "ModuleType") -> None:
    from stepscope.job.hooks import start_up

    start_up.notice_process_groups(module)


def _hook_workers(module: "ModuleType") -> None:
    from stepscope.job.sampling import worker_hook

    worker_hook.install()


def _hook_ray(module: "ModuleType") -> None:
    from stepscope.job.hooks import ray_roles

    ray_roles.install(module)


def _hook_deepspeed(module: "ModuleType") -> None:
    from stepscope.job.hooks.named_step import hook_deepspeed

    hook_deepspeed(module)


def _take_over_npu_api(module: "ModuleType") -> None:
    from stepscope.job.agent.api import init, set_state, start, step

    vars(module).update(init=init, step=step, start=start, set_state=set_state)


def _stand_down_npu(module: "ModuleType") -> None:
    # torch_npu arms itself from the same variables, which our children must still inherit.
    module._NonIntrusiveProfile.init = staticmethod(lambda: None)
