"""The one place that picks a back end and a close path, and says why."""

import os
from pathlib import Path
from typing import Literal

from stepscope.backends import native, python_hook
from stepscope.backends.devices import Accelerator
from stepscope.backends.protocol import Choice, Recorder
from stepscope.config.model import Config

CLOSE_SETTING = "STEPSCOPE_CLOSE"
_PER_OPERATOR = ("record_shapes", "with_stack", "with_flops", "with_modules", "profile_memory")


def choose(config: Config, accelerator: Accelerator | None) -> Choice:
    activities, notes = _activities(config, accelerator)
    if config.detail == "light" and (unused := [n for n in _PER_OPERATOR if getattr(config, n)]):
        notes.append(f"a light window has no operators, so it ignores {', '.join(unused)}")
    if accelerator == "NPU":
        if config.gzip:
            notes.append("gzip is ignored on Ascend, whose result is a folder")
        reason = "torch_npu stops only on the thread that started it"
        return Choice("ascend", activities, "stock", reason, tuple(notes))
    if ignored := config.experimental_config.changed():
        notes.append(f"this job uses no NPU, so these options are ignored: {', '.join(ignored)}")
    path, reason = _close_path(config, "CUDA" in activities)
    return Choice("kineto", activities, path, reason, tuple(notes))


def tracing_options(config: Config, on_ascend: bool) -> list[str]:
    """Those that are set and take Python's profile hook on every thread."""
    options = ("with_stack", "with_modules") if on_ascend else ("with_stack",)
    return [name for name in options if getattr(config, name) and config.detail == "full"]


def leave_python_hook(config: Config, accelerator: Accelerator | None) -> tuple[Config, list[str]]:
    """Without the options that would take the hook from the job, and with a note for each."""
    options = tracing_options(config, accelerator == "NPU")
    if not options or not python_hook.in_use():
        return config, []
    notes = [f"{name} is ignored: the job's own Python profiler is running" for name in options]
    return config.model_copy(update=dict.fromkeys(options, False)), notes


def make_recorder(choice: Choice, config: Config, staging: Path) -> Recorder:
    if choice.backend == "ascend":
        from stepscope.backends.ascend import AscendRecorder

        return AscendRecorder(choice, config, staging)
    from stepscope.backends.kineto import KinetoRecorder

    return KinetoRecorder(choice, config, staging)


def _activities(
    config: Config, accelerator: Accelerator | None
) -> tuple[tuple[str, ...], list[str]]:
    asked = set(config.activities)
    wants_device = not asked or bool(asked - {"CPU"})
    device = [accelerator] if accelerator and wants_device else []
    cpu = ["CPU"] if not asked or "CPU" in asked or not device else []
    activities = (*cpu, *device)
    missing = " or ".join(sorted(asked - set(activities)))
    note = f"this job uses no {missing}; recording {' and '.join(activities)}"
    return activities, [note] if missing else []


def _close_path(config: Config, on_cuda: bool) -> tuple[Literal["fast", "stock"], str]:
    setting, source = str(config.close), '"close"'
    if setting == "auto":
        setting, source = os.environ.get(CLOSE_SETTING, "").strip().lower(), CLOSE_SETTING
    if setting == "stock":
        return "stock", f"{source} asks for it"
    if setting not in ("", "auto", "fast"):
        return "stock", f"{source} is {setting!r}, expected auto, fast or stock"
    if unavailable := native.why_unavailable():
        return "stock", unavailable
    if setting == "fast":
        return "fast", f"{source} asks for it"
    if unproved := native.why_unproved():
        return "stock", unproved
    if on_cuda:
        return "stock", "the fast close has not been proved on CUDA"
    return "fast", "proved on this torch version and device"
