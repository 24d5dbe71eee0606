"""The memory that a process shares with its monitor: a page of words, and then two rings.

Each word is a double, and has one writer. Times are those of `time.perf_counter`, which on Linux is
the same clock in every process.
"""

import struct
from typing import Final, NamedTuple, Protocol

# A step that no job reaches.
NEVER = 1 << 62


class Word:
    """The index of each. They are no enum, since every step reads them."""

    # The job writes these.
    STEP: Final = 0
    STEP_ENDED_AT: Final = 1
    RECORDS_WRITTEN: Final = 2
    # The first record since the watch was last turned on.
    FIRST_RECORD: Final = 3
    # The kernel's id of the training thread.
    THREAD: Final = 4
    # These two change with each batch, and with each backward pass or replay of a graph.
    BATCH_AT: Final = 5
    WORK_AT: Final = 6
    COLLECTING: Final = 7
    DETECTS_ANOMALIES: Final = 8
    # Negative with no device.
    DEVICE_BYTES: Final = 9
    # Since when the link's thread has been in a call that may block, or 0.
    IN_A_CALL: Final = 10
    # The first step to end after this time does the chores. Either side may bring it forward.
    CHORES_AT: Final = 11
    # The monitor writes these. A time of 0 is not known.
    MONITOR: Final = 12
    HEARTBEAT_AT: Final = 13
    RECORDS_READ: Final = 14
    STEP_S: Final = 15
    USUAL_STEP_S: Final = 16
    FASTEST_STEP_S: Final = 17
    MEMORY_GROWS: Final = 18
    # The status says that the process has exited.
    MAY_EXIT: Final = 19
    # The job writes whether the device's times of its steps are to come.
    TIMES_THE_DEVICE: Final = 20
    # And how often the device's allocator has had to empty its cache.
    ALLOCATOR_RETRIES: Final = 21
    # Of the ring of values. The job writes the first, and the monitor the second.
    VALUES_WRITTEN: Final = 22
    VALUES_READ: Final = 23


class ValueKind:
    """What a value in the ring is. The first four are those of `store.numerics.SERIES`."""

    LOSS: Final = 0
    GRAD_NORM: Final = 1
    SCALE: Final = 2
    LEARNING_RATE: Final = 3
    FINITE_WEIGHTS: Final = 4


class Words(Protocol):
    def __getitem__(self, index: int, /) -> float: ...

    def __setitem__(self, index: int, value: float, /) -> None: ...


WORDS_BYTES = 256
# The C library stores the exit code here, after Python has ended: a mark, and then the code.
EXIT_CODE_AT, EXIT_CODE = WORDS_BYTES, struct.Struct("HB")
# Once Python has ended, a process waits this long at most for its alert and its mirror.
EXIT_WAITS_S = 8.0
RING_AT = 4096
# The step count, the time, and then the running totals of the step log's other columns.
RECORD = struct.Struct("9d")
SLOTS = 1 << 16
VALUES_AT = RING_AT + SLOTS * RECORD.size
# The step, the series and the value.
VALUE, VALUE_SLOTS = struct.Struct("3d"), 1 << 16
SIZE = VALUES_AT + VALUE_SLOTS * VALUE.size


def words_in(memory: memoryview) -> Words:
    return memory[:WORDS_BYTES].cast("d")


class GilLayout(NamedTuple):
    """Where a process keeps its GIL, and how the holder's thread is found from there."""

    address: int
    size: int
    # Of the pthread's address within Python's state of a thread.
    ident_offset: int
    # Of the kernel's id for the thread within that pthread.
    native_id_offset: int
