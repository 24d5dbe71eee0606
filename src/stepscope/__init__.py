"""Profile a running PyTorch job by dropping a JSON file, with no code change."""

__version__ = "0.1.0"

# This module loads in every armed process, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepscope.agent.api import init, set_state, start, step

__all__ = ["init", "set_state", "start", "step"]

_HOMES = {
    "init": "agent.api",
    "set_state": "agent.api",
    "start": "agent.api",
    "step": "agent.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepscope' has no attribute {name!r}")
    from importlib import import_module

    value = globals()[name] = getattr(import_module(f"stepscope.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
