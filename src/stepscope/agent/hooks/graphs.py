"""An optimizer's step inside a device graph counts each time that the graph is replayed."""

import functools
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

from stepscope.agent.hooks import optimizer as optimizer_hook
from stepscope.base import dynamo, graph_capture
from stepscope.base.import_hooks import when_imported
from stepscope.base.patches import FOR_GOOD, around, patch
from stepscope.steps.meter import meter
from stepscope.steps.selection import selection
from stepscope.steps.shared_memory import Word

_GRAPHS = {
    "torch.cuda.graphs": "CUDAGraph",
    "torch.xpu.graphs": "XPUGraph",
    "torch_npu.npu.graphs": "NPUGraph",
}
_HELD = "_stepscope_optimizers"


def install() -> None:
    for module, name in _GRAPHS.items():
        when_imported(module, functools.partial(_hook, name))


def _hook(name: str, module: ModuleType) -> None:
    wrappers = {"capture_begin": _begin, "capture_end": _end, "replay": _replay}
    for method, wrapper in wrappers.items():
        patch(FOR_GOOD, getattr(module, name), method, around(wrapper))


@dynamo.never_compiled
def _begin(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        graph_capture.begin(args[0])
        result = original(*args, **kwargs)
    except BaseException:
        graph_capture.end(args[0])
        raise
    selection.captured = vars(args[0])[_HELD] = []
    return result


@dynamo.never_compiled
def _end(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    selection.captured = None
    try:
        return original(*args, **kwargs)
    finally:
        graph_capture.end(args[0])


@dynamo.never_compiled
def _replay(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    meter.words[Word.WORK_AT] = perf_counter()
    for candidate in vars(args[0]).get(_HELD, ()):
        dynamo.outside_compiler(optimizer_hook.count_as_stepped, candidate.reference())
    return result
