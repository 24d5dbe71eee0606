"""Saves where a rank stands as soon as it is overdue, long before a time-out ends the job."""

import linecache
import sys
import time
from collections.abc import Callable
from time import monotonic

from stepscope.base.guard import guarded
from stepscope.base.thread_states import current_stacks, innermost_variable
from stepscope.base.threads import Worker
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.sampling import workers
from stepscope.sampling.stacks import describe
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.steps.selection import selection
from stepscope.store import stacks, trouble
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.samples import Frame
from stepscope.store.trouble import Stall, WorkerStack, shortened_stack
from stepscope.watch import flight_recorder
from stepscope.watch.health import Health

_WORKERS_ANSWER_WITHIN_S = 1.2
_RECORDER_ANSWERS_WITHIN_S = 1.0
_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}


class StallEvidence:
    def __init__(self, context: Context, writer: ControlWriter, health: Health) -> None:
        self._context, self._writer, self._health = context, writer, health
        self._saved: tuple[float, float] | None = None
        self._asking: tuple[workers.Request, Stall, float] | None = None
        self._recorder: Worker | None = None

    def poll(self, also_save: Callable[[], None] = lambda: None) -> None:
        """Again each time that the stall has doubled, since other ranks may have moved on."""
        if self._asking is not None and monotonic() > self._asking[2]:
            self._add_the_workers()
        quiet_s, saved = self._health.quiet_s, self._saved
        is_new = saved is None or saved[0] != counter.ticked_at or quiet_s > 2 * saved[1]
        if self._health.overdue and is_new and self._asking is None:
            self._saved = counter.ticked_at, quiet_s
            also_save()
            self._save()

    def close(self) -> None:
        if self._asking is not None:
            self._asking[0].close()

    def _save(self) -> None:
        calls = current_stacks().get(meter.thread, [])
        frames = shortened_stack([describe(*call) for call in reversed(calls)])
        line = linecache.getline(frames[-1].file, frames[-1].line).strip() if frames else ""
        stall = Stall(trouble.VERSION, time.time(), counter.count, frames, line, _peer(frames))
        stall.handling = _exception_in_flight()
        self._write(trouble.STALL, stall)
        if any(frame.module.startswith("torch.utils.data") for frame in frames):
            with guarded(self._warn):
                request = workers.Request()
                if not request.is_open():
                    request.open()
                    self._asking = request, stall, monotonic() + _WORKERS_ANSWER_WITHIN_S
                else:  # A window has them, and does not end while the job stands still.
                    stall.workers = _last_stacks(request)
                    self._write(trouble.STALL, stall)
        if selection.captured is None:  # To ask the device would spoil the capture of a graph.
            with guarded(self._warn):
                self._recorder = self._recorder or Worker("stepscope-flight-recorder")
                dump = self._recorder.call(flight_recorder.dump, _RECORDER_ANSWERS_WITHIN_S)
                if dump is not None:
                    self._write(trouble.COLLECTIVES, dump | {"step": stall.step})

    def _add_the_workers(self) -> None:
        assert self._asking is not None
        (request, stall, _), self._asking = self._asking, None
        stall.workers = _last_stacks(request)
        request.close()
        self._write(trouble.STALL, stall)

    def _write(self, kind: str, document: object) -> None:
        name = stacks.file_name(self._context.run, self._context.identity.rank, kind)
        content = encode_document(document)
        self._writer.write(stacks.FOLDER, lambda home: write_atomically(home / name, content))

    def _warn(self, why: str) -> None:
        self._context.event_log.warn(f"some evidence of a stall is missing: {why}", loud=False)


def _last_stacks(request: workers.Request) -> list[WorkerStack]:
    return [
        WorkerStack(
            process.pid,
            shortened_stack([process.frames[n] for n in process.stacks[thread.stack[-1]]]),
        )
        for process in request.so_far()
        for thread in process.threads
        if thread.stack
    ]


def _exception_in_flight() -> str:
    """With no call of the job's own `__str__`."""
    found: object = sys._current_exceptions().get(meter.thread)
    error = found[1] if isinstance(found, tuple) else found
    if not isinstance(error, BaseException):
        return ""
    texts = [text[:200] for text in error.args if type(text) is str]
    return ": ".join([type(error).__name__, *texts[:1]])


def _peer(frames: list[Frame]) -> int | None:
    """gloo's flight recorder has no sends and receives."""
    if not frames or frames[-1].module != "torch.distributed.distributed_c10d":
        return None
    name = _PEER_ARGUMENTS.get(frames[-1].function)
    peer = None if name is None else innermost_variable(meter.thread, name)
    return peer if type(peer) is int else None
