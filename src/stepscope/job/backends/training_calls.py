"""Wraps every way by which a job calls backward or gets its next batch."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stepscope.job import patching
from stepscope.job.patching import Patch, patch

Function = Callable[..., Any]


def patch_backward(
    undo: ExitStack, wrap: Callable[[Patch, Function], Function], *, direct_calls: bool = True
) -> None:
    """Wraps backward, also where the job calls the autograd engine itself, as Megatron does.

    `torch.autograd.backward` itself is left alone, since TorchScript knows it by its identity.

    `wrap` gets the patch, and the function that its wrapper is to call.
    """
    torch = sys.modules["torch"]
    # Before torch 2.3, `backward` calls the engine directly.
    has_helper = hasattr(torch.autograd, "_engine_run_backward")

    def wrap_helper(applied: Patch) -> Function:
        original, wrapped = applied.original, wrap(applied, applied.original)

        @patching.never_compiled
        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            # `torch.autograd.grad` comes this way too, and may be a part of forward.
            return (wrapped if kwargs.get("accumulate_grad") else original)(*args, **kwargs)

        return run_backward

    def wrap_engine(applied: Patch) -> Any:
        class Engine(torch._C._ImperativeEngine):  # type: ignore[misc, name-defined]
            """torch has one engine, so any instance stands for it."""

            def __init__(self) -> None:
                self._wrapped = wrap(applied, self._run_backward)

            @patching.never_compiled
            def _run_backward(self, *args: Any, **kwargs: Any) -> Any:
                return applied.original.run_backward(*args, **kwargs)

            @property
            @patching.never_compiled
            def run_backward(self) -> Any:
                # torch's own calls get no frame of ours, to which warnings would be ascribed.
                caller = sys._getframe(1)
                is_backward = not has_helper and caller.f_code.co_name == "backward"
                if str(caller.f_globals.get("__name__")).startswith("torch.") and not is_backward:
                    return super().run_backward
                return self._wrapped

        return Engine()

    if has_helper:
        patch(undo, torch.autograd, "_engine_run_backward", wrap_helper)
    if direct_calls or not has_helper:
        patch(undo, torch.autograd.Variable, "_execution_engine", wrap_engine)


_ON_ASCEND = {
    "_SingleProcessDataLoaderIter": "original_singlenext",
    "_MultiProcessingDataLoaderIter": "original_multinext",
}


def patch_next_batch(undo: ExitStack, wrap: Callable[[Patch], Any]) -> None:
    """Wraps every way by which the job gets a DataLoader's next batch.

    torch_npu keeps the method that it found, and wraps that anew for each iterator.
    """
    if (loader := sys.modules.get("torch.utils.data.dataloader")) is None:
        return
    ascend = sys.modules.get("torch_npu.profiler._add_mstx_patch")
    for name, kept in _ON_ASCEND.items():
        if ascend is not None and hasattr(ascend, kept):
            patch(undo, ascend, kept, wrap)
            if "__next__" in vars(kind := getattr(loader, name)):
                patch(undo, kind, "__next__", wrap)
    patch(undo, loader._BaseDataLoaderIter, "__next__", wrap)
