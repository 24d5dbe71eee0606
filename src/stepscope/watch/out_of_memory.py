"""Saves the allocator's state when it refuses a request, before the job sees the error."""

import time
from collections.abc import Callable
from functools import partial
from time import monotonic

from stepscope.backends.backend import Backend
from stepscope.backends.registry import ACCELERATORS, current_backend
from stepscope.base.guard import guarded
from stepscope.channel.messages import Refusal
from stepscope.sampling import stacks
from stepscope.steps.counter import counter
from stepscope.store import trouble
from stepscope.store.trouble import OutOfMemory, shortened_stack
from stepscope.watch import memory_use

# A search for a batch size, or for a convolution's workspace, is refused again and again.
_AT_ONCE, _THEN_EVERY_S = 3, 30.0


class OutOfMemoryObserver:
    def __init__(self, on_refusal: Callable[[Refusal], None]) -> None:
        self._on_refusal = on_refusal
        self._attached = False
        self.on = True
        self._count = 0
        self._saved_at = 0.0

    def attach_when_initialised(self) -> None:
        for backend in ACCELERATORS:
            with guarded(lambda why: None):
                if backend.runtime is not None and backend.installed():
                    backend.when_initialised(partial(self._attach_to, backend))

    def attach(self) -> None:
        """Once the job has initialised a device. It cannot be undone."""
        if not self._attached and (backend := current_backend()).runtime is not None:
            self._attach_to(backend)

    def _attach_to(self, backend: Backend) -> None:
        if self.on and not self._attached:
            self._attached = True
            with guarded(lambda why: None):
                backend.on_out_of_memory(self._refused)

    def _refused(self, device: int, requested: int, *_: int) -> None:
        """On the thread that asked. What it raises would take the place of the job's error."""
        self._count += 1
        if self.on and (self._count <= _AT_ONCE or monotonic() - self._saved_at > _THEN_EVERY_S):
            self._saved_at = monotonic()
            with guarded(lambda why: None):
                self._note(device, requested)

    def _note(self, device: int, requested: int) -> None:
        import pickle  # Not before torch has loaded it, since its C part imports by itself.

        frames, used = shortened_stack(stacks.of_this_thread()), memory_use.now(device, requested)
        event = OutOfMemory(trouble.VERSION, time.time(), counter.count, self._count, frames, used)
        snapshot = None
        with guarded(lambda why: None):
            snapshot = current_backend().memory_snapshot()
        self._on_refusal(Refusal(event, pickle.dumps(snapshot) if snapshot else None))
