"""Whether a stack waits, and for whom."""

from stepscope.base.sync_lines import SYNCS
from stepscope.classify.activities import Activity, activity
from stepscope.classify.frames import Origin, Stack, interface_name, method, origin, package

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
    """`line` is the innermost line's text, since `work.wait()` has no frame of its own."""
    if not stack:
        return False
    awaits = ".wait(" in line and origin(stack[-1]) is not Origin.RUNTIME
    return awaits or stack[-1].module == "torch.distributed.distributed_c10d"


def may_wait_for_ranks(stack: Stack, line: str = "") -> bool:
    """Also counts backward and torch's parallel wrappers, which call collectives in C++."""
    inner = next((f.module for f in reversed(stack) if package(f) != "threading"), "")
    writes = inner.startswith("torch.distributed.checkpoint")
    return is_in_a_collective(stack, line) or (inner.startswith(_COMMUNICATES) and not writes)


def may_wait_for_the_device(stack: Stack, line: str = "") -> bool:
    """A collective on a device returns at once, and its rank waits where it next needs a result."""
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
    """For a thread that sleeps by a timer. Python's own sleeps have that word on their line."""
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
