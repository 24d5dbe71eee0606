"""`STEPSCOPE_STEP=package.module:Class.method`: waits for that module, or says what is wrong."""

import os
import sys

from stepscope.protocol.role import program
from stepscope.util.environment import STEP
from stepscope.util.import_hooks import when_imported
from stepscope.util.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def _wait_in_the_script(name: str) -> bool:
    """Waits for a step that the script itself defines.

    No import tells when that has happened.

    Returns whether `name` is in this process's script, or may prove to be.
    """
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
    from stepscope.job.hooks.named_step import hook_callable

    when_imported("__main__", lambda script: hook_callable(script, name))


def _check(name: str, first: str) -> None:
    """Checks that the script defines the step, and loads the hook now: in `__del__`, an exception
    from a signal's handler is lost.
    """
    from stepscope.job.hooks import named_step  # noqa: F401
    from stepscope.util.wording import did_you_mean

    variables, frame, names = vars(sys.modules["__main__"]), sys._getframe().f_back, None
    while frame is not None:
        names = frame.f_code.co_names if frame.f_globals is variables else names
        frame = frame.f_back
    if names is not None and first not in names and type(variables.get(first)) is _Placeholder:
        say(f'{STEP} is {name}, but the script defines no "{first}".{did_you_mean(first, names)}')


def _script() -> str:
    """Returns the script as a module's name."""
    return program() if sys.argv[:1] == ["-m"] else _module_at(program())


def _module_at(path: str) -> str:
    return os.path.abspath(path).removesuffix(".py").replace(os.sep, ".")


def _names_the_script(module: str, script: str) -> bool:
    return module == "__main__" or f".{script}".endswith(f".{module}")


def _after_the_script(spawn: "ModuleType", name: str) -> None:
    # A spawned process runs its parent's script under another name, and then does its work.
    original = spawn.prepare

    def prepare(data: "dict[str, Any]") -> None:
        original(data)
        script = data.get("init_main_from_name") or _module_at(data.get("init_main_from_path", ""))
        first = name.partition(":")[2].partition(".")[0]
        is_there = hasattr(sys.modules["__main__"], first)
        if is_there and _names_the_script(name.partition(":")[0], script):
            _hook(name)

    vars(spawn)["prepare"] = prepare


# They import torch, but the script's own folder is not on their path.
_LAUNCHERS = ("torchrun", "torch.distributed.", "torch_npu_run", "accelerate", "deepspeed")


def why_malformed(name: str) -> str | None:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        return f"{STEP} is {name!r}, expected package.module:Class.method or module:function."
    return None


def wait_for(name: str) -> None:
    module = name.partition(":")[0]

    def patch(found: "ModuleType") -> None:
        from stepscope.job.hooks.named_step import hook_callable

        hook_callable(found, name)

    in_the_script = not _is_a_launcher() and _wait_in_the_script(name)
    if module != "__main__":
        when_imported(module, patch)
    if in_the_script:
        return
    parts = module.split(".")
    when_imported("torch", lambda _: _check_module(name, parts[0], None))
    for depth in range(1, len(parts)):
        child = ".".join(parts[: depth + 1])
        when_imported(
            ".".join(parts[:depth]),
            lambda parent, child=child: _check_module(name, child, getattr(parent, "__path__", [])),  # type: ignore[misc]
        )


def _is_a_launcher() -> bool:
    started = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    program = os.path.basename(started).removeprefix("-m")
    return not program.endswith(".py") and program.startswith(_LAUNCHERS)


def _check_module(name: str, module: str, path: "list[str] | None") -> None:
    if module in sys.modules or _is_a_launcher():
        return
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if not any(finder.find_spec(module, path) for finder in finders):
        import pkgutil

        from stepscope.util.wording import did_you_mean

        parent, dot, _ = module.rpartition(".")
        known = (found.name for found in pkgutil.iter_modules(path, parent + dot))
        say(f'{STEP} is {name}, but "{module}" is not found.{did_you_mean(module, known)}')
