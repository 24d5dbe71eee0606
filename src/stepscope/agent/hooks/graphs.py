"""An optimizer's step inside a device graph counts each time that the graph is replayed."""

import functools
from types import ModuleType
from typing import Any

from stepscope.agent.hooks import optimizer as optimizer_hook
from stepscope.base import dynamo
from stepscope.base.import_hooks import when_imported
from stepscope.steps.meter import meter
from stepscope.steps.selection import selection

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
    kind = getattr(module, name)
    begin, end, run = kind.capture_begin, kind.capture_end, kind.replay

    @dynamo.never_compiled
    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(graph, *args, **kwargs)
        selection.captured = vars(graph)[_HELD] = []
        return result

    @dynamo.never_compiled
    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        selection.captured = None
        return end(graph, *args, **kwargs)

    @dynamo.never_compiled
    @functools.wraps(run)
    def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(graph, *args, **kwargs)
        meter.replays += 1
        for candidate in vars(graph).get(_HELD, ()):
            dynamo.outside_compiler(optimizer_hook.count_as_stepped, candidate.reference())
        return result

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay
