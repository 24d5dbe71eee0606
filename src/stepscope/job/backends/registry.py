"""The back ends, and the one that this job is on."""

import sys
from importlib.util import find_spec

from stepscope.job.backends.ascend import AscendBackend
from stepscope.job.backends.backend import Backend
from stepscope.job.backends.kineto import AcceleratorBackend, CpuBackend, CudaBackend

CPU = CpuBackend()
# A job gets the first that it has initialised. torch_npu can pose as CUDA, so it comes before it.
ACCELERATORS: list[Backend] = [
    AscendBackend(),
    CudaBackend(),
    AcceleratorBackend(),
]


def current_backend() -> Backend:
    for backend in ACCELERATORS:
        if backend.in_use():
            return backend
    return CPU


def best_available() -> Backend:
    return next((backend for backend in ACCELERATORS if backend.available()), CPU)


def accelerator_possible() -> bool:
    """Tells whether this process can ever come to use an accelerator."""
    if "torch" not in sys.modules:
        return find_spec("torch") is not None
    return any(backend.installed() or backend.in_use() for backend in ACCELERATORS)
