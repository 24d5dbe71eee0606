"""Profile a running PyTorch job by dropping a JSON file, with no code change."""

from stepscope._version import __version__ as __version__

# This module loads in every armed process, so it imports nothing else, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepscope.agent.api import init, set_state, start, step
    from stepscope.dump.converter import AsyncDumpConverter
    from stepscope.manual.actions import BaseProfiler, PassThroughProfiler
    from stepscope.manual.advanced import AdvancedProfiler
    from stepscope.manual.lightning import LightningProfiler as LightningProfiler
    from stepscope.manual.one_shot import Profile
    from stepscope.manual.profiler import Profiler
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
    "AdvancedProfiler": "manual.advanced",
    "AsyncDumpConverter": "dump.converter",
    "BaseProfiler": "manual.actions",
    "LightningProfiler": "manual.lightning",
    "PassThroughProfiler": "manual.actions",
    "Profile": "manual.one_shot",
    "Profiler": "manual.profiler",
    "Timers": "manual.timers",
    "init": "agent.api",
    "set_state": "agent.api",
    "start": "agent.api",
    "step": "agent.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepscope' has no attribute {name!r}")
    if _HOMES[name] == "agent.api":
        from stepscope.base.private_imports import load
    else:  # These share classes with the caller, so they are loaded as the caller's modules are.
        from importlib import import_module as load

    value = globals()[name] = getattr(load(f"stepscope.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
