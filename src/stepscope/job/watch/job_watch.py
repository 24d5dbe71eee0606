"""The watch's hooks in the job. The monitor says which are wanted, and a step puts them in."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter, thread_time
from typing import Any

from stepscope.job import patching
from stepscope.job.backends.backend import Backend, inside_backward
from stepscope.job.backends.registry import CPU, current_backend
from stepscope.job.backends.training_calls import patch_backward, patch_next_batch
from stepscope.job.patching import Patch
from stepscope.job.sampling import settings
from stepscope.job.step_counter import counter, meter
from stepscope.job.watch import endings
from stepscope.job.watch.device_times import DeviceTimes
from stepscope.job.watch.endings import ExitWatch
from stepscope.job.watch.out_of_memory import OutOfMemoryObserver
from stepscope.job.watch.step_values import StepValueProbe
from stepscope.job.watch.work_count import WorkCount
from stepscope.protocol.context import EventLog
from stepscope.protocol.messages import AllocatorRefusal, Descriptor
from stepscope.protocol.shared_memory import ValueKind, Word
from stepscope.store.job_facts import CompiledFunction, Compiler, GraphBreak
from stepscope.store.samples import Frame
from stepscope.util import gc_hooks
from stepscope.util.unpatched import get_ident

_BATCH_AT, _WORK_AT = Word.BATCH_AT, Word.WORK_AT


def _install_probes(undo: ExitStack) -> None:
    """Times the DataLoader, backward and the garbage collector."""
    patch_next_batch(undo, _timed_next)
    if "torch.autograd" in sys.modules:
        patch_backward(undo, _timed_backward)
    gc_hooks.add_seconds(undo, meter, "gc_s")
    gc_hooks.mark_while_collecting(undo, meter.words, Word.COLLECTING)
    meter.words[Word.FIRST_RECORD] = meter.written
    meter.mark, meter.on = perf_counter(), True
    undo.callback(setattr, meter, "on", False)
    undo.callback(setattr, meter, "device", None)
    undo.callback(setattr, meter, "work", None)


def _timed_next(applied: Patch) -> Callable[[Any], Any]:
    original, records_gradients = applied.original, sys.modules["torch"].is_grad_enabled

    @patching.never_compiled
    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        # A prefetching thread's wait costs the step nothing.
        if patching.is_tracing() or not applied.on or get_ident() != meter.thread:
            return original(self)
        # Set rather than added to, so that a loader inside a loader counts once.
        total = meter.data_s - (began := perf_counter())
        device = meter.device
        if device is not None:
            patching.outside_compiler(device.mark, "other")
        try:
            batch = original(self)
            if (work := meter.work) is not None and records_gradients():
                patching.outside_compiler(work.drew, batch, began, self)
            return batch
        finally:
            meter.words[_BATCH_AT] = now = perf_counter()
            meter.data_s = total + now
            if device is not None:
                patching.outside_compiler(device.mark, "data")

    return next_batch


def _timed_backward(applied: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
    detects_anomalies = sys.modules["torch"].is_anomaly_enabled
    graph_task = sys.modules["torch"]._C._current_graph_task_id

    @patching.never_compiled
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if patching.is_tracing() or not applied.on or get_ident() != meter.thread:
            return original(*args, **kwargs)
        if detects_anomalies():
            meter.words[Word.DETECTS_ANOMALIES] = 1
        roots = args[0] if args else kwargs.get("tensors")
        if (work := meter.work) is not None:
            patching.outside_compiler(work.goes_back_from, roots)
        # A pass inside another, as checkpointing runs, starts from no loss.
        if meter.values and type(roots) is tuple and len(roots) == 1 and graph_task() == -1:
            meter.values.note(ValueKind.LOSS, roots[0])
        now = perf_counter()
        before = meter.before_backward_s + now - meter.mark
        total, cpu = meter.backward_s - now, meter.backward_cpu_s - thread_time()
        device = meter.device
        if device is not None:
            # Checkpointing runs one backward inside another.
            patching.outside_compiler(
                device.mark, "backward" if patching.outside_compiler(inside_backward) else "forward"
            )
        try:
            return original(*args, **kwargs)
        finally:
            if device is not None:
                patching.outside_compiler(device.mark, "backward")
            if work is not None:
                patching.outside_compiler(work.went_back)
            meter.words[_WORK_AT] = meter.mark = now = perf_counter()
            meter.before_backward_s, meter.backward_s = before, total + now
            meter.backward_cpu_s = cpu + thread_time()

    return backward


_MOST_KEPT, _LONGEST_TEXT = 20, 200
_LIMITS = ("recompile limit exceeded", "recompile_limit reached", "cache_size_limit reached")


class CompilerState:
    """What torch.compile has had to compile again, and where its graphs break.

    It reads the compiler's own records, and so adds nothing to a compilation.
    """

    def __init__(self) -> None:
        self.known = Compiler()
        self._last_record: object = None
        # Both are by the compiler's own number for a function.
        self._frames: dict[str, Frame] = {}
        self._functions: dict[str, CompiledFunction] = {}
        self._breaks: dict[Frame, GraphBreak] = {}

    def read(self, step: int) -> None:
        utils = getattr(sys.modules.get("torch._dynamo.utils"), "__dict__", {})
        records = utils.get("_compilation_metrics")
        if not records or records[-1] is self._last_record:
            return
        records = list(records)
        seen = [n for n, record in enumerate(records, 1) if record is self._last_record]
        self._last_record = records[-1]
        for record in records[max(seen, default=0) :]:
            self._add(record, step)
        for reason in utils.get("graph_break_reasons", [])[-10 * _MOST_KEPT :]:
            if (found := _graph_break(reason)) and len(self._breaks) < _MOST_KEPT:
                self._breaks.setdefault(found.frame, found)
        worst = sorted(self._functions.values(), key=lambda f: (not f.is_at_the_limit, -f.count))
        self.known = Compiler(tuple(worst[:_MOST_KEPT]), tuple(self._breaks.values()))

    def _add(self, record: Any, step: int) -> None:
        # The record of the attempt that meets the limit has a number, and no name.
        number, _, earlier = str(getattr(record, "compile_id", "")).rpartition("/")
        if getattr(record, "co_name", None):
            self._frames[number] = Frame(
                record.co_name, record.co_filename, record.co_firstlineno, ""
            )
        failure = str(getattr(record, "fail_reason", ""))
        is_at_the_limit = any(words in failure for words in _LIMITS)
        count = int(earlier.partition("_")[0] or 0) if earlier[:1].isdecimal() else 0
        is_a_compilation = is_at_the_limit or getattr(record, "co_name", None)
        if count and is_a_compilation and number in self._frames:
            guard = str(getattr(record, "recompile_reason", None) or "").partition(": ")[2]
            self._functions[number] = CompiledFunction(
                self._frames[number],
                count + (not is_at_the_limit),
                _first_line(guard.partition("  #")[0]),
                step,
                is_at_the_limit,
            )


def _graph_break(reason: Any) -> GraphBreak | None:
    calls = [call for call in reason.user_stack or () if "/torch/" not in call.filename]
    if not calls:
        return None
    frame = Frame(calls[-1].name, calls[-1].filename, calls[-1].lineno or 0, "")
    return GraphBreak(frame, _first_line(str(reason.reason)))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_TEXT]


class JobWatch:
    def __init__(self, event_log: EventLog, local_ranks: int) -> None:
        self._event_log = event_log
        self.endings = ExitWatch()
        self.out_of_memory = OutOfMemoryObserver(self._refused)
        self.compiler, self.work = CompilerState(), WorkCount(event_log.warn, local_ranks)
        self.values: StepValueProbe | None = None
        self.dtypes: dict[str, int] | None = None
        self._wanted = self._notes_fatal_signals = False
        self._device_time: bool | None = False
        self._hooks = ExitStack()
        self._fatal_file: Descriptor | None = None
        self._device_times: DeviceTimes | None = None
        self._device_memory: Callable[[], int | None] | None = None
        self._retries: Callable[[], int] = lambda: 0
        self._refusals: deque[AllocatorRefusal] = deque(maxlen=1)
        meter.words[Word.DEVICE_BYTES] = -1

    # On any thread.

    def configure(self, *, watch: bool, device_time: bool | None) -> None:
        self._wanted, self._device_time = watch, device_time
        self.out_of_memory.on = watch
        self.endings.watch_exits(on=watch)
        meter.words[Word.CHORES_AT] = 0

    def take_fatal_file(self, descriptor: int) -> None:
        """Takes the file for the stack of a fatal signal.

        A later monitor opens the same file again.
        """
        if self._fatal_file is None:
            self._fatal_file, meter.words[Word.CHORES_AT] = Descriptor(descriptor), 0
        else:
            Descriptor(descriptor).close()

    def unsent(self) -> tuple[deque[AllocatorRefusal], deque[list[int]]]:
        return self._refusals, self._device_times.finished if self._device_times else deque()

    def close(self) -> None:
        """Removes the hooks, at exit and in the child of a fork."""
        self._wanted = self.out_of_memory.on = False
        self._hooks.close()
        self.endings.watch_exits(on=False)
        if self._fatal_file is not None:
            self._fatal_file.close()

    def _refused(self, refusal: AllocatorRefusal) -> None:
        self._refusals.append(refusal)
        self._event_log.on_news()

    # On the training thread, between two steps.

    def do_chores(self) -> None:
        if not self._wanted:
            self._hooks.close()
            self._notes_fatal_signals = False
            self._stop_timing_the_device()
            return
        if not meter.on:
            self._hooks.close()
            _install_probes(self._hooks)
        if "torch.nn" in sys.modules:
            self.values = self.values or StepValueProbe(self._event_log.warn)
            self.values.install(self._hooks)
            self.values.collect()
        backend, file = current_backend(), self._fatal_file
        if file is not None and not self._notes_fatal_signals:
            # faulthandler gives its spare stack to the thread that turns it on.
            self._notes_fatal_signals = True
            endings.write_fatal_stacks_to(file.number, self._hooks)
        self._time_the_device(backend)
        self.out_of_memory.attach()
        if self._device_memory is None and backend is not CPU:
            self._device_memory, self._retries = backend.memory_gauge(), backend.retry_gauge()
        if self._device_memory is not None and (used := self._device_memory()) is not None:
            meter.words[Word.DEVICE_BYTES] = used
        if self.dtypes is None and counter.ticked_at:
            self.dtypes = {}
            self.dtypes = settings.dtypes()
        self.compiler.read(counter.count)
        self._count_the_work()

    def _count_the_work(self) -> None:
        # The chores come once more as the step that is counted ends.
        if meter.work is not None:
            meter.work = None
            self.work.end(counter.count)
        # An inspector's hooks would count as the job's.
        if meter.inspector is None and self.work.is_due(meter.words[Word.STEP_S]):
            self.work.begin(counter.count)
            meter.work, meter.words[Word.CHORES_AT] = self.work, 0
            meter.words[Word.ALLOCATOR_RETRIES] = self._retries()

    def _time_the_device(self, backend: Backend) -> None:
        if self._device_time is False or backend.runtime is None:
            self._stop_timing_the_device()
            return
        if self._device_times is None:
            if why := backend.why_no_events(settings.device_of_the_parameters()):
                self._device_time = False
                self._event_log.warn(f"device time is off: {why}")
                return
            self._device_times = DeviceTimes(backend, self._event_log.warn)
        meter.device = self._device_times
        self._device_times.read(at_any_cost=bool(self._device_time))
        meter.words[Word.TIMES_THE_DEVICE] = self._device_times.has_rows_to_come

    def _stop_timing_the_device(self) -> None:
        meter.device, meter.words[Word.TIMES_THE_DEVICE] = None, False
        if self._device_times is not None:
            self._device_times.pause()
