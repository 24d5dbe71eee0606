"""CUDA, and ROCm, which torch presents as CUDA."""

import os
import sys

from stepscope.backends.kineto.backend import KinetoBackend
from stepscope.base import graph_capture
from stepscope.base.signal_errors import ignoring


class CudaBackend(KinetoBackend):
    device = "CUDA"
    runtime_name = "torch.cuda"
    why_no_device_events = (
        "CUPTI may be missing, lack permission, or be held by another tool such as Nsight or DCGM"
    )
    after_a_window = (
        "CUPTI stays attached unless the job is launched with TEARDOWN_CUPTI=1, which is unsafe "
        "with CUDA graphs before CUDA 12.6"
    )

    _has_held_tensors = _has_recorded = False

    def in_use(self) -> bool:
        """From torch 2.13 an optimizer initialises CUDA even in a job that stays on the CPU."""
        if not super().in_use():
            return False
        if not self._has_held_tensors:
            self._has_held_tensors = any(map(self._has_allocated, self.devices_in_use()))
        return self._has_held_tensors

    def _has_allocated(self, index: int) -> bool:
        """An allocator that keeps no statistics is taken to have done so."""
        with ignoring(AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
            stats = self.runtime.memory_stats_as_nested_dict(index)
            return bool(stats["reserved_bytes"]["all"]["peak"])
        return True

    def installed(self) -> bool:
        version = sys.modules["torch"].version
        return bool(version.cuda or version.hip)

    def devices_in_use(self) -> list[int]:
        """The current device may be one that the job never touched, and using it would claim it."""
        has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
        return [index for index in range(self.runtime.device_count()) if has_context(index)]

    def address(self) -> str | None:
        """NVML's numbers ignore CUDA_VISIBLE_DEVICES."""
        with ignoring(Exception):
            uuid = str(self.runtime.get_device_properties(self.runtime.current_device()).uuid)
            return (
                None
                if sys.modules["torch"].version.hip
                else f"nvml GPU-{uuid.removeprefix('GPU-')}"
            )
        return None

    def synchronize(self) -> None:
        for index in self.devices_in_use():
            self.runtime.synchronize(index)

    def why_no_device_recording(self) -> str | None:
        is_too_late = graph_capture.has_happened and not self._has_recorded
        if is_too_late and _cuda_version() < (12, 0):
            return "before CUDA 12, to start CUPTI after a graph was captured crashes the job"
        return None

    def before_recording(self) -> None:
        """Before CUDA 12.6, CUPTI's teardown crashes CUDA graphs. As torch does."""
        self._has_recorded = True
        inductor = sys.modules.get("torch._inductor.config")
        if inductor is not None and inductor.triton.cudagraphs and _cuda_version() < (12, 6):
            os.environ.update(DISABLE_CUPTI_LAZY_REINIT="1", TEARDOWN_CUPTI="0")


def _cuda_version() -> tuple[int, ...]:
    """ROCm has none, and none of these faults."""
    release = sys.modules["torch"].version.cuda or "99.0"
    return tuple(int(part) for part in release.split(".")[:2])
