"""One window through `torch_npu.profiler`."""

import functools
import inspect
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from sys import getprofile
from typing import Any

import torch_npu

from stepscope.config.model import Choice, Config
from stepscope.errors import StepscopeError
from stepscope.job.backends import (
    ascend_results,
    device_access,
    marks,
    profile_hook,
    ranges,
    user_profiler,
)
from stepscope.job.backends.backend import Backend, Export
from stepscope.job.backends.ranges import mark_modules
from stepscope.job.native import python_tracer
from stepscope.job.patching import around, patch
from stepscope.util.guard import guarded
from stepscope.util.unpatched import get_ident

_LONGEST_METADATA = 4096
_STREAM_FIELDS = ("stream_id", "device_index", "device_type")
# With either, torch_npu's profiler does nothing.
_MSPROF_VARIABLES = ("PROFILER_SAMPLECONFIG", "PROFILING_MODE")
_CANN_HAS_FAILED = "CANN's profiler recorded nothing, and only its plog tells why"


class AscendRecorder:
    any_thread_can_cut = False

    def __init__(self, backend: Backend, choice: Choice, config: Config, staging: Path) -> None:
        self._backend = backend
        self._config = config
        self._staging = self._recording_folder = staging
        self._output_folder = ascend_results.OutputFolder()
        self._on_device = "NPU" in choice.activities
        self._light = config.detail == "light"
        self._activities = ("NPU",) if self._light and self._on_device else choice.activities
        self._warnings: list[str] = []
        self._hooks, self._until_stopped, self._ranges = ExitStack(), ExitStack(), _Ranges()
        self._profiler: Any = None
        self._step_range = self._last_step_num = 0
        self._is_stopped = False
        self._owner = get_ident()
        device_access.prepare_device_wait()

    def prepare(self, first_step: int) -> None:
        for name in filter(os.environ.get, _MSPROF_VARIABLES):
            raise StepscopeError(f"{name} is set, so msprof has the profiler. Launch without it")
        api, config = torch_npu.profiler, self._config
        if self._backend.python_tracing(config):
            guard_the_tracer(self._backend, self._until_stopped)
        if not ascend_results.is_plain(self._staging):
            self._recording_folder = ascend_results.plain_folder(self._staging)
        with self._as_ours():
            # The analysis runs later, in a child process.
            handler = api.tensorboard_trace_handler(str(self._recording_folder), analyse_flag=False)
        if handler is None:
            raise StepscopeError(f"torch_npu refuses the folder {self._recording_folder}")
        # To torch_npu the whole warm-up is one step, which `record` ends.
        warmup = min(config.warmup, 1)
        # A release that takes no offset for its steps' names is told that it has skipped so many.
        takes_offset = hasattr(api.profile, "_set_step_num_offset_for_dynamic_prof")
        skipped = 0 if takes_offset else max(first_step - warmup, 0)
        schedule = api.schedule(
            wait=0, warmup=warmup, active=config.most_steps, repeat=1, skip_first=skipped
        )
        self._last_step_num = skipped + warmup + config.most_steps - 1
        self._profiler = api.profile(
            activities=[getattr(api.ProfilerActivity, name) for name in self._activities],
            schedule=schedule,
            on_trace_ready=handler,
            experimental_config=self._experimental_config(),
            **config.switches,
        )
        if takes_offset:
            self._profiler._set_step_num_offset_for_dynamic_prof(first_step - warmup)
        else:
            self._profiler.step_num, self._profiler.current_action = skipped, schedule(skipped)
        if warmup:
            with self._as_ours():
                _call(self._profiler, "start")

    @contextmanager
    def _as_ours(self) -> Iterator[None]:
        with user_profiler.as_ours(), self._output_folder.as_ours():
            yield

    def record(self, step: int) -> None:
        with self._as_ours():
            _call(self._profiler, "step" if self._config.warmup else "start")
        for key, value in self._config.metadata.items():
            if len(text := json.dumps(value)) > _LONGEST_METADATA:
                self._warnings.append(f"metadata {key!r} is too long for torch_npu")
            self._profiler.add_metadata_json(key, text)
        if self._light:
            ranges.mark_phases(self._hooks, self._ranges.begin, self._ranges.end)
        if "CPU" in self._activities:
            self._hooks.enter_context(marks.live(ranges.begin, ranges.end))
            if not self._light and not self._backend.python_tracing(self._config):
                mark_modules(self._hooks)
        else:
            self._hooks.enter_context(marks.live(self._ranges.begin, self._ranges.end))
            ranges.repeat_as_marks(self._hooks)
        self._step_range = self._ranges.begin(f"step {step}")

    def mark(self, step: int) -> None:
        self._end_step()
        with marks.between_steps(), self._as_ours():
            _call(self._profiler, "step")
        self._step_range = self._ranges.begin(f"step {step}")

    def _end_step(self) -> None:
        if self._step_range:
            self._ranges.end(self._step_range)
            self._step_range = 0

    def can_cut(self, wait_s: float) -> bool:
        """Tells whether the window can stop now.

        torch_npu stops only on its own thread, and first waits for the whole device.
        """
        if get_ident() != self._owner or self._backend.unsafe_to_switch():
            return False
        if not self._on_device or self._is_stopped:
            return True
        with guarded(self._device_has_failed):
            return device_access.device_finishes(torch_npu.npu, wait_s)
        return True

    def _device_has_failed(self, why: str) -> None:
        # torch_npu would meet the same error in its own wait, and leave the profiler running.
        self._warnings.append(f"the device has failed: {why}")
        if self._profiler is not None:
            self._profiler.prof_if.activities -= {torch_npu.profiler.ProfilerActivity.NPU}

    def leave_thread(self) -> None:
        pass

    def stop(self, *, between_steps: bool) -> None:
        self._hooks.close()
        profiler, self._profiler, self._is_stopped = self._profiler, None, True
        actions = torch_npu.profiler.ProfilerAction
        with self._until_stopped, self._as_ours():
            if profiler is None:
                return
            try:
                self._end_step()
                if profiler.current_action == actions.WARMUP:
                    _call(profiler, "step")  # Only a start and a stop undo a warm-up.
                if profiler.current_action == actions.RECORD:
                    profiler.step_num = self._last_step_num
                    profiler.current_action = actions.RECORD_AND_SAVE
                if profiler.current_action == actions.RECORD_AND_SAVE:
                    _call(profiler, "step")  # It ends the schedule, and so draws no warning.
            finally:
                profiler.stop()

    def forget(self) -> None:
        self._hooks.close()
        self._until_stopped.close()
        if self._profiler is not None:
            self._profiler.stopped = True  # Or its __del__ would stop the parent's device.

    def export(self, *, keep: bool) -> Export | None:
        device_access.release_device_wait()
        if (folder := self._recording_folder) != self._staging:
            try:
                for path in folder.iterdir() if keep else ():
                    shutil.move(path, self._staging)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        if not keep:
            return None
        # torch_npu prints its errors and carries on, so we judge by what it left.
        result = next(self._staging.glob("*_ascend_pt"), None)
        if result is None or not any(result.glob("profiler_info*.json")):
            raise StepscopeError("torch_npu wrote no result; see its messages in the job's output")
        flaw = None
        if self._on_device and not any(result.glob("PROF_*/device_*")):
            if "CPU" not in self._activities:
                raise StepscopeError(_CANN_HAS_FAILED)
            self._warnings.append(_CANN_HAS_FAILED)
            flaw = "no device events"
        return Export(result, self._warnings, list(self._staging.glob("*_ascend_pt_op_args")), flaw)

    def bytes_to_close(self, recorded_bytes: int) -> int:
        return recorded_bytes

    def _experimental_config(self) -> Any:
        """Passes only what the installed torch_npu takes, and notes the rest."""
        api, changed = torch_npu.profiler, self._config.changed_ascend_options
        known = inspect.signature(api._ExperimentalConfig).parameters
        options = dict(self._config.experimental_config)
        if self._light:
            options["mstx"] = True
            if options["mstx_domain_include"]:  # The marks of steps and phases are in this one.
                options["mstx_domain_include"] = [*{*options["mstx_domain_include"], "default"}]
        if "mstx" not in known:
            options["msprof_tx"] |= options.pop("mstx")  # Its earlier name.
        dropped = [name for name in changed if name in options and name not in known]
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


def guard_the_tracer(backend: Backend, undo: ExitStack) -> None:
    """Wraps the two calls in which torch_npu starts and stops its Python tracer, until `undo`."""
    owner = get_ident()
    started: list[tuple[python_tracer.CallFilter, object]] = []

    def start(original: Callable[..., None], *arguments: Any) -> None:
        call_filter = python_tracer.CallFilter(needed=True)
        # The job's own profiler comes here too, if ours could not be stopped for it.
        is_ours = not started and get_ident() == owner
        original(*arguments)
        if is_ours:
            call_filter.insert()
            started.append((call_filter, getprofile()))

    def stop(original: Callable[[], None]) -> None:
        # Before Python 3.12, the stop drops its reference to the hook's argument without the GIL.
        # If that were the last one, it would free the object while another thread allocates.
        arguments = getprofile(), *(argument for _, argument in started)
        profile_hook.remove_torchs_tracer(only_here=get_ident() == owner)
        while started:
            started.pop()[0].remove()
        original()
        del arguments

    if library := backend.tracer_to_confine():
        python_tracer.keep_to_one_thread(undo, library)
    python_tracer.hash_tensors_in_c(undo)
    calls = torch_npu.profiler.profiler_interface
    patch(undo, calls, "_start_profiler", around(start))
    patch(undo, calls, "_stop_profiler", around(stop))


class _Ranges:
    """Begins the mstx ranges of one window.

    Older releases of torch_npu read the stream's address for each, which waits until their queue
    of launches is empty. So each stream is asked only once.
    """

    def __init__(self) -> None:
        class Stream(torch_npu.npu.Stream):  # type: ignore[misc]
            @functools.cached_property
            def npu_stream(self) -> int:
                return int(super().npu_stream)

        self._stream = functools.cache(Stream)

    def begin(self, name: str) -> int:
        """Opens a range, with no stream while a graph is captured, or it would become a part of
        that.
        """
        npu, stream = torch_npu.npu, None
        if not getattr(npu, "is_current_stream_capturing", bool)():
            current = npu.current_stream()
            stream = self._stream(**{field: getattr(current, field) for field in _STREAM_FIELDS})
        return _mstx("range_start", name, stream)

    def end(self, number: int) -> None:
        _mstx("range_end", number)


def _call(profiler: Any, name: str) -> None:
    """Leaves out torch_npu's wrapper, which would log an error and go on."""
    inspect.unwrap(getattr(type(profiler), name))(profiler)


def _mstx(name: str, *arguments: Any) -> int:
    """Leaves out torch_npu's wrapper, which would swallow the error of the job's failed launch."""
    with guarded(lambda why: None):
        return int(inspect.unwrap(getattr(torch_npu.npu.mstx, name))(*arguments) or 0)
    return 0
