"""One window through `torch_npu.profiler`."""

import inspect
import json
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch_npu

from stepscope.backends import marks, ranges, user_profiler
from stepscope.backends.backend import Backend
from stepscope.backends.recorder import Choice, Export
from stepscope.base.threads import Worker
from stepscope.config.model import Config
from stepscope.errors import StepscopeError

_LONGEST_METADATA = 4096
_device_waiter: Worker | None = None


class AscendRecorder:
    def __init__(self, backend: Backend, choice: Choice, config: Config, staging: Path) -> None:
        self._backend = backend
        self._config = config
        self._staging = staging
        self._on_device = "NPU" in choice.activities
        self._light = config.detail == "light"
        self._activities = ("NPU",) if self._light and self._on_device else choice.activities
        self._warnings: list[str] = []
        self._hooks = ExitStack()
        self._profiler: Any = None
        self._step_range = 0
        self._owner = threading.get_ident()

    def prepare(self, first_step: int) -> None:
        global _device_waiter
        if _device_waiter is None or not _device_waiter.thread.is_alive():
            _device_waiter = Worker("stepscope-device")  # Python may refuse one at exit.
        api, config = torch_npu.profiler, self._config
        # To torch_npu the whole warm-up is one step, which `record` ends.
        warmup = min(config.warmup, 1)
        self._profiler = api.profile(
            activities=[getattr(api.ProfilerActivity, name) for name in self._activities],
            schedule=api.schedule(wait=0, warmup=warmup, active=config.active, repeat=1),
            # The analysis runs later, in a child process.
            on_trace_ready=api.tensorboard_trace_handler(str(self._staging), analyse_flag=False),
            experimental_config=self._experimental_config(),
            **config.switches,
        )
        if hasattr(self._profiler, "_set_step_num_offset_for_dynamic_prof"):
            self._profiler._set_step_num_offset_for_dynamic_prof(first_step - warmup)
        else:
            self._warnings.append(f"this torch_npu calls step {first_step} ProfilerStep#{warmup}")
        if warmup:
            with user_profiler.as_ours():
                self._profiler.start()

    def record(self, step: int) -> None:
        with user_profiler.as_ours():
            (self._profiler.step if self._config.warmup else self._profiler.start)()
        for key, value in self._config.metadata.items():
            if len(text := json.dumps(value)) > _LONGEST_METADATA:
                self._warnings.append(f"metadata {key!r} is too long for torch_npu")
            self._profiler.add_metadata_json(key, text)
        if self._light:
            ranges.mark_phases(self._hooks, _begin_range, torch_npu.npu.mstx.range_end)
        if "CPU" in self._activities:
            self._hooks.enter_context(marks.live(ranges.begin, ranges.end))
        else:
            self._hooks.enter_context(marks.live(_begin_range, torch_npu.npu.mstx.range_end))
        self._step_range = _begin_range(f"step {step}")

    def mark(self, step: int) -> None:
        self._end_step()
        with marks.between_steps(), user_profiler.as_ours():
            self._profiler.step()
        self._step_range = _begin_range(f"step {step}")

    def _end_step(self) -> None:
        if self._step_range:
            torch_npu.npu.mstx.range_end(self._step_range)
            self._step_range = 0

    def can_cut(self, wait_s: float) -> bool:
        """torch_npu stops only on its own thread, and first waits for the whole device.

        In mid-step, that never ends if a pipeline has posted a receive. So another thread tries.
        """
        if threading.get_ident() != self._owner or self._backend.unsafe_to_switch():
            return False
        if self._on_device and _device_waiter is not None:
            npu = torch_npu.npu
            try:
                _device_waiter.call(partial(npu.synchronize, npu.current_device()), wait_s)
            except StepscopeError:
                return False
        return True

    def leave_thread(self) -> None:
        pass

    def stop(self, *, between_steps: bool) -> None:
        self._hooks.close()
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        with user_profiler.as_ours():
            try:
                self._end_step()
                if profiler.current_action == torch_npu.profiler.ProfilerAction.RECORD_AND_SAVE:
                    profiler.step()  # Ends the schedule; a stop before that draws a warning.
            finally:
                profiler.stop()

    def forget(self) -> None:
        self._hooks.close()
        if self._profiler is not None:
            self._profiler.stopped = True  # Or its __del__ would stop the parent's device.

    def export(self, *, keep: bool) -> Export | None:
        if not keep:
            return None
        # torch_npu prints its errors and carries on, so we judge by what it left.
        result = next(self._staging.glob("*_ascend_pt"), None)
        if result is None or not any(result.glob("profiler_info*.json")):
            raise StepscopeError("torch_npu wrote no result; see its messages in the job's output")
        if self._on_device and not any(result.glob("PROF_*/device_*")):
            self._warnings.append("the result has no device events; is another profiler attached?")
        return Export(result, self._warnings)

    def bytes_to_close(self, recorded_bytes: int) -> int:
        return recorded_bytes

    def _experimental_config(self) -> Any:
        """Passes only what the installed torch_npu takes, and notes the rest."""
        api, asked = torch_npu.profiler, self._config.experimental_config
        known = inspect.signature(api._ExperimentalConfig).parameters
        options = asked.model_dump(mode="json")
        if self._light:
            options["mstx"] = True
        if "mstx" not in known:
            options["msprof_tx"] |= options.pop("mstx")  # Its earlier name.
        dropped = [name for name in asked.changed() if name in options and name not in known]
        for name, names in (("profiler_level", api.ProfilerLevel), ("aic_metrics", api.AiCMetrics)):
            if hasattr(names, options[name]):
                options[name] = getattr(names, options[name])
            else:
                dropped.append(f"{name} {options.pop(name)}")
        if len(options["export_type"]) == 1:
            options["export_type"] = options["export_type"][0]  # Early versions take no list.
        if dropped:
            self._warnings.append(f"this torch_npu does not take {', '.join(dropped)}")
        return api._ExperimentalConfig(**{k: v for k, v in options.items() if k in known})


def _begin_range(name: str) -> int:
    return int(torch_npu.npu.mstx.range_start(name, torch_npu.npu.current_stream()) or 0)
