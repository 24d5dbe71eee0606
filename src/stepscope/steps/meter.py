"""The watch's part of every step: running totals, copied into a ring at each tick."""

import struct
from threading import get_ident
from time import thread_time
from typing import Protocol

from stepscope.base.dynamo import never_compiled, outside_compiler

RECORD = struct.Struct("9d")
SLOTS = 1 << 16
_pack, _SIZE = RECORD.pack_into, RECORD.size


class DeviceMarks(Protocol):
    def mark(self, ended_phase: str) -> None: ...

    def step_ended(self, count: int) -> None: ...


class Meter:
    """Totals only grow, so the training thread resets nothing and the reader takes differences."""

    __slots__ = (
        "backward_cpu_s",
        "backward_s",
        "before_backward_s",
        "data_s",
        "device",
        "gc_s",
        "mark",
        "on",
        "optimizer_s",
        "replays",
        "ring",
        "thread",
        "written",
    )

    def __init__(self) -> None:
        self.on = False
        self.ring = bytearray()
        self.written = 0
        self.thread = 0
        # When a step, a backward pass or an optimizer last ended.
        self.mark = 0.0
        self.data_s = self.before_backward_s = self.backward_s = self.backward_cpu_s = 0.0
        self.optimizer_s = self.gc_s = 0.0
        self.replays = 0
        self.device: DeviceMarks | None = None

    @never_compiled
    def record(self, count: int, now: float) -> None:
        _pack(
            self.ring,
            self.written % SLOTS * _SIZE,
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
        self.written += 1
        self.mark = now
        self.thread = get_ident()
        if (device := self.device) is not None:
            outside_compiler(device.step_ended, count)


meter = Meter()
