"""A step that the script itself defines. No import tells when that has happened."""

import os
import sys

from stepscope.base.environment import STEP
from stepscope.base.import_hooks import when_imported
from stepscope.base.role import program
from stepscope.base.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def wait_for(name: str) -> bool:
    """Returns whether `name` is in this process's script, or may prove to be."""
    module, _, attribute = name.partition(":")
    if "--multiprocessing-fork" in sys.argv:
        when_imported("multiprocessing.spawn", lambda spawn: _after_the_script(spawn, name))
        return True
    if not _names_the_script(module, _script()):
        return False
    first, variables = attribute.partition(".")[0], vars(sys.modules["__main__"])
    if first in variables:
        _hook(name)
    else:
        variables[first] = _Placeholder(name)
        when_imported("torch", lambda _: _check(name, first))
    return True


class _Placeholder:
    """Holds the name among the script's variables, and is freed just as the script defines it."""

    def __init__(self, name: str) -> None:
        self._name, self._is_finalizing = name, sys.is_finalizing

    def __del__(self) -> None:
        if not self._is_finalizing():
            _hook(self._name)


def _hook(name: str) -> None:
    from stepscope.agent.hooks.named_step import hook_callable

    when_imported("__main__", lambda script: hook_callable(script, name))


def _check(name: str, first: str) -> None:
    """Also loads the hook, since an exception from a signal's handler is lost in `__del__`."""
    from stepscope.agent.hooks import named_step  # noqa: F401
    from stepscope.base.spelling import did_you_mean

    variables, frame, names = vars(sys.modules["__main__"]), sys._getframe().f_back, None
    while frame is not None:
        names = frame.f_code.co_names if frame.f_globals is variables else names
        frame = frame.f_back
    if names is not None and first not in names and type(variables.get(first)) is _Placeholder:
        say(f'{STEP} is {name}, but the script defines no "{first}".{did_you_mean(first, names)}')


def _script() -> str:
    """As a module's name."""
    return program() if sys.argv[:1] == ["-m"] else _module_at(program())


def _module_at(path: str) -> str:
    return os.path.abspath(path).removesuffix(".py").replace(os.sep, ".")


def _names_the_script(module: str, script: str) -> bool:
    return module == "__main__" or f".{script}".endswith(f".{module}")


def _after_the_script(spawn: "ModuleType", name: str) -> None:
    """A spawned process runs its parent's script under another name, and then does its work."""
    original = spawn.prepare

    def prepare(data: "dict[str, Any]") -> None:
        original(data)
        script = data.get("init_main_from_name") or _module_at(data.get("init_main_from_path", ""))
        first = name.partition(":")[2].partition(".")[0]
        is_there = hasattr(sys.modules["__main__"], first)
        if is_there and _names_the_script(name.partition(":")[0], script):
            _hook(name)

    vars(spawn)["prepare"] = prepare
