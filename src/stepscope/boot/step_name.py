"""`STEPSCOPE_STEP=package.module:Class.method`: waits for that module, or says what is wrong."""

import os
import sys

from stepscope.base.environment import STEP
from stepscope.base.import_hooks import when_imported
from stepscope.base.stderr import say
from stepscope.boot import script_step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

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
        from stepscope.agent.hooks.named_step import hook_callable

        hook_callable(found, name)

    in_the_script = not _is_a_launcher() and script_step.wait_for(name)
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

        from stepscope.base.spelling import did_you_mean

        parent, dot, _ = module.rpartition(".")
        known = (found.name for found in pkgutil.iter_modules(path, parent + dot))
        say(f'{STEP} is {name}, but "{module}" is not found.{did_you_mean(module, known)}')
