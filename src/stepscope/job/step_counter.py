"""The hot path: all that an idle step touches. It counts, and writes one record to the ring."""

from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Protocol

from stepscope.job.patching import never_compiled, outside_compiler
from stepscope.protocol.shared_memory import RECORD, RING_AT, SLOTS, WORDS_BYTES, Word, words_in
from stepscope.util.unpatched import get_ident, get_native_id

# The watch's part of every step: running totals, copied into a ring at each tick.


_pack, _SIZE = RECORD.pack_into, RECORD.size
_WRITTEN = Word.RECORDS_WRITTEN


class DeviceMarks(Protocol):
    def mark(self, ended_phase: str) -> None: ...

    def step_ended(self, count: int) -> None: ...


class StepCount(Protocol):
    def drew(self, batch: object, began: float, iterator: object) -> None: ...

    def goes_back_from(self, roots: object) -> None: ...

    def went_back(self) -> None: ...


class ValueProbe(Protocol):
    def note(self, series: int, value: object) -> None: ...


class Updates(Protocol):
    def before_update(self, has_a_closure: bool) -> None: ...

    def after_update(self, optimizer: object) -> None: ...


class Meter:
    """Totals only grow, so the training thread resets nothing and the reader takes differences."""

    __slots__ = (
        "backward_cpu_s",
        "backward_s",
        "before_backward_s",
        "data_s",
        "device",
        "gc_s",
        "inspector",
        "is_traced",
        "mark",
        "memory",
        "on",
        "optimizer_s",
        "thread",
        "values",
        "words",
        "work",
        "written",
    )

    def __init__(self) -> None:
        self.thread = 0
        # When a step, a backward pass or an optimizer last ended.
        self.mark = 0.0
        self.data_s = self.before_backward_s = self.backward_s = self.backward_cpu_s = 0.0
        self.optimizer_s = self.gc_s = 0.0
        self.stop_sharing()

    def stop_sharing(self) -> None:
        """Keeps the words private: until there is a monitor, and in the child of a fork."""
        self.on = self.is_traced = False
        self.device: DeviceMarks | None = None
        # Only during a step whose work is counted.
        self.work: StepCount | None = None
        self.values: ValueProbe | None = None
        # Only while a window looks at values.
        self.inspector: Updates | None = None
        self.written = 0
        self.memory = memoryview(bytearray(WORDS_BYTES))
        self.words = words_in(self.memory)
        self.words[Word.CHORES_AT] = float("inf")

    def share(self, memory: memoryview) -> None:
        memory[: len(self.memory)] = self.memory
        self.memory, self.words = memory, words_in(memory)

    def trains_on(self, ident: int, native_id: int) -> None:
        self.thread, self.words[Word.THREAD] = ident, native_id

    @never_compiled
    def record(self, count: int, now: float) -> None:
        written = self.written
        _pack(
            self.memory,
            RING_AT + written % SLOTS * _SIZE,
            count,
            now,
            self.data_s,
            self.before_backward_s,
            self.backward_s,
            self.optimizer_s,
            self.gc_s,
            thread_time(),
            self.backward_cpu_s,
        )
        self.words[_WRITTEN] = self.written = written + 1
        self.mark = now
        if get_ident() != self.thread:
            outside_compiler(self.trains_on, get_ident(), get_native_id())
        if (device := self.device) is not None:
            outside_compiler(device.step_ended, count)


meter = Meter()


# The step count: all that an idle tick touches.


_STEP, _ENDED_AT, _CHORES_AT = Word.STEP, Word.STEP_ENDED_AT, Word.CHORES_AT


class StepCounter:
    __slots__ = ("count", "on_wake", "ticked_at", "wake_at")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self.ticked_at = 0.0
        self.wake_at: float = float("inf")
        self.on_wake: Callable[[], None] = lambda: None


counter = StepCounter()


@never_compiled
def tick() -> None:
    now = perf_counter()
    words = meter.words
    # With no call between these lines, no other thread sees one without the other.
    words[_ENDED_AT] = counter.ticked_at = now
    words[_STEP] = counter.count = count = counter.count + 1
    if meter.on:
        meter.record(count, now)
    if count >= counter.wake_at or now >= words[_CHORES_AT]:
        outside_compiler(counter.on_wake)
