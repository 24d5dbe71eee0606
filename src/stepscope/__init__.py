"""Profile a running PyTorch job by dropping a JSON file, with no code change."""

from stepscope._version import __version__ as __version__

# This module loads in every armed process, so it imports nothing else, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepscope.dump.converter import AsyncDumpConverter
    from stepscope.job.agent.api import init, set_state, start, step
    from stepscope.manual.lightning import LightningProfiler as LightningProfiler
    from stepscope.manual.one_shot import Profile
    from stepscope.manual.profilers import (
        AdvancedProfiler,
        BaseProfiler,
        PassThroughProfiler,
        Profiler,
    )
    from stepscope.manual.timers import Timers

# LightningProfiler is left out, so that `import *` works without Lightning.
__all__ = [
    "AdvancedProfiler",
    "AsyncDumpConverter",
    "BaseProfiler",
    "PassThroughProfiler",
    "Profile",
    "Profiler",
    "Timers",
    "init",
    "set_state",
    "start",
    "step",
]

_HOMES = {
    "AdvancedProfiler": "manual.profilers",
    "AsyncDumpConverter": "dump.converter",
    "BaseProfiler": "manual.profilers",
    "LightningProfiler": "manual.lightning",
    "PassThroughProfiler": "manual.profilers",
    "Profile": "manual.one_shot",
    "Profiler": "manual.profilers",
    "Timers": "manual.timers",
    "init": "job.agent.api",
    "set_state": "job.agent.api",
    "start": "job.agent.api",
    "step": "job.agent.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepscope' has no attribute {name!r}")
    if _HOMES[name] == "job.agent.api":
        from stepscope.util.private_imports import load
    else:  # These share classes with the caller, so they are loaded as the caller's modules are.
        from importlib import import_module as load

    value = globals()[name] = getattr(load(f"stepscope.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
