"""CPU and CUDA, through the profiler that lies under `torch.profiler`."""

import mmap
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from stepscope.backends import devices, marks, native, ranges
from stepscope.backends.fork_copy import run_in_copy
from stepscope.backends.protocol import Choice, Export
from stepscope.boot import kineto_daemon
from stepscope.config.model import Config
from stepscope.errors import StepscopeError

_autograd = torch._C._autograd
_profiler = torch._C._profiler


class KinetoRecorder:
    def __init__(self, choice: Choice, config: Config, staging: Path) -> None:
        self._path = staging / "trace.json"
        self._fast = choice.close_path == "fast"
        self._native = self._fast or native.usable()
        self._on_cuda = "CUDA" in choice.activities
        self._light = config.detail == "light"
        self._traces_python = config.with_stack and not self._light
        self._activities = {getattr(_profiler.ProfilerActivity, a) for a in choice.activities}
        switches = (
            config.record_shapes or config.with_flops,
            config.profile_memory,
            config.with_stack,
            config.with_flops,
            config.with_modules,
        )
        self._config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO,
            *(switch and not self._light for switch in switches),
            _profiler._ExperimentalConfig(),
        )
        self._hooks = ExitStack()
        self._prepared = self._enabled = False
        self._step_range: Any = None
        self._state: native.ProfilerState | None = None
        self._result: Any = None
        self._owner = threading.get_ident()

    def prepare(self, first_step: int) -> None:
        if not _autograd.kineto_available():
            raise StepscopeError("this build of torch has no Kineto, which records the trace")
        if self._native:
            native.get_ready()
        if self._on_cuda:
            _keep_cupti_for_graphs()
        with kineto_daemon.Hidden():
            _autograd._prepare_profiler(self._config, self._activities)
        self._prepared = True

    def record(self, step: int) -> None:
        self._enable()
        ranges.end_open_ranges(self._hooks)
        self._hooks.enter_context(marks.live(ranges.begin, ranges.end))
        if self._light:
            ranges.mark_phases(self._hooks)
        self.mark(step)

    def _enable(self) -> None:
        scopes = {_profiler.RecordScope.USER_SCOPE} if self._light else set()
        # First, as in torch: it may import modules, which the trace should not have.
        torch.autograd.profiler._run_on_profiler_start()
        try:
            _autograd._enable_profiler(self._config, self._activities, scopes)
        finally:
            # Also right when Ctrl-C arrives just as the call returns.
            self._enabled = _autograd._profiler_enabled()
            if not self._enabled:
                torch.autograd.profiler._run_on_profiler_stop()
        if self._fast:
            self._state = native.ProfilerState()

    def mark(self, step: int) -> None:
        with marks.between_steps():
            self._end_step()
            self._step_range = ranges.begin(f"ProfilerStep#{step}")

    def _end_step(self) -> None:
        if self._step_range is not None:
            ranges.end(self._step_range)
            self._step_range = None

    def stop(self) -> None:
        with ExitStack() as finally_:
            finally_.callback(self._disable)
            if self._prepared and not self._enabled:
                self._enable()  # Kineto leaves a warm-up only by way of a start and a stop.
            self._hooks.close()
            self._end_step()
            if self._on_cuda:
                devices.synchronize()

    def _disable(self) -> None:
        self._prepared = False
        if not self._enabled:
            return
        self._enabled = False
        torch.autograd.profiler._run_on_profiler_stop()
        if self._state is None:
            self._result = _autograd._disable_profiler()
        else:
            self._stop_python_tracer()
            native.drop_state()

    def _stop_python_tracer(self) -> None:
        """Otherwise torch would do it later, by borrowing the state of a thread that is running."""
        if self._traces_python:
            getattr(threading, "setprofile_all_threads", sys.setprofile)(None)

    def forget(self) -> None:
        self._hooks.close()
        if not self._enabled:
            return
        torch.autograd.profiler._run_on_profiler_stop()
        self._stop_python_tracer()
        if threading.get_ident() != self._owner:
            return
        native.leak_state()
        if self._native:
            native.drop_state()
        else:
            _autograd._enable_record_function(False)

    def export(self, *, keep: bool) -> Export | None:
        path = self._path if keep else None
        state, result, self._state, self._result = self._state, self._result, None, None
        if state is not None:
            state.finish(path)
        elif result is None:
            return None
        elif self._native:
            native.save_stopped(result, path)
        elif path is not None:
            result.save(str(path))
        return None if path is None else self._checked()

    def rescue(self) -> Export | None:
        state = self._state
        if state is None or self._on_cuda:
            return None

        def save() -> None:
            state.adopt()
            _autograd._disable_profiler().save(str(self._path))

        run_in_copy(save)
        return self._checked()

    def _checked(self) -> Export:
        """Kineto only logs a failed write, and does not notice an empty device trace."""
        folder = self._path.parent
        failed = StepscopeError(f"torch could not write the whole trace to {folder}. Is it full?")
        if not self._path.exists() or not self._path.stat().st_size:
            raise failed
        with (
            open(self._path, "rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
        ):
            tail = text[-8192:].rstrip()
            if b'"traceName"' not in tail or not tail.endswith(b"}"):
                raise failed
            if self._on_cuda and not _has_device_events(text):
                return Export(self._path, [_NO_DEVICE_EVENTS])
        return Export(self._path)


_NO_DEVICE_EVENTS = (
    "the trace has no device events. CUPTI may be missing, lack permission, "
    "or be held by another tool such as Nsight or DCGM"
)


def _has_device_events(text: mmap.mmap) -> bool:
    # In pieces, since a search holds the GIL.
    piece = 1 << 20
    return any(
        text.find(category, start, start + piece + len(category)) >= 0
        for start in range(0, len(text), piece)
        for category in (b'"cat": "kernel"', b'"cat": "gpu_mem')
    )


def _keep_cupti_for_graphs() -> None:
    """Before CUDA 12.6, CUPTI's teardown crashes CUDA graphs. The user's own setting wins."""
    inductor = sys.modules.get("torch._inductor.config")
    version = tuple(int(part) for part in (torch.version.cuda or "99.0").split(".")[:2])
    if inductor is not None and inductor.triton.cudagraphs and version < (12, 6):
        os.environ.setdefault("DISABLE_CUPTI_LAZY_REINIT", "1")
        os.environ.setdefault("TEARDOWN_CUPTI", "0")
