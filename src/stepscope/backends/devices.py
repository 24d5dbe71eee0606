"""The accelerator that the job uses. Nothing here imports torch or initialises a device."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from time import monotonic, sleep
from typing import Any, Literal

from stepscope.boot.signal_errors import ignoring

Accelerator = Literal["CUDA", "NPU"]
_MODULES: dict[Accelerator, str] = {"NPU": "torch_npu.npu", "CUDA": "torch.cuda"}


def accelerator_in_use() -> Accelerator | None:
    for name, module in _MODULES.items():
        initialised = getattr(sys.modules.get(module), "is_initialized", None)
        if initialised is not None and initialised():
            return name
    return None


def accelerator_possible() -> bool:
    """False only where this process can never come to use one."""
    torch = sys.modules.get("torch")
    if torch is None:
        return find_spec("torch") is not None
    built_for_gpu = torch.version.cuda or torch.version.hip
    in_sight = "torch_npu" in sys.modules or find_spec("torch_npu")
    return bool(built_for_gpu or in_sight or accelerator_in_use())


def device_module() -> Any:
    """`torch.cuda` or `torch_npu.npu`, or None on the CPU."""
    name = accelerator_in_use()
    return None if name is None else sys.modules[_MODULES[name]]


def memory_gauge() -> Callable[[], int | None]:
    """Reads the allocator's own count for this thread's device, from any thread, with no sync."""
    module = device_module()
    if module is None:
        return lambda: None
    index = module.current_device()

    def allocated() -> int | None:
        with ignoring(AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
            return int(
                module.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]["current"]
            )
        return None

    return allocated


def cuda_devices_in_use() -> list[int]:
    """The current device may be one that the job never touched, and using it would claim it."""
    torch = sys.modules["torch"]
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def synchronize() -> None:
    name = accelerator_in_use()
    if name == "CUDA":
        for index in cuda_devices_in_use():
            sys.modules["torch.cuda"].synchronize(index)
    elif name == "NPU":
        device_module().synchronize()


def wait_for_streams(limit_s: float) -> bool:
    """Whether this thread's CUDA streams finish their work in time.

    To synchronise would wait for every stream, and so for ever on a receive that a pipeline has
    posted ahead.
    """
    cuda, deadline = sys.modules["torch.cuda"], monotonic() + limit_s
    for stream in map(cuda.current_stream, cuda_devices_in_use()):
        while not stream.query():
            if monotonic() > deadline:
                return False
            sleep(0.0002)
    return True


def inside_backward() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._current_graph_task_id() != -1


def capturing_a_graph() -> bool:
    capturing = getattr(device_module(), "is_current_stream_capturing", None)
    return capturing is not None and bool(capturing())


def unsafe_to_switch() -> bool:
    """Whether starting or stopping a profiler on this thread, right now, could harm the job.

    Autograd restores the thread's profiler state after each node, and a device synchronisation
    ruins a graph that is being captured.
    """
    return inside_backward() or capturing_a_graph()
