"""Makes a DataLoader worker known to the monitor, and lets it see requests between its batches.

The worker has no thread of ours. It gets one only for a window in which the monitor cannot read it.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from time import monotonic
from types import ModuleType
from typing import Any

from stepscope.job.native import thread_states
from stepscope.job.patching import FOR_GOOD, around, patch
from stepscope.protocol import notes
from stepscope.util import libc, threads
from stepscope.util.guard import guarded
from stepscope.util.import_hooks import when_imported
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import get_ident, get_native_id

_LOOK_EVERY_S = 0.25
# The process in which a listener runs.
_listening = 0


@functools.cache
def install() -> None:
    when_imported("torch.utils.data._utils.worker", _hook)


def _hook(module: ModuleType) -> None:
    # Only a worker makes this call, first of all and with every way of starting it.
    patch(FOR_GOOD, module.signal_handling, "_set_worker_signal_handlers", around(_starting))


def _starting(original: Callable[[], Any]) -> Any:
    listen_in_this_worker()
    return original()


def listen_in_this_worker() -> None:
    global _listening
    worker = sys.modules["torch.utils.data._utils.worker"]
    if _listening != os.getpid():
        _listening = os.getpid()
        with guarded(lambda why: None):  # The report says that the workers were not seen.
            listener = _Listener()
            patch(FOR_GOOD, worker.ManagerWatchdog, "is_alive", around(listener.between_batches))
            patch(FOR_GOOD, worker.ExceptionWrapper, "__init__", around(_failing))
            listener.announce()


def _failing(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    with guarded(lambda why: None):
        from stepscope.job.sampling import workers

        workers.note_failed_fetch()


class _Listener:
    def __init__(self) -> None:
        parent = sys.modules["multiprocessing"].parent_process().pid
        self._request = notes.request_folder(parent)
        self._heap_scan = notes.heap_scan_folder(parent)
        self._workers = notes.workers_folder(parent)
        self._pid = os.getpid()
        self._look_at = 0.0
        self._is_announced = False
        self._sampler: threads.Thread | None = None

    def announce(self) -> None:
        with ignoring(OSError):  # The parent makes the folder once it has a model.
            libc.allow_reading_by(int(os.readlink(f"{self._workers}/{notes.MONITOR}")))
        if not self._is_announced and os.access(self._workers, os.W_OK):
            with open(f"{self._workers}/{self._pid}", "w") as file:
                file.write(json.dumps(thread_states.gil_layout()))
            self._is_announced = True

    def between_batches(self, is_alive: Callable[[Any], bool], watchdog: Any) -> bool:
        if (now := monotonic()) >= self._look_at and self._pid == os.getpid():
            self._look_at = now + _LOOK_EVERY_S
            with guarded(lambda why: None):
                self._look()
        return is_alive(watchdog)

    def _look(self) -> None:
        self.announce()
        is_sampling = self._sampler is not None and self._sampler.is_alive()
        if not is_sampling and os.access(f"{self._request}/{notes.FROM_INSIDE}", os.F_OK):
            sample = functools.partial(self._sample, get_ident(), get_native_id())
            self._sampler = threads.Thread("stepscope-sampler", sample)
        if os.access(self._heap_scan, os.W_OK):
            from stepscope.job.sampling import workers

            workers.answer_heap_scan(self._heap_scan)

    def _sample(self, ident: int, native_id: int) -> None:
        with guarded(self._give_up):
            from stepscope.job.sampling import workers

            workers.sample_into(self._request, ident, native_id)

    def _give_up(self, why: str) -> None:
        with ignoring(OSError), open(f"{self._request}/{self._pid}.failed", "w") as file:
            file.write(why)
