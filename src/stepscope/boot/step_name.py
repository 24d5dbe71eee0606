"""`STEPSCOPE_STEP=package.module:Class.method`: waits for that module, or says what is wrong."""

import sys

from stepscope.boot.import_hooks import when_imported
from stepscope.boot.stderr import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import ModuleType

SETTING = "STEPSCOPE_STEP"
# They import torch, but the script's own folder is not on their path.
_LAUNCHERS = ("torchrun", "torch.distributed.", "torch_npu_run", "accelerate", "deepspeed")


def why_malformed(name: str) -> str | None:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        return f"{SETTING} is {name!r}, expected package.module:Class.method or module:function."
    if module == "__main__":
        return f"{SETTING} cannot name the script itself. Name something that it imports and calls."
    return None


def wait_for(name: str) -> None:
    module = name.partition(":")[0]

    def patch(found: "ModuleType") -> None:
        from stepscope.agent.callables import hook_callable

        hook_callable(found, name)

    when_imported(module, patch)
    parts = module.split(".")
    when_imported("torch", lambda _: _check_module(name, parts[0], None))
    for depth in range(1, len(parts)):
        child = ".".join(parts[: depth + 1])
        when_imported(
            ".".join(parts[:depth]),
            lambda parent, child=child: _check_module(name, child, getattr(parent, "__path__", [])),  # type: ignore[misc]
        )


def _check_module(name: str, module: str, path: "list[str] | None") -> None:
    launcher = any(known in word for word in sys.orig_argv[:3] for known in _LAUNCHERS)
    if module in sys.modules or launcher:
        return
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if not any(finder.find_spec(module, path) for finder in finders):
        import pkgutil

        parent, dot, _ = module.rpartition(".")
        report_missing(name, module, (m.name for m in pkgutil.iter_modules(path, parent + dot)))


def report_missing(name: str, wrong: str, known: "Iterable[str]") -> None:
    import difflib

    nearest = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.5)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    say(f'{SETTING} is {name}, but "{wrong}" is not found.{hint}')
