"""One rank's trace as columns, whichever profiler wrote it. Times are whole nanoseconds."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stepscope.analysis.model.ascend import AscendRecords
from stepscope.analysis.model.spans import Array, Spans

T = TypeVar("T", bound="Columns")
UNKNOWN = -1


class Kind(IntEnum):
    IGNORED = 0
    # On the host.
    OPERATOR = 1
    RANGE = 2
    RUNTIME = 3
    FRAME = 4
    COLLECTION = 5
    # On the device.
    COMPUTE = 6
    AI_CPU = 7
    COMMUNICATION = 8
    MEMORY = 9
    # Only while reading.
    ALLOCATION = 10
    PROCESS_NAME = 11
    BY_PROCESS = 12
    UNKNOWN_CATEGORY = 13
    CLOCK = 14
    LAUNCH_FLOW = 15
    KERNEL_FLOW = 16
    # On Ascend: from the call into CANN, which another thread makes, to the kernel.
    SUBMIT_FLOW = 17
    SUBMITTED_FLOW = 18
    # From a forward operator to its backward.
    FORWARD_FLOW = 19
    BACKWARD_FLOW = 20


DEVICE_KINDS = (Kind.COMPUTE, Kind.AI_CPU, Kind.COMMUNICATION, Kind.MEMORY)


@dataclass
class Columns:
    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self: T, rows: Any) -> T:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))


def _empty() -> Any:
    return field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass
class Events(Columns):
    start: Array = _empty()
    end: Array = _empty()
    name: Array = _empty()
    # A thread or a stream.
    track: Array = _empty()
    shape: Array = _empty()

    def spans(self, rows: Any = slice(None)) -> Spans:
        return Spans.of(self.start[rows], self.end[rows])


@dataclass
class DeviceEvents(Events):
    # When the host's call for it began and ended, or UNKNOWN.
    launch: Array = _empty()
    launch_end: Array = _empty()
    # The thread that made the call.
    caller: Array = _empty()

    @property
    def launch_or_start(self) -> Array:
        return np.where(self.launch == UNKNOWN, self.start, self.launch)


@dataclass
class Derivatives(Columns):
    """Holds when and on which thread each forward operator and its backward began, or UNKNOWN."""

    forward: Array = _empty()
    forward_track: Array = _empty()
    backward: Array = _empty()
    backward_track: Array = _empty()


@dataclass
class Allocations(Columns):
    time: Array = _empty()
    # Negative when freed.
    size: Array = _empty()
    address: Array = _empty()
    total: Array = _empty()
    device: Array = _empty()


class CallDetails(NamedTuple):
    """Describes a collective, a send or a receive. What is not known is empty, 0 or UNKNOWN."""

    name: str
    group: str
    members: tuple[int, ...]
    number: int
    peer: int
    bytes: int
    size: int


class Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        number = self[key] = len(self)
        return number


@dataclass
class Trace:
    names: list[tuple[str, Kind]]
    shapes: list[str]
    # Both are in the order of `nesting.in_call_order`.
    host: Events = field(default_factory=Events)
    frames: Events = field(default_factory=Events)
    device: DeviceEvents = field(default_factory=DeviceEvents)
    allocations: Allocations = field(default_factory=Allocations)
    collections: Spans = field(default_factory=Spans.of)
    derivatives: Derivatives = field(default_factory=Derivatives)
    # By shape, for operators whose FLOPs we count: the inputs' shapes, types and values as written.
    inputs: dict[int, tuple[bytes, bytes, bytes]] = field(default_factory=dict)
    # By an operator's start: the Python calls around it as written, the innermost first.
    call_stacks: dict[int, bytes] = field(default_factory=dict)
    ascend: AscendRecords = field(default_factory=AscendRecords)
    # By an event's start and end. A send and a receive may share those, and come in this order.
    call_details: dict[tuple[int, int], list[CallDetails]] = field(default_factory=dict)
    # In a file with several devices: this one, and its place among the file's ranks.
    device_id: int | str | None = None
    device_process: int | str | None = None
    rank_offset: int = 0
    is_ascend: bool = False
    # Its events are made from sums, and match nothing on another rank.
    has_only_totals: bool = False
    # For a source that gives its steps no ranges: their numbers, starts and ends.
    steps: list[tuple[int, int, int]] = field(default_factory=list)
    header: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def _kinds(self) -> Array:
        return np.array([kind for _, kind in self.names], np.uint8)

    def add_names(self, names: list[tuple[str, Kind]]) -> Array:
        """Returns their numbers."""
        self.names = self.names + names
        vars(self).pop("_kinds", None)
        return np.arange(len(self.names) - len(names), len(self.names))

    def text(self, name: Any) -> str:
        return self.names[int(name)][0]

    def of_kind(self, events: Events, *kinds: Kind) -> Array:
        return np.asarray(np.isin(self._kinds, kinds)[events.name])

    def named(self, events: Events, pattern: re.Pattern[str], *kinds: Kind) -> Array:
        """Marks the events that match the pattern, and are of one of the kinds if any are given."""
        hits = [(not kinds or k in kinds) and bool(pattern.search(t)) for t, k in self.names]
        return np.asarray(np.array(hits, bool)[events.name])

    @property
    def base_ns(self) -> int:
        """Gives the time since the epoch at which the trace's clock was at 0."""
        base = self.header.get("baseTimeNanoseconds")
        return base if isinstance(base, int) and 0 <= base < 2**63 else 0

    @property
    def device_name(self) -> str | None:
        with suppress(LookupError, TypeError, AttributeError):
            listed = self.header["deviceProperties"]
            return str(
                next((d for d in listed if d.get("id") == self.device_process), listed[0])["name"]
            )
        return None

    @property
    def ours(self) -> dict[str, Any]:
        """Gives what stepscope wrote into the header, if it took this trace."""
        ours = self.header.get("stepscope")
        return ours if isinstance(ours, dict) else {}


def nanoseconds(text: str) -> int:
    """Converts microseconds that have more digits than a float holds."""
    whole, _, fraction = text.strip().partition(".")
    if whole.isdecimal() and (fraction.isdecimal() or not fraction):
        return int(whole + fraction[:3].ljust(3, "0"))
    return round(float(text) * 1000)
