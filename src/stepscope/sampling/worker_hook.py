"""Lets a DataLoader worker notice that its parent wants samples.

A thread looks for a folder in shared memory, which cannot hang, four times a second. So a worker
that is stuck in one batch still answers. Until that folder exists, no sampler is imported.
"""

import functools
import os
import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic, sleep
from types import ModuleType
from typing import Any

from stepscope.base import threads
from stepscope.base.guard import guarded
from stepscope.base.import_hooks import when_imported
from stepscope.base.signal_errors import ignoring
from stepscope.sampling.request_folder import census_folder, request_folder

_LOOK_EVERY_S = 0.25
# The process in which a listener runs.
_listening = 0


@functools.cache
def install() -> None:
    when_imported("torch.utils.data._utils.worker", _hook)


def _hook(module: ModuleType) -> None:
    """Only a worker makes this call, first of all and with every way of starting it."""
    signal_handling = module.signal_handling
    original = signal_handling._set_worker_signal_handlers

    def set_worker_signal_handlers() -> Any:
        listen_in_this_worker(get_ident())
        return original()

    signal_handling._set_worker_signal_handlers = set_worker_signal_handlers


def listen_in_this_worker(fetching_thread: int) -> None:
    global _listening
    watchdog = sys.modules["torch.utils.data._utils.worker"].ManagerWatchdog
    if _listening != os.getpid():
        _listening = os.getpid()
        with guarded(lambda why: None):  # The report says that the workers were not seen.
            listen = _Listener(fetching_thread).between_batches
            watchdog.is_alive = _after(listen, watchdog.is_alive)


def _after(listen: Callable[[], None], original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def is_alive(watchdog: Any) -> bool:
        listen()
        return original(watchdog)

    return is_alive


class _Listener:
    def __init__(self, fetching_thread: int) -> None:
        parent = sys.modules["multiprocessing"].parent_process().pid
        self._folder, self._census = request_folder(parent), census_folder(parent)
        self._look_at = 0.0
        threads.Thread("stepscope-sampler", functools.partial(self._listen, fetching_thread))

    def between_batches(self) -> None:
        if (now := monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY_S
        if os.access(self._census, os.W_OK):
            with guarded(lambda why: None):
                from stepscope.sampling import worker_census

                worker_census.answer(self._census)

    def _listen(self, fetching_thread: int) -> None:
        with guarded(self._give_up):
            while True:
                if os.access(self._folder, os.W_OK):
                    from stepscope.sampling import workers

                    workers.sample_into(self._folder, fetching_thread)
                else:
                    sleep(_LOOK_EVERY_S)

    def _give_up(self, why: str) -> None:
        with ignoring(OSError), open(f"{self._folder}/{os.getpid()}.failed", "w") as file:
            file.write(why)
