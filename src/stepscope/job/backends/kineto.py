"""The devices that Kineto records: the CPU, CUDA and any other accelerator of torch's."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from stepscope.config.model import Choice
from stepscope.job.backends import device_access
from stepscope.job.backends.backend import Backend, Recorder
from stepscope.job.native import gate_trust, proved
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import sleep

if TYPE_CHECKING:
    from stepscope.config.model import Config


CLOSE_SETTING = "STEPSCOPE_CLOSE"
_BY_THE_CLOCK = "clock"
_NO_OPERATORS = "only steps, phases and stack samples are recorded"


class KinetoBackend(Backend):
    """What the devices that Kineto records have in common."""

    why_no_device_events = "This build of torch may be unable to trace the device"

    def choose(self, config: Config) -> Choice:
        activities, notes = self._activities(config)
        if ignored := ", ".join(config.changed_ascend_options):
            notes.append(f"this job uses no NPU, so these options are ignored: {ignored}")
        if activities != ("CPU",) and (why := self.why_no_device_recording()):
            activities = ("CPU",)
            notes.append(f"recording only the CPU: {why}")
        path, reason = self._close_path(config, on_device=activities != ("CPU",))
        if path == "stock" and (why := gate_trust.why_not()):
            reason = f"{why}. Without it, torch's profiler can crash a job"
            return Choice(_BY_THE_CLOCK, ("CPU",), path, reason)
        return Choice("kineto", activities, path, reason, tuple(notes))

    def recorder(self, choice: Choice, config: Config, staging: Path) -> Recorder:
        from stepscope.job.backends.clock_recorder import ClockRecorder
        from stepscope.job.backends.kineto_recorder import KinetoRecorder

        if choice.profiler == _BY_THE_CLOCK:
            return ClockRecorder(staging, f"{_NO_OPERATORS}: {choice.close_reason}")
        return KinetoRecorder(self, choice, config, staging)

    def why_no_device_recording(self) -> str | None:
        return None

    def before_recording(self) -> None:
        """Runs on the training thread, before a window that records the device."""

    def wait_for_streams(self, limit_s: float) -> bool:
        """Whether this thread's streams finish their work in time.

        To synchronise would wait for every stream, and so for ever on a receive that a pipeline
        has posted ahead.
        """
        deadline = monotonic() + limit_s
        for stream in map(self.runtime.current_stream, self.devices_in_use()):
            while not stream.query():
                if monotonic() > deadline:
                    return False
                sleep(0.0002)
        return True

    def _close_path(
        self, config: Config, *, on_device: bool
    ) -> tuple[Literal["fast", "stock"], str]:
        from stepscope.job.native import fast_close

        setting, source = str(config.close), '"close"'
        if setting == "auto":
            setting, source = os.environ.get(CLOSE_SETTING, "").strip().lower(), CLOSE_SETTING
        if setting == "stock":
            return "stock", f"{source} asks for it"
        if setting not in ("", "auto", "fast"):
            return "stock", f"{source} is {setting!r}, expected auto, fast or stock"
        if unavailable := fast_close.why_unavailable():
            return "stock", unavailable
        if setting == "fast":
            return "fast", f"{source} asks for it"
        if unproved := proved.why_no_fast_close(with_stacks=config.switches["with_stack"]):
            return "stock", f"the fast close {unproved}"
        if on_device:
            return "stock", f"the fast close has not been proved on {self.device}"
        return "fast", "proved on this torch version and device"


class CpuBackend(KinetoBackend):
    """A job that has initialised no accelerator."""

    device = "CPU"


class CudaBackend(KinetoBackend):
    """CUDA, and ROCm, which torch presents as CUDA."""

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
        """Tells whether the job uses CUDA.

        From torch 2.13 an optimizer initialises CUDA even in a job that stays on the CPU.
        """
        if not super().in_use():
            return False
        if not self._has_held_tensors:
            self._has_held_tensors = any(map(self._has_allocated, self.devices_in_use()))
        return self._has_held_tensors

    def _has_allocated(self, index: int) -> bool:
        # An allocator that keeps no statistics is taken to have done so.
        with ignoring(AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
            stats = self.runtime.memory_stats_as_nested_dict(index)
            return bool(stats["reserved_bytes"]["all"]["peak"])
        return True

    def installed(self) -> bool:
        version = sys.modules["torch"].version
        return bool(version.cuda or version.hip)

    def devices_in_use(self) -> list[int]:
        """Lists the devices that have a context.

        The current device may be one that the job never touched, and using it would claim it.
        """
        has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
        return [index for index in range(self.runtime.device_count()) if has_context(index)]

    def address(self) -> str | None:
        """Names the device for the driver's library. NVML's numbers ignore CUDA_VISIBLE_DEVICES."""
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
        is_too_late = device_access.graph_was_captured and not self._has_recorded
        if is_too_late and _cuda_version() < (12, 0):
            return "before CUDA 12, to start CUPTI after a graph was captured crashes the job"
        return None

    def before_recording(self) -> None:
        """Keeps CUPTI from its teardown, as torch does, since before CUDA 12.6 that
        crashes CUDA graphs.
        """
        self._has_recorded = True
        inductor = sys.modules.get("torch._inductor.config")
        if inductor is not None and inductor.triton.cudagraphs and _cuda_version() < (12, 6):
            os.environ.update(DISABLE_CUPTI_LAZY_REINIT="1", TEARDOWN_CUPTI="0")


def _cuda_version() -> tuple[int, ...]:
    # ROCm has none, and none of these faults.
    release = sys.modules["torch"].version.cuda or "99.0"
    return tuple(int(part) for part in release.split(".")[:2])


# These have back ends of their own, or are no accelerator.
_NOT_OURS = ("cpu", "cuda", "npu", "privateuseone")


class AcceleratorBackend(KinetoBackend):
    """Any other accelerator that torch was built for or extended with, such as XPU."""

    _runtime: Any = None

    @property
    def device(self) -> str:  # type: ignore[override]
        """Returns the name that `torch.accelerator` goes by. To ask initialises nothing."""
        native, kind = getattr(sys.modules.get("torch"), "_C", None), "cpu"
        with ignoring(AttributeError, RuntimeError):  # An extension may have no C++ hooks.
            kind = native._get_privateuse1_backend_name()  # type: ignore[union-attr]
            kind = native._get_accelerator(False).type  # type: ignore[union-attr]
        return "" if kind in _NOT_OURS else kind.upper()

    @property
    def runtime(self) -> Any:
        """Returns torch's module for the device.

        It is kept once it is found, since the watch asks several times in each step.
        """
        if self._runtime is None and (device := self.device):
            self._runtime = getattr(sys.modules["torch"], device.lower(), None)
        return self._runtime

    def in_use(self) -> bool:
        """Tells whether the job uses the device.

        An extension that does not tell was imported in order to be used.
        """
        runtime = self.runtime
        return runtime is not None and bool(getattr(runtime, "is_initialized", self.available)())
