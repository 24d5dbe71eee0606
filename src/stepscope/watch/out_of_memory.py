"""Saves the allocator's state when it refuses a request, before the job sees the error."""

import pickle
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from time import monotonic
from traceback import walk_stack
from typing import Any

from stepscope.backends.registry import current_backend
from stepscope.base.guard import guarded
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.sampling.continuous import ContinuousSampler
from stepscope.sampling.stacks import describe
from stepscope.steps.counter import counter
from stepscope.store import stacks, trouble
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.trouble import OutOfMemory, shortened_stack
from stepscope.watch import memory_use

# A search for a batch size, or for a convolution's workspace, is refused again and again.
_AT_ONCE, _THEN_EVERY_S = 3, 30.0


class OutOfMemoryObserver:
    def __init__(self, sampler: ContinuousSampler) -> None:
        self._sampler = sampler
        self._attached = False
        self.on = True
        self._count = 0
        self._saved_at = 0.0
        self._unwritten: deque[tuple[OutOfMemory, Any]] = deque(maxlen=1)

    def attach(self) -> None:
        """Once the job has initialised a device. It cannot be undone."""
        if not self._attached and (backend := current_backend()).runtime is not None:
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
        calls = [frame for frame, _ in walk_stack(sys._getframe())][::-1]
        frames = [describe(f.f_code, f.f_lasti, f.f_globals.get("__name__")) for f in calls]
        del calls
        # Autograd's own threads have no Python stack.
        frames = shortened_stack(frames) or shortened_stack(self._sampler.last_stack)
        used = memory_use.now(device, requested)
        event = OutOfMemory(trouble.VERSION, time.time(), counter.count, self._count, frames, used)
        self._unwritten.append((event, None))
        self._unwritten.append((event, current_backend().memory_snapshot()))

    def write(self, context: Context, writer: ControlWriter) -> None:
        """Off the training thread."""
        if self._unwritten:
            event, snapshot = self._unwritten.popleft()
            files = {trouble.OUT_OF_MEMORY: encode_document(event)}
            files |= {trouble.SNAPSHOT: pickle.dumps(snapshot)} if snapshot else {}
            for kind, content in files.items():
                name = stacks.file_name(context.run, context.identity.rank, kind)
                writer.write(stacks.FOLDER, partial(_write, name, content))


def _write(name: str, content: bytes, home: Path) -> None:
    write_atomically(home / name, content)
