"""Which part of training a stack is in."""

import re
import sys
from enum import Enum, auto
from functools import lru_cache

from stepscope.classify.frames import (
    NOT_A_MODEL,
    Origin,
    Stack,
    interface_name,
    is_a_layer,
    method,
    origin,
    package,
)
from stepscope.store.samples import Frame


class Activity(Enum):
    MODEL = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    COMMUNICATION = auto()
    LOADER = auto()
    COMPILATION = auto()
    ANOMALY_DETECTION = auto()
    PROFILER = auto()
    # The rest is not told by the stack alone.
    GARBAGE_COLLECTION = auto()
    WAITING_FOR_GIL = auto()
    WAITING_FOR_REQUESTS = auto()
    WAITING_FOR_THE_DEVICE = auto()
    WAITING_FOR_ROLES = auto()
    WAITING_FOR_A_CORE = auto()
    OTHER = auto()

    @property
    def phase(self) -> str:
        """Names it as the tables of a report do."""
        return _PHASES.get(self, "other")


COMPUTE = (Activity.MODEL, Activity.BACKWARD, Activity.OPTIMIZER)
_PHASES = {
    Activity.LOADER: "data_loading",
    Activity.MODEL: "forward",
    Activity.BACKWARD: "backward",
    Activity.OPTIMIZER: "optimizer",
    Activity.COMMUNICATION: "communication",
    Activity.GARBAGE_COLLECTION: "garbage_collection",
}
# These are matched against interface names. The innermost counts, unless an outer one is final.
_MARKS = {
    Activity.PROFILER: r"stepscope\.capture",
    Activity.ANOMALY_DETECTION: r"torch\.fx\.traceback:format_stack",
    Activity.COMPILATION: r"torch\._dynamo\.convert_frame|torch\._inductor\.compile_fx",
    Activity.LOADER: r"torch\.utils\.data\.(dataloader|_utils)|torchdata\.",
    Activity.BACKWARD: r"torch\.autograd(\.graph)?:(backward|grad|_engine_run_backward)$"
    r"|stepscope\..*_run_backward$|megatron\..*:custom_backward$",
    Activity.COMMUNICATION: r"torch\.distributed\.distributed_c10d",
    # A scheduler wraps the optimizer's step only to count it.
    Activity.OPTIMIZER: r"torch\.optim\.(?!lr_scheduler:.*wrapper$)|torch\.nn\.utils\.clip_grad"
    r"|torch\..*grad_scaler|torch\..*zero_grad$",
    Activity.MODEL: r"torch\.nn\.modules\.module:.*_call_impl$|torch\._functorch\._aot"
    r"|torch\._inductor|torch\.autograd\.function:(Function\.)?apply$|.*[.:]forward$"
    r"|torch\.nn\.functional:(\w+_loss|\w*cross_entropy\w*|kl_div)$",
}
_FINAL = (Activity.PROFILER, Activity.ANOMALY_DETECTION, Activity.COMPILATION)
# An algorithm of torch's calls nothing of the user's but the closure.
_CALLS_A_CLOSURE = re.compile(r"torch\.optim\.(?!optimizer|lr_scheduler|swa_utils)\w+:")
_RECOMPUTES = re.compile(r"torch\.utils\.checkpoint:.*(recompute_fn|unpack_hook|backward)$")
_CALLS_HOOKS = re.compile(
    r"torch\.nn\.modules\.module:.*inner$|torch\.autograd(\.graph)?:\w*backward$|torch\.utils\.hooks:"
    r"|torch\.optim\.optimizer:.*wrapper$"
)


@lru_cache(1 << 14)
def activity(stack: Stack) -> Activity:
    found, in_an_algorithm, in_a_layer = Activity.OTHER, False, False
    for frame in stack:
        mark, name = _mark(frame), interface_name(frame)
        if frame.function == "<module>" and package(frame) == "torch":
            break  # To import the compiler is not to compile.
        if mark in _FINAL:
            return mark
        if found is Activity.LOADER:
            continue
        if NOT_A_MODEL.match(frame.module) and not in_a_layer:
            return Activity.OTHER
        is_a_closure = in_an_algorithm and origin(frame) is not Origin.RUNTIME
        if found is Activity.OPTIMIZER and (is_a_closure or "closure" in name.lower()):
            found, in_an_algorithm = Activity.OTHER, False
        elif mark is not None and (found, mark) != (Activity.BACKWARD, Activity.MODEL):
            found = mark
        in_an_algorithm |= bool(_CALLS_A_CLOSURE.match(name))
        in_a_layer |= found in COMPUTE and is_a_layer(frame)
    return found


@lru_cache(1 << 16)
def _mark(frame: Frame) -> Activity | None:
    if package(frame) in sys.stdlib_module_names:
        return None  # Such as the `forward` of fractions.
    name = interface_name(frame)
    return next((each for each, pattern in _MARKS.items() if re.match(pattern, name)), None)


@lru_cache(1 << 14)
def outside_the_model(stack: Stack) -> Stack:
    """Cuts the stack before its call of the model, of backward or of the optimizer."""
    depth = len(stack)
    while depth and activity(stack[:depth]) in COMPUTE:
        depth -= 1
    return stack[:depth]


def recomputes(stack: Stack) -> bool:
    """Tells a forward pass that activation checkpointing runs again, within backward."""
    for frame in reversed(stack):
        if _RECOMPUTES.match(interface_name(frame)):
            return True
        if _mark(frame) is Activity.BACKWARD:
            break
    return False


def hook_depth(stack: Stack) -> int | None:
    """Finds where a hook of the user's begins, which torch has called."""
    for index in range(len(stack) - 1, 0, -1):
        caller, frame = stack[index - 1 : index + 1]
        if is_a_layer(frame) or method(frame) in ("backward", "step"):
            return None
        if _CALLS_HOOKS.match(interface_name(caller)) and origin(frame) is Origin.USER:
            return index
    return None
