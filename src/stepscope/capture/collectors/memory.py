"""What grows during a window, and the allocator's own history of it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stepscope.backends.registry import current_backend
from stepscope.base.threads import sleep
from stepscope.capture.collectors.collector import Collector
from stepscope.config.model import Config
from stepscope.sampling import heap_scan, worker_heap_scan
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.steps.shared_memory import Word
from stepscope.store import trouble
from stepscope.store.files import encode_document, write_atomically


class GrowingContainers(Collector):
    """It counts before and after the recorded steps, and only where memory is in question."""

    name = "holders"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._before: heap_scan.HeapScan | None = None
        self._after: heap_scan.HeapScan | None = None
        self._steps = counter.count
        self._workers = worker_heap_scan.Request()

    def before_start(self) -> None:
        if self._config.profile_memory or meter.words[Word.MEMORY_GROWS]:
            self._workers.open()
            self._before = heap_scan.take()

    def after_stop(self) -> None:
        if self._before is not None:
            self._after = heap_scan.take(earlier=self._before)
            self._steps = counter.count - self._steps

    def after_close(self, wanted: Callable[[], bool]) -> None:
        while self._workers.may_yet_answer() and wanted():
            sleep(0.1)

    def forget(self) -> None:
        self._before = None

    def save(self, stem: Path) -> list[Path]:
        in_workers = self._workers.close()
        if self._before is None or self._after is None:
            return []
        holders = heap_scan.grown(self._before, self._after) + in_workers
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

    def after_close(self, wanted: Callable[[], bool]) -> None:
        self._undo.close()  # A window that was cut has had no `after_stop`.

    def save(self, stem: Path) -> list[Path]:
        if self._snapshot is None:
            return []
        import pickle  # Not before torch has loaded it, since its C part imports by itself.

        write_atomically(
            path := Path(f"{stem}{trouble.SNAPSHOT_SUFFIX}"), pickle.dumps(self._snapshot)
        )
        return [path]
