"""Lets a DataLoader worker notice that its parent wants samples.

Between batches, and at most five times a second, it looks for a folder in shared memory, which
cannot hang. Until that exists it has no thread of ours, and has imported no sampler.
"""

import functools
import os
import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from types import ModuleType
from typing import Any

from stepscope.base import threads
from stepscope.base.guard import guarded
from stepscope.base.import_hooks import when_imported
from stepscope.base.signal_errors import ignoring
from stepscope.sampling.request_folder import request_folder

_LOOK_EVERY_S = 0.2


@functools.cache
def install() -> None:
    when_imported("torch.utils.data._utils.worker", _hook)


def _hook(module: ModuleType) -> None:
    """Only a worker makes this call, first of all and with every way of starting it."""
    signal_handling = module.signal_handling
    original = signal_handling._set_worker_signal_handlers

    def set_worker_signal_handlers() -> Any:
        with guarded(lambda why: None):  # The report says that the workers were not seen.
            listen = _Listener().look
            listen()
            module.ManagerWatchdog.is_alive = _after(listen, module.ManagerWatchdog.is_alive)
        return original()

    signal_handling._set_worker_signal_handlers = set_worker_signal_handlers


def _after(listen: Callable[[], None], original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def is_alive(watchdog: Any) -> bool:
        listen()
        return original(watchdog)

    return is_alive


class _Listener:
    def __init__(self) -> None:
        self._folder = request_folder(sys.modules["multiprocessing"].parent_process().pid)
        self._look_at = 0.0
        self._thread: threads.Thread | None = None

    def look(self) -> None:
        if (now := monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY_S
        if os.access(self._folder, os.W_OK) and not (self._thread and self._thread.is_alive()):
            with ignoring(RuntimeError):
                sample = functools.partial(self._sample, get_ident())
                self._thread = threads.Thread("stepscope-sampler", sample)

    def _sample(self, fetching_thread: int) -> None:
        with guarded(self._give_up):
            from stepscope.sampling import workers

            workers.sample_into(self._folder, fetching_thread)

    def _give_up(self, why: str) -> None:
        self._look_at = float("inf")
        with ignoring(OSError), open(f"{self._folder}/{os.getpid()}.failed", "w") as file:
            file.write(why)
