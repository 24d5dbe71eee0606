"""CPU and CUDA, through the profiler that lies under `torch.profiler`."""

import inspect
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from stepscope.backends import (
    close_thread,
    devices,
    kineto_file,
    marks,
    native,
    profiler_state,
    python_hook,
    ranges,
    rivals,
    tracer_signals,
)
from stepscope.backends.protocol import Choice, Export
from stepscope.boot import kineto_daemon
from stepscope.config.model import Config
from stepscope.errors import StepscopeError

_autograd = torch._C._autograd
_profiler = torch._C._profiler

_DEVICE_WAIT_S = 10.0
# What the stop and the export take: for each range, and for each byte that recording took.
_BYTES_FOR_A_RANGE = 4000
_CLOSE_FACTOR = 10


def _profiler_config(*switches: bool) -> Any:
    kind, options = _profiler.ProfilerState.KINETO, _profiler._ExperimentalConfig()
    return _profiler.ProfilerConfig(kind, *switches, options)


def _call_into(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """No bytecode runs between the two, so a Ctrl-C during the call cannot lose its result."""
    results.extend(starmap(inspect.unwrap(function), [arguments]))


class KinetoRecorder:
    def __init__(self, choice: Choice, config: Config, staging: Path) -> None:
        self._path = staging / "trace.json"
        self._fast = choice.close_path == "fast"
        self._native = self._fast or native.usable()
        self._on_cuda = "CUDA" in choice.activities
        self._light = config.detail == "light"
        self._traces_python = config.with_stack and not self._light
        self._only_ranges = self._light or not (config.with_stack or config.profile_memory)
        self._activities = {getattr(_profiler.ProfilerActivity, a) for a in choice.activities}
        switches = (
            config.record_shapes or config.with_flops,
            config.profile_memory,
            config.with_stack,
            config.with_flops,
            config.with_modules,
        )
        self._config = _profiler_config(*(switch and not self._light for switch in switches))
        self._hooks, self._until_closed = ExitStack(), ExitStack()
        self._call_filter: tracer_signals.CallFilter | None = None
        self._enabled = self._taken_over = False
        # Not empty from Kineto's preparation until its stop.
        self._holds_kineto: list[None] = []
        self._step_range: Any = None
        self._step_name = ""
        self._stopped_ns = 0
        self._state: profiler_state.ProfilerState | None = None
        self._results: list[Any] = []
        self._warnings: list[str] = []
        self._owner = threading.get_ident()

    def prepare(self, first_step: int) -> None:
        if not _autograd.kineto_available():
            raise StepscopeError("this build of torch has no Kineto, which records the trace")
        profiler_state.tidy_thread()
        close_thread.start()
        if self._on_cuda:
            _keep_cupti_for_graphs()
        with kineto_daemon.Hidden():
            arguments = self._config, self._activities
            _call_into(self._holds_kineto, _autograd._prepare_profiler, *arguments)

    def record(self, step: int) -> None:
        if _autograd._profiler_enabled():
            raise StepscopeError("another profiler has started on this thread")
        self._state = profiler_state.ProfilerState()
        scopes = {_profiler.RecordScope.USER_SCOPE} if self._light else set()
        if self._traces_python:
            tracer_signals.hash_tensors_in_c(self._until_closed)
            self._call_filter = tracer_signals.CallFilter()
        self._enabled = True
        with rivals.as_ours():
            # First, as in torch: it may import modules, which the trace should not have.
            torch.autograd.profiler._run_on_profiler_start()
        _call_into([], _autograd._enable_profiler, self._config, self._activities, scopes)
        if self._call_filter is not None:
            self._call_filter.insert()
        self._take_over()
        self._hooks.enter_context(marks.live(ranges.begin, ranges.end))
        if self._light:
            ranges.mark_phases(self._hooks)
        self.mark(step)

    def _take_over(self) -> None:
        if self._state is not None and _autograd._profiler_enabled():
            self._state.take_over()
            self._taken_over = True

    def mark(self, step: int) -> None:
        with marks.between_steps():
            self._end_step()
            self._step_name = f"ProfilerStep#{step}"
            self._step_range = ranges.begin(self._step_name)

    def _end_step(self) -> None:
        step_range, self._step_range = self._step_range, None
        if step_range is not None:
            ranges.end(step_range)

    def can_cut(self, wait_s: float) -> bool:
        return True

    def stop(self, *, between_steps: bool) -> None:
        try:
            if threading.get_ident() != self._owner:
                self._revoke()  # Our open ranges are not this thread's to end.
            self._hooks.close()
            self._end_step()
            if between_steps and self._on_cuda and not devices.wait_for_streams(_DEVICE_WAIT_S):
                self._warnings.append(_DEVICE_BUSY)
        finally:
            self._revoke()
        if between_steps and not self._fast:
            self._finish(self._disable)

    def _finish(self, stop: Callable[[], None]) -> None:
        """Call `stop`, unless the profiler has been stopped already."""
        if (state := self._state) is not None:
            state.wait_until_unused()
        if state is None or not state.is_ours:
            return
        try:
            state.adopt()
            stop()
        finally:
            if _autograd._profiler_enabled():  # An exception of the job's came first.
                self._disable()
            state.release()

    def _disable(self) -> None:
        _call_into(self._results, _autograd._disable_profiler)

    def _revoke(self) -> None:
        if not self._enabled or self._state is None:
            return
        on_owner = threading.get_ident() == self._owner
        if on_owner and not self._taken_over:
            self._take_over()  # An exception of the job's has interrupted `record`.
        self._state.revoke()
        self._stopped_ns = time.time_ns()
        torch.autograd.profiler._run_on_profiler_stop()
        if self._call_filter is not None:
            python_hook.remove_torchs_tracer()
            self._call_filter.remove()
        self._enabled = False
        if on_owner:
            profiler_state.tidy_thread()

    def leave_thread(self) -> None:
        profiler_state.tidy_thread()

    def forget(self) -> None:
        # The state is never freed: that would copy the parent's pages, and at exit may hang.
        self._hooks.close()
        self._revoke()
        self._until_closed.close()
        rivals.before_next_start = self._free_kineto

    def export(self, *, keep: bool) -> Export | None:
        with self._until_closed:
            if not self._holds_kineto:
                return None
            close_thread.run(partial(self._save, self._path if keep else None))
        return self._checked() if keep else None

    def _save(self, path: Path | None) -> None:
        try:
            self._finish(partial(self._stop_natively, path) if self._native else self._disable)
            if path is not None and self._holds_kineto and not self._results:
                raise StepscopeError("the job was interrupted while the profiler stopped")
        finally:
            self._free_kineto()
        while self._results:
            result = self._results.pop()
            if self._native:
                native.save_stopped(result, path)
            elif path is not None:
                result.save(str(path))

    def _stop_natively(self, path: Path | None) -> None:
        self._holds_kineto.clear()
        native.stop_and_save(path)

    def _free_kineto(self) -> None:
        """By a start and a stop, if it is still busy. Some releases crash on finding it so."""
        if self._holds_kineto and not self._results:
            with rivals.as_ours():
                _autograd._enable_profiler(_profiler_config(*[False] * 5), self._activities, set())
                _autograd._disable_profiler()
        self._holds_kineto.clear()

    def bytes_to_close(self, recorded_bytes: int) -> int:
        """Ranges are counted, which the job's own memory cannot disturb. The rest cannot be."""
        state = self._state
        for_ranges = 0 if state is None else state.gate.ranges_seen * _BYTES_FOR_A_RANGE
        return max(for_ranges, 0 if self._only_ranges else recorded_bytes * _CLOSE_FACTOR)

    def _checked(self) -> Export:
        """Kineto only logs a failed write, and does not notice an empty device trace."""
        folder = self._path.parent
        failed = StepscopeError(f"torch could not write the whole trace to {folder}. Is it full?")
        if not self._path.exists() or not self._path.stat().st_size:
            raise failed
        with (
            open(self._path, "r+b") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
        ):
            if not kineto_file.is_whole(text):
                raise failed
            for at, mended in kineto_file.end_open_ranges(text, self._step_name, self._stopped_ns):
                os.pwrite(file.fileno(), mended, at)  # Through the map, a full disk is a SIGBUS.
            if self._on_cuda and not kineto_file.has_device_events(text):
                self._warnings.append(_NO_DEVICE_EVENTS)
        return Export(self._path, self._warnings)


_DEVICE_BUSY = (
    f"the device was still busy {_DEVICE_WAIT_S:g} s after the last step, "
    "so the trace lacks its last kernels"
)
_NO_DEVICE_EVENTS = (
    "the trace has no device events. CUPTI may be missing, lack permission, "
    "or be held by another tool such as Nsight or DCGM"
)


def _keep_cupti_for_graphs() -> None:
    """Before CUDA 12.6, CUPTI's teardown crashes CUDA graphs. The user's own setting wins."""
    inductor = sys.modules.get("torch._inductor.config")
    version = tuple(int(part) for part in (torch.version.cuda or "99.0").split(".")[:2])
    if inductor is not None and inductor.triton.cudagraphs and version < (12, 6):
        os.environ.setdefault("DISABLE_CUPTI_LAZY_REINIT", "1")
        os.environ.setdefault("TEARDOWN_CUPTI", "0")
