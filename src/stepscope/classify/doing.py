"""Whether a thread of a job with several roles works, or waits for another process."""

import re

from stepscope.classify.activities import COMPUTE, Activity, activity
from stepscope.classify.frames import Origin, Stack, is_a_layer, method, origin, package
from stepscope.store.role_log import Doing
from stepscope.store.samples import State

_CARRY_MESSAGES = {
    *("asyncio", "concurrent", "grpc", "multiprocessing", "queue", "ray", "selectors", "socket"),
    *("socketserver", "ssl", "threading", "uvloop", "zmq"),
}
_CLIENTS = ("http.client", "httpcore", "subprocess", "urllib", "xmlrpc.client")
# These may spin as they wait, or wake all the time to look for signals.
_SPIN = (
    "grpc",
    "ray._private.worker",
    "torch.distributed.distributed_c10d",
    "vllm.distributed.device_communicators.shm_",
)
# Calls into C, which leave no frame of their own.
_RECEIVES = re.compile(
    r"\.(accept|acquire|get|join|poll|read|readline|recv\w*|select|wait)\(|\bstdin\b|\binput\("
)


def doing(stack: Stack, state: int, line: str, *, polls: bool) -> Doing:
    """`line` is the innermost line's text, and `polls` says that it sleeps between two looks."""
    if not stack or polls:
        return Doing.WAITING
    if activity(stack) in (*COMPUTE, Activity.LOADER) or any(map(is_a_layer, stack)):
        return Doing.WORKING
    if wakes_as_it_waits(stack):
        return Doing.WAITING
    if state in (State.PYTHON, State.NATIVE):
        return Doing.WORKING
    own = max((n for n, frame in enumerate(stack) if origin(frame) is Origin.USER), default=-1)
    if any(frame.module.startswith(_CLIENTS) for frame in stack[own + 1 :]):
        return Doing.CALLING
    receives = own == len(stack) - 1 and _RECEIVES.search(line)
    return Doing.WAITING if receives or package(stack[-1]) in _CARRY_MESSAGES else Doing.WORKING


def wakes_as_it_waits(stack: Stack) -> bool:
    return stack[-1].module.startswith(_SPIN)


def in_its_own_process(stack: Stack) -> Stack:
    """A forked child keeps its parent's frames."""
    begins = (
        n
        for n, frame in enumerate(stack)
        if frame.module == "multiprocessing.process" and method(frame) == "_bootstrap"
    )
    return stack[max(begins, default=0) :]
