"""What a stack is doing: which part of training, and whether it works or waits."""

import re
import sys
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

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
from stepscope.store.role_log import WorkState
from stepscope.store.samples import Frame, ThreadState
from stepscope.util.sync_lines import SYNCS

# Which part of training a stack is in.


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


# Whether a stack waits, and for whom.


_WAITS = {"threading", "queue", "selectors", "concurrent", "multiprocessing"}
_SERVERS = {"asyncio", "socketserver"}
_COMMUNICATES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")
_READERS = ("synchronize", "__format__", "__array__")
# Other parts of these packages wait for files and locks, as when they save or compile.
_USE_THE_DEVICE = (
    *(f"torch.{name}" for name in ("_ops", "_tensor", "accelerator", "amp", "autograd", "cuda")),
    *(f"torch.{name}" for name in ("functional", "nn", "optim")),
    "torch_npu.npu",
    "triton.runtime.jit",
)
_LAUNCHES = (
    "deepspeed.launcher",
    "multiprocessing.process",
    "subprocess",
    "torch.distributed.elastic",
    "torch.multiprocessing.spawn",
)


def is_a_wait(stack: Stack) -> bool:
    """Tells a wait for another thread or process."""
    return bool(stack) and package(stack[-1]) in _WAITS


def listens(stack: Stack) -> bool:
    """Tells the wait of a server between its requests."""
    accepts = bool(stack) and stack[-1].module == "socket" and method(stack[-1]) == "accept"
    return accepts or (is_a_wait(stack) and any(package(f) in _SERVERS for f in stack[-3:]))


def is_in_a_collective(stack: Stack, line: str = "") -> bool:
    """Tells whether a stack is inside a collective.

    `line` is the innermost line's text, since `work.wait()` has no frame of its own.
    """
    if not stack:
        return False
    awaits = ".wait(" in line and origin(stack[-1]) is not Origin.RUNTIME
    return awaits or stack[-1].module == "torch.distributed.distributed_c10d"


def may_wait_for_ranks(stack: Stack, line: str = "") -> bool:
    """Tells whether a stack is in a collective, or in backward or a parallel wrapper, which call
    them.
    """
    inner = next((f.module for f in reversed(stack) if package(f) != "threading"), "")
    writes = inner.startswith("torch.distributed.checkpoint")
    return is_in_a_collective(stack, line) or (inner.startswith(_COMMUNICATES) and not writes)


def may_wait_for_the_device(stack: Stack, line: str = "") -> bool:
    """Tells whether a stack may wait for the device.

    A collective on a device returns at once, and its rank waits where it next needs a result.
    """
    if not stack:
        return False
    is_users_sync = origin(stack[-1]) is not Origin.RUNTIME and bool(SYNCS.search(line))
    return is_users_sync or stack[-1].module.startswith(_USE_THE_DEVICE)


def reads_values(stack: Stack, line: str) -> bool:
    """Tells a stack that stands in a call which brings a tensor's values to the host."""
    if origin(stack[-1]) is Origin.RUNTIME:
        return package(stack[-1]).startswith("torch") and method(stack[-1]) in _READERS
    return bool(SYNCS.search(line))


def may_poll_the_device(stack: Stack, line: str) -> bool:
    """Tells whether a thread that sleeps by a timer may be polling the device.

    Python's own sleeps have that word on their line.
    """
    is_own = origin(stack[-1]) is Origin.USER or may_wait_for_the_device(stack, line)
    return is_own and "sleep" not in line


def waits_for_children(stack: Stack) -> bool:
    """Tells a launcher. A process that waits for its DataLoader's workers is none."""
    own = [index for index, frame in enumerate(stack) if not interface_name(frame)]
    below = stack[own[-1] + 1 :] if own else stack
    launches = any(frame.module.startswith(_LAUNCHES) for frame in below)
    return launches and activity(stack) is Activity.OTHER


def worker_depth(stack: Stack) -> int:
    """Counts the frames up to a DataLoader worker's loop, since a fork keeps its parent's."""
    loops = [
        index
        for index, frame in enumerate(stack)
        if frame.function == "_worker_loop" and package(frame) in ("torch", "torchdata", "")
    ]
    return loops[-1] + 1 if loops else 0


def in_the_worker(stack: Stack) -> Stack:
    return stack[worker_depth(stack) :]


def fetches(stack: Stack) -> bool:
    """Tells a DataLoader worker that is making a batch."""
    return any(
        frame.module == "torch.utils.data._utils.fetch" and "fetch" in method(frame)
        for frame in in_the_worker(stack)
    )


# Whether a thread waits for a person, or for something to do.


_READS_COMMANDS = re.compile(
    r"ipykernel\.kernelapp:.*start$|(IPython\.terminal\.\w+|code):.*interact$"
    r"|_pyrepl\.simple_interact:"
)
_TAKES_TASKS = re.compile(
    r"multiprocessing\.pool:worker$|(concurrent|joblib|loky)\..*:_process_worker$"
)
_RUN_A_CELL = {"do_execute", "run_cell", "run_code", "runcode"}
_DEBUGGERS = {"IPython", "bdb", "debugpy", "ipdb", "pdb", "pudb", "pydevd"}
_HALTS = {"do_wait_suspend", "interaction"}
_PROMPTS = re.compile(
    r"getpass:|click\.termui:(prompt|confirm|pause)|rich\.prompt:|ipykernel\..*_input_request$"
    r"|tkinter:.*mainloop$|matplotlib\..*start_main_loop$"
)
_CALLS_INPUT = re.compile(r"(?<![\w.])input\(")


def is_idle(stack: Stack) -> bool:
    """Tells a notebook between cells, a shell at its prompt, and a pool's worker with no task."""
    if len(stack) > 1 and package(stack[-1]) == "multiprocessing":
        for caller, called in pairwise(stack):
            if _TAKES_TASKS.match(f"{caller.module}:{caller.function}"):
                return called.module.endswith(".queues") and method(called) == "get"
    for frame in reversed(stack):
        if _READS_COMMANDS.match(f"{frame.module}:{frame.function}"):
            return True
        if origin(frame) is Origin.USER or method(frame) in _RUN_A_CELL:
            break
    return False


def is_in_a_debugger(stack: Stack) -> bool:
    return any(package(frame) in _DEBUGGERS and method(frame) in _HALTS for frame in stack)


def prompts(stack: Stack, line: str) -> bool:
    """Tells whether a stack waits for a person's input.

    `line` is the innermost line's text, since `input` has no frame of its own.
    """
    names = (f"{frame.module}:{frame.function}" for frame in stack)
    return bool(_CALLS_INPUT.search(line)) or any(map(_PROMPTS.match, names))


# Whether a thread of a job with several roles works, or waits for another process.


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


def doing(stack: Stack, state: int, line: str, *, polls: bool) -> WorkState:
    """Tells whether a thread works or waits.

    `line` is the innermost line's text, and `polls` says that it sleeps between two looks.
    """
    if not stack or polls:
        return WorkState.WAITING
    if activity(stack) in (*COMPUTE, Activity.LOADER) or any(map(is_a_layer, stack)):
        return WorkState.WORKING
    if wakes_as_it_waits(stack):
        return WorkState.WAITING
    if state in (ThreadState.PYTHON, ThreadState.NATIVE):
        return WorkState.WORKING
    own = max((n for n, frame in enumerate(stack) if origin(frame) is Origin.USER), default=-1)
    if any(frame.module.startswith(_CLIENTS) for frame in stack[own + 1 :]):
        return WorkState.CALLING
    receives = own == len(stack) - 1 and _RECEIVES.search(line)
    return (
        WorkState.WAITING
        if receives or package(stack[-1]) in _CARRY_MESSAGES
        else WorkState.WORKING
    )


def wakes_as_it_waits(stack: Stack) -> bool:
    return stack[-1].module.startswith(_SPIN)


def in_its_own_process(stack: Stack) -> Stack:
    """Strips the frames that a forked child keeps of its parent."""
    begins = (
        n
        for n, frame in enumerate(stack)
        if frame.module == "multiprocessing.process" and method(frame) == "_bootstrap"
    )
    return stack[max(begins, default=0) :]
