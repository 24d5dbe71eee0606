"""One window through Kineto, behind a gate that any thread can close."""

import inspect
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from decimal import Decimal
from functools import partial
from itertools import compress, starmap
from operator import not_
from pathlib import Path
from typing import Any, Protocol

import torch

from stepscope.config.model import SWITCHES, Choice, Config
from stepscope.errors import StepscopeError
from stepscope.job.backends import device_access, marks, profile_hook, ranges, user_profiler
from stepscope.job.backends.backend import Export
from stepscope.job.backends.ranges import mark_modules
from stepscope.job.native import close_thread, fast_close, gate, python_tracer, signals
from stepscope.util import environment
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import get_ident

# Checks and mends the file that Kineto has written, in place and without parsing it.


_PIECE = 1 << 20
_EVENT_BYTES = 8192
# How torch writes a range that was still open: as empty, or in newer releases with a mark, and as
# lasting until the close got to Kineto.
_STILL_OPEN = (b'"dur": 0.000', b'"finished": false')
_RANGE = re.compile(
    rb'"ph": "X",\s*"cat": "(?:user_annotation|cpu_op)",.*?"ts": (?P<start>[\d.]+),\s*'
    rb'"dur": (?P<length>[\d.]+)(?P<rest>\s*,\s*"args": \{\s*)',
    re.DOTALL,
)


def is_whole(text: mmap.mmap) -> bool:
    tail = text[-8192:].rstrip()
    return b'"traceName"' in tail and tail.endswith(b"}")


def has_device_events(text: mmap.mmap) -> bool:
    return any(True for kind in (b"kernel", b"gpu_mem") for _ in _find(text, b'"cat": "' + kind))


def end_open_ranges(
    text: mmap.mmap, last_step: str, stopped_ns: int
) -> Iterator[tuple[int, bytes]]:
    """Yields the edits that end open ranges with the last step, or else with the recording."""
    places = [at for sign in _STILL_OPEN for at in _find(text, sign)]
    ranges = {found.start(): found for at in places if (found := _range_at(text, at))}
    if not ranges:
        return
    base = re.search(rb'"baseTimeNanoseconds": (\d+)', text[:_PIECE] + text[-_EVENT_BYTES:])
    end = Decimal(stopped_ns - (int(base[1]) if base else 0)) / 1000
    steps = (_range_at(text, at) for at in _find(text, f'"name": "{last_step}"'.encode()))
    if (step := next(filter(None, steps), None)) and step.start() not in ranges:
        end = Decimal(step["start"].decode()) + Decimal(step["length"].decode())
    for found in ranges.values():
        length = max(end - Decimal(found["start"].decode()), Decimal(0))
        first, last = found.start("length"), found.end()
        # The indentation makes room for a longer number.
        mended = f'{length:.3f},\n"args": {{'.encode().ljust(last - first)
        if len(mended) == last - first:
            yield first, mended


def _range_at(text: mmap.mmap, at: int) -> "re.Match[bytes] | None":
    start = text.rfind(b'"ph": "', max(at - _EVENT_BYTES, 0), at)
    return None if start < 0 else _RANGE.match(text, start, at + _EVENT_BYTES)


def _find(text: mmap.mmap, wanted: bytes) -> Iterator[int]:
    # In pieces, since a search holds the GIL.
    for start in range(0, len(text), _PIECE):
        at, end = start - 1, start + _PIECE + len(wanted) - 1
        while (at := text.find(wanted, at + 1, end)) >= 0:
            yield at


autograd = torch._C._autograd
_profiler = torch._C._profiler

# What the stop and the export take, for each byte that recording took.
_CLOSE_FACTOR = 10
_DEVICE_WAIT_S = 10.0
_OTHER_STREAMS_WAIT_S = 1.0
# What the stop and the export take for each range.
_BYTES_FOR_A_RANGE = 4000
_BUFFERS_FULL = (
    "Kineto's device buffers were full, so the trace lacks its later kernels. Record fewer steps, "
    "or raise ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB in the file that KINETO_CONFIG names"
)
_DEVICE_BUSY = (
    f"the device was still busy {_DEVICE_WAIT_S:g} s after the last step, "
    "so the trace lacks its last kernels"
)


class KinetoDevice(Protocol):
    """The recorder's part of a `KinetoBackend`."""

    why_no_device_events: str

    @property
    def runtime(self) -> Any: ...

    def before_recording(self) -> None: ...

    def capturing_a_graph(self) -> bool: ...

    def tracer_to_confine(self) -> str | None: ...

    def wait_for_streams(self, limit_s: float) -> bool: ...


def activity_of(device: str) -> Any:
    """Looks an activity up by name, since torch_npu's `transfer_to_npu` overwrites the
    attribute.
    """
    known = _profiler.ProfilerActivity.__members__
    return known[device if device in known else "PrivateUse1"]


def profiler_config(switches: dict[str, bool], activities: set[Any]) -> Any:
    kinds, options = _profiler.ProfilerState, _profiler._ExperimentalConfig()
    # By value, since torch renames that member after the extension's device.
    extended = _profiler.ProfilerActivity.__members__.get("PrivateUse1") in activities
    kind = getattr(kinds, "KINETO_PRIVATEUSE1", kinds.KINETO) if extended else kinds.KINETO
    return _profiler.ProfilerConfig(
        kind, *(switches.get(name, False) for name in SWITCHES), options
    )


def call_of(function: Callable[..., Any], *arguments: Any, unless: list[Any]) -> Iterator[Any]:
    """Prepares a call for `list.extend`, which makes it at most once and keeps its result.

    No bytecode runs from the look at `unless` until then, and so no handler of a signal does.
    """
    return starmap(inspect.unwrap(function), compress([arguments], map(not_, [unless])))


class KinetoRecorder:
    any_thread_can_cut = True

    def __init__(self, device: KinetoDevice, choice: Choice, config: Config, staging: Path) -> None:
        self._device = None if choice.activities == ("CPU",) else device
        self._path = staging / "trace.json"
        self._light = config.detail == "light"
        self._traces_python = config.with_stack and not self._light
        self._confined_tracer = device.tracer_to_confine() if self._traces_python else None
        self._activities = set(map(activity_of, choice.activities))
        switches = config.switches
        switches["record_shapes"] |= switches["with_flops"]
        self._config = profiler_config(switches, self._activities)
        self._hooks, self._until_closed = ExitStack(), ExitStack()
        self._call_filter: python_tracer.CallFilter | None = None
        # Lists, for `call_of`. Each is true when it is not empty.
        self._holds_kineto: list[None] = []
        self._enabled: list[None] = []
        self._stopping: list[None] = []
        self._step_range: Any = None
        self._step_name = ""
        self._stopped_ns = 0
        self._results: list[Any] = []
        self._warnings: list[str] = []
        self._owner = get_ident()
        self._fast = choice.close_path == "fast"
        self._native = self._fast or fast_close.usable(with_stacks=self._traces_python)
        self._only_ranges = self._light or not (config.with_stack or config.profile_memory)
        self._taken_over = False
        self._state: gate.ProfilerState | None = None

    def prepare(self, first_step: int) -> None:
        gate.tidy_thread()
        close_thread.start()
        if self._device and self._fast:
            device_access.prepare_device_wait()
        self._prepare()

    def record(self, step: int) -> None:
        self._refuse_a_second_profiler()
        self._state = gate.ProfilerState()
        self._enable()
        self._take_over()
        self._add_ranges(step)

    def _take_over(self) -> None:
        if self._state is not None and self._enabled:
            self._state.take_over()
            self._taken_over = True

    def can_cut(self, wait_s: float) -> bool:
        return True

    def stop(self, *, between_steps: bool) -> None:
        self._stopping.append(None)
        try:
            if get_ident() != self._owner:
                self._revoke()  # Our open ranges are not this thread's to end.
            self._hooks.close()
            self._end_step()
            if between_steps and self._device and self._enabled:
                self._end_on_the_device(self._device)
        finally:
            self._revoke()
        if between_steps and not self._fast:
            self._finish(natively=False)

    def _end_on_the_device(self, device: KinetoDevice) -> None:
        self._wait_for(device)
        if not self._fast:
            return
        # torch stops Kineto only after it has converted the CPU's events, and by then later steps
        # have run. The toggle waits for the whole device, so that must be known to finish.
        toggle = getattr(autograd, "_toggle_collection_dynamic", None)
        if toggle is not None and device_access.device_finishes(
            device.runtime, _OTHER_STREAMS_WAIT_S
        ):
            inspect.unwrap(toggle)(False, self._activities - {activity_of("CPU")})
        else:
            self._warnings.append("the trace may hold kernels of later steps")

    def _finish(self, *, natively: bool, path: Path | None = None) -> None:
        """Stops the profiler on this thread, unless it has been stopped already."""
        if (state := self._state) is None:
            return
        state.wait_until_unused()
        stop = iter(()) if natively else call_of(autograd._disable_profiler, unless=[])
        try:
            if state.hand_over(stop, self._results) and natively:
                fast_close.stop_and_save(path)
                self._holds_kineto.clear()
        finally:
            state.release()

    def _revoke(self) -> None:
        on_owner = get_ident() == self._owner
        if self._state is not None:
            if on_owner and not self._taken_over:
                self._take_over()  # A signal's handler has interrupted `record`.
            self._state.revoke()
            self._stopped_ns = self._stopped_ns or time.time_ns()
            if not autograd._profiler_enabled():  # Or the flag is the job's by now.
                torch.autograd.profiler._run_on_profiler_stop()
        self._remove_the_tracer()
        self._enabled.clear()
        if on_owner:
            gate.tidy_thread()

    def leave_thread(self) -> None:
        gate.tidy_thread()

    def forget(self) -> None:
        # The state is freed only on demand, since that copies the parent's pages.
        self._hooks.close()
        self._revoke()
        self._until_closed.close()
        user_profiler.before_next_start = self._discard
        user_profiler.yield_to_tensor_swaps(ExitStack())

    def _discard(self) -> None:
        if self._holds_kineto:
            with ignoring(StepscopeError):
                self._finish(natively=False)
            self._free_kineto()
            self._results.clear()

    def export(self, *, keep: bool) -> Export | None:
        with self._until_closed:
            self._until_closed.callback(close_thread.stop)
            self._until_closed.callback(device_access.release_device_wait)
            if not self._holds_kineto:
                return None
            try:
                close_thread.run(partial(self._save, self._path if keep else None))
            finally:
                if self._holds_kineto:  # A C++ exception has ended the close thread.
                    close_thread.start()
                    close_thread.run(self._free_kineto)
        return self._checked() if keep else None

    def _save(self, path: Path | None) -> None:
        try:
            self._finish(natively=self._native, path=path)
            if path is not None and self._holds_kineto and not self._results:
                raise StepscopeError("the job was interrupted while the profiler stopped")
        finally:
            self._free_kineto()
        while self._results:
            result = self._results.pop()
            if self._native:
                fast_close.save_stopped(result, path)
            elif path is not None:
                result.save(str(path))

    def _free_kineto(self) -> None:
        if self._holds_kineto and not self._results:
            if self._state is not None and self._state.is_handed_over:
                # The stop has failed, perhaps past Kineto's own, and a second one would crash.
                config = profiler_config({}, self._activities)
                with (
                    user_profiler.as_ours(),
                    ignoring(RuntimeError),
                    environment.KinetoDaemonHidden(),
                ):
                    autograd._prepare_profiler(config, self._activities)
            self._start_and_stop()
        self._holds_kineto.clear()

    def bytes_to_close(self, recorded_bytes: int) -> int:
        """Ranges are counted, which the job's own memory cannot disturb. The rest cannot be."""
        state = self._state
        for_ranges = 0 if state is None else state.gate.ranges_seen * _BYTES_FOR_A_RANGE
        return max(for_ranges, 0 if self._only_ranges else recorded_bytes * _CLOSE_FACTOR)

    def _prepare(self) -> None:
        if not autograd.kineto_available():
            raise StepscopeError("this build of torch has no Kineto, which records the trace")
        if self._device:
            self._device.before_recording()
        arguments = self._config, self._activities
        preparation = call_of(autograd._prepare_profiler, *arguments, unless=self._stopping)
        # Kineto's threads inherit the mask, and must not get a signal that the job blocks later.
        block, unblock = signals.mask_calls()
        with environment.KinetoDaemonHidden():
            try:
                block()
                self._holds_kineto.extend(preparation)
            finally:
                unblock()

    def _refuse_a_second_profiler(self) -> None:
        if autograd._profiler_enabled():
            raise StepscopeError("another profiler has started on this thread")

    def _enable(self) -> None:
        scopes = {_profiler.RecordScope.USER_SCOPE} if self._light else set()
        if self._confined_tracer:
            python_tracer.keep_to_one_thread(self._until_closed, self._confined_tracer)
        elif self._traces_python and python_tracer.AUDITS_EACH_THREAD:
            user_profiler.yield_to_audit_hooks(self._until_closed)
        if self._traces_python:
            python_tracer.hash_tensors_in_c(self._until_closed)
            self._call_filter = python_tracer.CallFilter(needed=torch.__version__ < (2, 13))
        # First, as in torch: it may import modules, which the trace should not have.
        inspect.unwrap(torch.autograd.profiler._run_on_profiler_start)()
        arguments = self._config, self._activities, scopes
        start = call_of(autograd._enable_profiler, *arguments, unless=self._stopping)
        self._enabled.extend(start)
        if self._call_filter is not None and not self._stopping:
            self._call_filter.insert()

    def _remove_the_tracer(self) -> None:
        if self._call_filter is not None and self._enabled:
            can_reach_it = get_ident() == self._owner or sys.version_info < (3, 13)
            only_here = bool(self._confined_tracer) and can_reach_it
            profile_hook.remove_torchs_tracer(only_here=only_here)
            self._call_filter.remove()

    def _add_ranges(self, step: int) -> None:
        self._hooks.enter_context(marks.live(ranges.begin, ranges.end))
        if self._light:
            ranges.mark_phases(self._hooks)
        elif not self._traces_python:  # The tracer notes modules itself.
            mark_modules(self._hooks)
        self.mark(step)

    def mark(self, step: int) -> None:
        with marks.between_steps():
            self._end_step()
            self._step_name = f"ProfilerStep#{step}"
            self._step_range = ranges.begin(self._step_name)

    def _end_step(self) -> None:
        step_range, self._step_range = self._step_range, None
        if step_range is not None:
            ranges.end(step_range)

    def _wait_for(self, device: KinetoDevice) -> None:
        if not device.wait_for_streams(_DEVICE_WAIT_S):
            self._warnings.append(_DEVICE_BUSY)
        if getattr(autograd, "_is_kineto_stopped", bool)():
            self._warnings.append(_BUFFERS_FULL)

    def _start_and_stop(self) -> None:
        """Frees a Kineto that was only prepared. Some releases would refuse the next profiler."""
        with user_profiler.as_ours():
            autograd._enable_profiler(
                profiler_config({}, self._activities), self._activities, set()
            )
            autograd._disable_profiler()

    def _checked(self) -> Export:
        # Kineto only logs a failed write, and does not notice an empty device trace.
        folder = self._path.parent
        failed = StepscopeError(f"torch could not write the whole trace to {folder}. Is it full?")
        if not self._path.exists() or not self._path.stat().st_size:
            raise failed
        with (
            open(self._path, "r+b") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
        ):
            if not is_whole(text):
                raise failed
            for at, mended in end_open_ranges(text, self._step_name, self._stopped_ns):
                os.pwrite(file.fileno(), mended, at)  # Through the map, a full disk is a SIGBUS.
            if self._device and not has_device_events(text):
                why = self._device.why_no_device_events
                self._warnings.append(f"the trace has no device events. {why}")
        return Export(self._path, self._warnings)
