"""The step number that a resumed job itself goes by."""

import sys
from collections.abc import Callable
from typing import Any

from stepscope.job.backends.registry import current_backend
from stepscope.util.signal_errors import ignoring

# By the module of the caller. Each counts the step that is being taken only once it is over.
_FRAMEWORKS: dict[str, Callable[[Any], Any]] = {
    "transformers.trainer": lambda trainer: trainer.state.global_step,
    "lightning.pytorch.core.module": lambda module: module.global_step,
    "pytorch_lightning.core.module": lambda module: module.global_step,
}


def steps_taken(optimizer: Any) -> int | None:
    """Counts the steps that the job has taken, with the one that `optimizer` has just finished."""
    with ignoring(Exception), sys.modules["torch"]._C.DisableTorchFunction():
        return _from_framework() or _from_state(optimizer)
    return None


def _from_framework() -> int | None:
    frame = sys._getframe().f_back
    while frame is not None:
        if read := _FRAMEWORKS.get(frame.f_globals.get("__name__", "")):
            variables = frame.f_locals
            owner = variables.get("self")
            # Before Python 3.13 this is a copy, which would keep the step's batch alive.
            if type(variables) is dict and sys.gettrace() is None and sys.getprofile() is None:
                variables.clear()
            with ignoring(AttributeError):
                return int(read(owner)) + 1
        frame = frame.f_back
    return None


def _from_state(optimizer: Any) -> int | None:
    optimizer = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer's own shard.
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    step = state.get("step", optimizer.param_groups[0].get("step"))
    # A fused optimizer keeps it on the device. We read it this once, unless that could do harm.
    on_device = getattr(getattr(step, "device", None), "type", "cpu")
    backend = current_backend()
    readable = on_device == "cpu" or (
        on_device == backend.device.lower() and not backend.unsafe_to_switch()
    )
    return int(step) if step is not None and readable else None
