"""What a window records beside its trace, such as stack samples, a cProfile and memory."""

import functools
import io
import marshal
import os
import pstats
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from pathlib import Path
from time import monotonic, time_ns
from typing import Any

from stepscope.config.model import Config
from stepscope.job import patching
from stepscope.job.backends import profile_hook
from stepscope.job.backends.profile_hook import SharedProfile
from stepscope.job.backends.registry import CPU, current_backend
from stepscope.job.patching import Patch, patch
from stepscope.job.sampling import heap_scan, settings, stacks, workers
from stepscope.job.sampling.sampler import JOB_PERIOD_S, LineSamples, Sampler
from stepscope.job.sampling.settings import Loaders
from stepscope.job.step_counter import counter, meter
from stepscope.procfs import cpu_use
from stepscope.protocol.identity import identify, process_group
from stepscope.protocol.shared_memory import Word
from stepscope.store import samples, trouble
from stepscope.store.files import encode_document, write_atomically
from stepscope.util import gc_hooks, threads
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring
from stepscope.util.sync_lines import is_a_sync
from stepscope.util.threads import sleep
from stepscope.util.unpatched import get_ident, get_native_id


class Collector:
    """What a window needs from a collector.

    Made for one window, on the training thread, as that opens.
    """

    # Its files are listed under this in the manifest.
    name: str
    # True for one that needs Python's profile hook, and so must make way for the job's profiler.
    takes_python_hook = False

    def __init__(self, config: Config) -> None:
        self._config = config
        self.warnings: list[str] = []

    def before_start(self) -> None:
        """Runs on the training thread, before the profiler is prepared."""

    def start(self) -> None:
        """Runs on the training thread, as the first recorded step begins."""

    def stop(self) -> None:
        """Stops, on any thread, whether or not it has started. After a cut it comes again."""

    def after_stop(self) -> None:
        """Runs on the training thread, if the profiler has stopped between two steps."""

    def after_close(self) -> None:
        """Runs off the training thread, once the profiler is free. The trace waits for it."""

    def has_more(self) -> bool:
        """Tells whether it would go on recording after the window."""
        return False

    def go_on(self, wanted: Callable[[], bool]) -> None:
        """Records that while `wanted`. The capture is saved before, and its files again after."""

    def forget(self) -> None:
        """Drops what will not be saved: in the child of a fork, or at exit."""
        self.stop()

    def save(self, stem: Path) -> list[Path]:
        """Writes `stem` with suffixes of its own, off the training thread, and returns
        the files.
        """
        return []

    def trace_header(self) -> dict[str, Any]:
        """Entries for the trace's own `stepscope` object."""
        return {}


_LINES = 100


class CProfileCollector(Collector):
    """The cProfile of a window, which `"cprofile": true` asks for."""

    name = "cprofile"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.takes_python_hook = config.cprofile
        self._calls: SharedProfile | None = None

    def start(self) -> None:
        if not self._config.cprofile:
            return
        if self._config.switches["with_stack"]:
            self.warnings.append("cprofile is ignored: with_stack needs the same hook of Python's")
            return
        # cProfile discards what a signal's handler raises while it names a C function.
        self._calls = SharedProfile(c_functions=False)
        if not self._calls.start():
            self.stop()
            self._calls = None
            self.warnings.append("cprofile is ignored: the job's own Python profiler is running")

    def stop(self) -> None:
        if self._calls is not None:
            self._calls.stop()

    def save(self, stem: Path) -> list[Path]:
        """Writes the profile and its listing.

        The first is what `python -m cProfile -o` would write.
        """
        if self._calls is None:
            return []
        binary, listing, text = Path(f"{stem}.prof"), Path(f"{stem}.prof.txt"), io.StringIO()
        stats = self._calls.stats(text)
        write_atomically(binary, marshal.dumps(vars(stats)["stats"]))
        stats.sort_stats(pstats.SortKey.CUMULATIVE).print_stats(_LINES)
        write_atomically(listing, text.getvalue().encode(errors="replace"))
        return [binary, listing]


_SHORTEST_NS = 100_000
_MOST_SPANS = 10_000


class GcCollector(Collector):
    """When Python's garbage collector ran, which Kineto does not note."""

    name = "gc"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._spans_ns: deque[tuple[int, int]] = deque(maxlen=_MOST_SPANS)
        self._undo = ExitStack()

    def start(self) -> None:
        gc_hooks.keep_spans(self._undo, self._spans_ns, _SHORTEST_NS)

    def stop(self) -> None:
        self._undo.close()

    def trace_header(self) -> dict[str, Any]:
        return {"collections_ns": list(self._spans_ns)}


# What grows during a window, and the allocator's own history of it.


class GrowingContainers(Collector):
    """It counts before and after the recorded steps, and only where memory is in question."""

    name = "holders"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._before: heap_scan.HeapScan | None = None
        self._after: heap_scan.HeapScan | None = None
        self._steps = counter.count
        self._workers = workers.HeapScanRequest()
        # It is None while workers have been asked, and none has answered.
        self._in_workers: list[trouble.Holder] | None = []

    def before_start(self) -> None:
        if self._config.profile_memory or meter.words[Word.MEMORY_GROWS]:
            self._workers.open()
            self._in_workers = None if self._workers.is_open else []
            self._before = heap_scan.take()

    def after_stop(self) -> None:
        if self._before is not None:
            self._after = heap_scan.take(earlier=self._before)
            self._steps = counter.count - self._steps

    def has_more(self) -> bool:
        return self._workers.is_open

    def go_on(self, wanted: Callable[[], bool]) -> None:
        while self._workers.may_yet_answer() and wanted():
            sleep(0.1)
        self._in_workers = self._workers.close()

    def forget(self) -> None:
        self._before = None

    def save(self, stem: Path) -> list[Path]:
        if self._before is None or self._after is None:
            return []
        holders = heap_scan.grown(self._before, self._after) + (self._in_workers or [])
        if not holders and self._in_workers is None:  # An empty list would say that nothing grows.
            return []
        document = trouble.Holders(trouble.VERSION, max(self._steps, 1), holders)
        write_atomically(path := Path(f"{stem}{trouble.HOLDERS_SUFFIX}"), encode_document(document))
        return [path]


class AllocatorSnapshot(Collector):
    name = "allocator"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._backend = current_backend()
        self._undo = ExitStack()
        self._snapshot: Any = None

    def before_start(self) -> None:
        if self._config.profile_memory:
            self._backend.record_memory_history(self._undo)

    def after_stop(self) -> None:
        with self._undo:
            if self._config.profile_memory:
                self._snapshot = self._backend.memory_snapshot()

    def after_close(self) -> None:
        self._undo.close()  # A window that was cut has had no `after_stop`.

    def save(self, stem: Path) -> list[Path]:
        if self._snapshot is None:
            return []
        import pickle  # Not before torch has loaded it, since its C part imports by itself.

        write_atomically(
            path := Path(f"{stem}{trouble.SNAPSHOT_SUFFIX}"), pickle.dumps(self._snapshot)
        )
        return [path]


_MOST_MESSAGES = 50_000


class Messages(Collector):
    """The peer and the size of each send and receive, which gloo's own events lack."""

    name = "messages"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._messages: deque[tuple[int, int, int]] = deque(maxlen=_MOST_MESSAGES)
        self._undo = ExitStack()

    def start(self) -> None:
        if (distributed := process_group()) is None or current_backend() is not CPU:
            return
        # For a group of a Python subclass, C++ would take our wrapper for its override.
        groups = list(distributed.distributed_c10d._world.pg_map)
        if all(type(group) is distributed.ProcessGroup for group in groups):
            for name in ("send", "recv", "recv_anysource"):
                patch(self._undo, distributed.ProcessGroup, name, self._noting)

    def _noting(self, applied: Patch) -> Callable[..., Any]:
        has_a_peer = "anysource" not in applied.original.__name__

        @patching.never_compiled
        @functools.wraps(applied.original)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if applied.on and not patching.is_tracing():
                with ignoring(Exception):
                    peer = process_group().get_global_rank(group, args[1]) if has_a_peer else -1
                    size = sum(tensor.numel() * tensor.element_size() for tensor in args[0])
                    self._messages.append((time_ns(), int(peer), int(size)))
            return applied.original(group, *args, **kwargs)

        return call

    def stop(self) -> None:
        self._undo.close()

    def trace_header(self) -> dict[str, Any]:
        return {"messages": list(self._messages)} if self._messages else {}


_SHORTEST_COLLECTION_NS = 1_000_000
# A step that is running when the time is up gets this many times as long again.
_PATIENCE = 2


class StackSamples(Collector):
    """Samples of the Python stacks: of the traced steps, and of a few seconds after them."""

    name = "samples"

    def __init__(self, config: Config, main_thread: tuple[int, int] | None = None) -> None:
        # The main thread is this one, unless Python's and the kernel's id of another are given.
        super().__init__(config)
        ident, self._native_id = main_thread or (get_ident(), get_native_id())
        self._sampler = Sampler(ident, self._native_id, JOB_PERIOD_S)
        self._has_steps = True
        self._settings = settings.of_the_training_thread(
            current_backend().device, identify(os.environ).local_size
        )
        self._loaders, self._lines = Loaders(), LineSamples(ident)
        self._loop: list[samples.Frame] = []
        self._periods: list[samples.SampledSteps] = []
        self._workers: list[samples.Process] = []
        self._collections_ns: deque[tuple[int, int]] = deque(maxlen=10_000)
        self._undo = ExitStack()
        self._thread: threads.Thread | None = None
        self._lines_thread: threads.Thread | None = None
        self._stopped_at: int | None = None

    def start(self) -> None:
        if self._stopped_at is not None:  # By a signal's handler, as the window opened.
            return
        self._loop = stacks.of_this_thread()
        first_step = counter.count

        def sample() -> None:
            with guarded(lambda why: self.warnings.append(f"no stack samples: {why}")):
                self._sample(first_step, lambda: self._stopped_at is None, traced=True)

        self._thread = threads.Thread("stepscope-sampler", sample)
        has_stacks = self._config.switches["with_stack"]
        if self._settings.device != "CPU" and self._config.detail == "full" and not has_stacks:
            self._lines_thread = threads.Thread("stepscope-lines", self._sample_the_lines)

    def _sample_the_lines(self) -> None:
        profile_hook.leave_trace()
        with guarded(lambda why: self.warnings.append(f"no lines behind kernels: {why}")):
            self._lines.run(lambda: self._stopped_at is None)

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = counter.count

    def forget(self) -> None:
        self.stop()
        if self._thread is not None and not self._thread.is_alive():
            self._undo.close()

    def after_close(self) -> None:
        for thread in filter(None, (self._thread, self._lines_thread)):
            thread.join()

    def has_more(self) -> bool:
        length_ns = self._config.sample_s * 1e9
        return any(window.end_ns - window.start_ns < length_ns for window in self._periods[:1])

    def go_on(self, wanted: Callable[[], bool]) -> None:
        """Samples a few plain steps too.

        Short steps give too few samples, and a profiler that closes takes a core.
        """
        length_s = self._config.sample_s
        ends_at, last_step = monotonic() + length_s, counter.count

        def go_on() -> bool:
            nonlocal last_step
            if (over_s := monotonic() - ends_at) < 0:
                last_step = counter.count
            return wanted() and counter.count == last_step and over_s < _PATIENCE * length_s

        if wanted():
            self._sample(counter.count, go_on, traced=False)

    def without_steps(self, go_on: Callable[[], bool]) -> None:
        """Samples by the clock, on a thread of ours, in place of `start` and `stop`."""
        self._has_steps = False
        self._sample(0, go_on, traced=False)

    def _sample(self, first_step: int, go_on: Callable[[], bool], *, traced: bool) -> None:
        profile_hook.leave_trace()
        modes = self._settings.debug_modes

        def look_and_go_on() -> bool:
            if settings.detects_anomalies() and samples.ANOMALY_DETECTION not in modes:
                modes.append(samples.ANOMALY_DETECTION)
            return go_on()

        request = workers.SampleRequest()
        with guarded(lambda why: request.problems.append(why)):
            request.open()
        try:
            with self._undo:
                self._loaders.watch(self._undo)
                gc_hooks.keep_spans(self._undo, self._collections_ns, _SHORTEST_COLLECTION_NS)
                cpu, began_ns = cpu_use.so_far(self._native_id), time_ns()
                others = cpu_use.of_other_threads(self._native_id, {})
                self._sampler.run(self._undo, look_and_go_on)
                ended_ns, cpu = time_ns(), cpu_use.difference(cpu, cpu_use.so_far(self._native_id))
            others = cpu_use.of_other_threads(self._native_id, others)
            steps = max((self._stopped_at or 0) - first_step, 0) if traced else None
            self._periods.append(
                samples.SampledSteps(traced, began_ns, ended_ns, first_step, steps, cpu, others)
            )
        finally:
            self._workers += request.close()
        if any(loader.num_workers for loader in self._loaders.seen.values()):
            self.warnings += [
                f"no samples of DataLoader workers: {why}" for why in request.problems
            ]

    def save(self, stem: Path) -> list[Path]:
        if not self._periods:
            return []
        cpu_use.add_to(self._settings)
        self._settings.dtypes = settings.dtypes()
        self.warnings += filter(None, [self._sampler.caveat])
        document = samples.Samples(
            version=samples.VERSION,
            job=self._sampler.process,
            loop=self._loop,
            periods=self._periods,
            collections_ns=list(self._collections_ns),
            workers=self._workers,
            loaders=list(self._loaders.seen.values()),
            settings=self._settings,
            without_steps=not self._has_steps,
            notes=[] if self._has_steps else self.warnings,
            lines=self._lines.lines(),
            syncs=[] if self._settings.device == "CPU" else _syncs(self._sampler.process),
        )
        write_atomically(path := Path(f"{stem}{samples.SUFFIX}"), encode_document(document))
        return [path]


def _syncs(process: samples.Process) -> list[int]:
    # The traced steps may hold no call of such a line, and then only its text tells.
    lines_of, found = cache(lambda file: Path(file).read_bytes().splitlines()), []
    for number in sorted({stack[-1] for stack in process.stacks if stack}):
        frame = process.frames[number]
        with suppress(OSError, ValueError, IndexError):
            if is_a_sync(lines_of(frame.file)[frame.line - 1].decode(errors="replace")):
                found.append(number)
    return found


# They start in this order, and stop in the reverse.
COLLECTORS: list[Callable[[Config], Collector]] = [
    GcCollector,
    Messages,
    StackSamples,
    CProfileCollector,
    GrowingContainers,
    AllocatorSnapshot,
]


class Collectors:
    """The collectors of one window. One that fails costs the window only its own part."""

    def __init__(self, config: Config, *, samples: bool = True) -> None:
        wanted = [make for make in COLLECTORS if samples or make is not StackSamples]
        # A look at values would spoil the times that they take.
        self._all = [] if config.numerics else [make(config) for make in wanted]
        self.going_on: list[Collector] = []
        self.take_python_hook = any(collector.takes_python_hook for collector in self._all)

    @property
    def warnings(self) -> list[str]:
        return [warning for collector in self._all for warning in dict.fromkeys(collector.warnings)]

    def before_start(self) -> None:
        for collector in self._all:
            with _noting_failure(collector):
                collector.before_start()

    def after_stop(self) -> None:
        for collector in self._all:
            with _noting_failure(collector):
                collector.after_stop()

    def start(self) -> None:
        for collector in self._all:
            with _noting_failure(collector):
                collector.start()

    def stop(self) -> None:
        for collector in reversed(self._all):
            with _noting_failure(collector):
                collector.stop()

    def after_close(self) -> None:
        for collector in self._all:
            with _noting_failure(collector):
                collector.after_close()
                if collector.has_more():
                    self.going_on.append(collector)

    def go_on(self, wanted: Callable[[], bool]) -> None:
        for collector in self.going_on:
            with _noting_failure(collector):
                collector.go_on(wanted)

    def forget(self) -> None:
        for collector in reversed(self._all):
            with _noting_failure(collector):
                collector.forget()

    def save(self, stem: Path, *, again: bool = False) -> dict[str, list[str]]:
        """Saves each collector's part, and returns the names of the files by collector."""
        files = {}
        for collector in self.going_on if again else self._all:
            with _noting_failure(collector):
                if saved := collector.save(stem):
                    files[collector.name] = [path.name for path in saved]
        return files

    def trace_header(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for collector in self._all:
            with _noting_failure(collector):
                entries |= collector.trace_header()
        return entries


def _noting_failure(collector: Collector) -> AbstractContextManager[None]:
    return guarded(
        lambda why: collector.warnings.append(f"the {collector.name} collector failed: {why}")
    )
