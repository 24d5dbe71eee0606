"""Samples of the Python stacks: of the traced steps, and of a few seconds after them."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from time import monotonic, time_ns

from stepscope.backends import python_hook
from stepscope.backends.registry import current_backend
from stepscope.base import gc_timing, threads
from stepscope.base.guard import guarded
from stepscope.base.sync_lines import is_a_sync
from stepscope.base.unpatched import get_ident, get_native_id
from stepscope.capture.collectors.collector import Collector
from stepscope.config.model import Config
from stepscope.host import cpu_use
from stepscope.runtime.identity import identify
from stepscope.sampling import settings, stacks, workers
from stepscope.sampling.line_samples import LineSamples
from stepscope.sampling.loaders import Loaders
from stepscope.sampling.sampler import JOB_PERIOD_S, Sampler
from stepscope.steps.counter import counter
from stepscope.store import samples
from stepscope.store.files import encode_document, write_atomically

_SHORTEST_COLLECTION_NS = 1_000_000
# A step that is running when the time is up gets this many times as long again.
_PATIENCE = 2


class StackSamples(Collector):
    name = "samples"

    def __init__(self, config: Config, main_thread: tuple[int, int] | None = None) -> None:
        """The main thread is this one, unless Python's and the kernel's id of another are given."""
        super().__init__(config)
        ident, self._native_id = main_thread or (get_ident(), get_native_id())
        self._sampler = Sampler(ident, self._native_id, JOB_PERIOD_S)
        self._has_steps = True
        self._settings = settings.of_the_training_thread(
            current_backend().device, identify(os.environ).local_size
        )
        self._loaders, self._lines = Loaders(), LineSamples(ident)
        self._loop: list[samples.Frame] = []
        self._periods: list[samples.Period] = []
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
        python_hook.leave_trace()
        with guarded(lambda why: self.warnings.append(f"no lines behind kernels: {why}")):
            self._lines.run(lambda: self._stopped_at is None)

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = counter.count

    def forget(self) -> None:
        self.stop()
        if self._thread is not None and not self._thread.is_alive():
            self._undo.close()

    def after_close(self, wanted: Callable[[], bool]) -> None:
        """Short steps give too few samples, and a profiler that closes takes a core."""
        for thread in filter(None, (self._thread, self._lines_thread)):
            thread.join()
        length_s = self._config.sample_s
        if (
            not self._periods
            or self._periods[0].end_ns - self._periods[0].start_ns >= length_s * 1e9
        ):
            return
        ends_at, last_step = monotonic() + length_s, counter.count

        def go_on() -> bool:
            nonlocal last_step
            if (over_s := monotonic() - ends_at) < 0:
                last_step = counter.count
            return wanted() and counter.count == last_step and over_s < _PATIENCE * length_s

        if wanted():
            self._sample(counter.count, go_on, traced=False)

    def without_steps(self, go_on: Callable[[], bool]) -> None:
        """In place of `start` and `stop`, on a thread of ours."""
        self._has_steps = False
        self._sample(0, go_on, traced=False)

    def _sample(self, first_step: int, go_on: Callable[[], bool], *, traced: bool) -> None:
        python_hook.leave_trace()
        modes = self._settings.debug_modes

        def look_and_go_on() -> bool:
            if settings.detects_anomalies() and samples.ANOMALY_DETECTION not in modes:
                modes.append(samples.ANOMALY_DETECTION)
            return go_on()

        request = workers.Request()
        with guarded(lambda why: request.problems.append(why)):
            request.open()
        try:
            with self._undo:
                self._loaders.watch(self._undo)
                gc_timing.keep_spans(self._undo, self._collections_ns, _SHORTEST_COLLECTION_NS)
                cpu, began_ns = cpu_use.so_far(self._native_id), time_ns()
                others = cpu_use.of_other_threads(self._native_id, {})
                self._sampler.run(self._undo, look_and_go_on)
                ended_ns, cpu = time_ns(), cpu_use.difference(cpu, cpu_use.so_far(self._native_id))
            others = cpu_use.of_other_threads(self._native_id, others)
            steps = max((self._stopped_at or 0) - first_step, 0) if traced else None
            self._periods.append(
                samples.Period(traced, began_ns, ended_ns, first_step, steps, cpu, others)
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
    """The traced steps may hold no call of such a line, and then only its text tells."""
    lines_of, found = cache(lambda file: Path(file).read_bytes().splitlines()), []
    for number in sorted({stack[-1] for stack in process.stacks if stack}):
        frame = process.frames[number]
        with suppress(OSError, ValueError, IndexError):
            if is_a_sync(lines_of(frame.file)[frame.line - 1].decode(errors="replace")):
                found.append(number)
    return found
