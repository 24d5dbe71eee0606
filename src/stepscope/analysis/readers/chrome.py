"""Reads a Kineto trace, or Ascend's trace_view.json, into columns."""

import math
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.nesting import in_call_order
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.trace import (
    UNKNOWN,
    Allocations,
    DeviceEvents,
    Events,
    Kind,
    Numbering,
    Trace,
    nanoseconds,
)
from stepscope.analysis.readers.json_stream import EventStream, NotATrace, Progress
from stepscope.analysis.readers.labels import Labels
from stepscope.errors import StepscopeError

_LATEST_US = 4e15
_MOST_SHAPES = 200_000


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: int = UNKNOWN
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=msgspec.Raw())
    task: str = msgspec.field(name="Task Type", default="")
    event_type: str = ""
    size: int = msgspec.field(name="Bytes", default=0)
    address: int = msgspec.field(name="Addr", default=0)
    total: int = msgspec.field(name="Total Allocated", default=0)
    device: int = msgspec.field(name="Device Id", default=UNKNOWN)
    name: Any = None


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | str = math.nan
    dur: float | str = 0.0
    args: Arguments = Arguments()
    id: int | str = 0


_LABEL = attrgetter("ph", "cat", "name", "pid", "tid", "args.task", "args.event_type")
_DEVICE_KINDS = (Kind.COMPUTE, Kind.AI_CPU, Kind.COMMUNICATION, Kind.MEMORY)


class _Column:
    """Grows in place, where a list of batches would need twice the memory to be joined."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._bytes = dtype, bytearray()

    def extend(self, values: Any) -> None:
        self._bytes += np.asarray(values, self._dtype).tobytes()

    def release(self) -> Array:
        whole, self._bytes = self._bytes, bytearray()
        return np.frombuffer(whole, self._dtype)


class _Shapes(Numbering):
    def __missing__(self, key: Any) -> int:
        return super().__missing__(key) if len(self) < _MOST_SHAPES else 0


def read(path: Path, on_progress: Progress) -> Trace:
    stream, reader = EventStream(path, Event, on_progress), _Reader()
    for batch in stream:
        if batch:
            reader.add(batch)
    trace = reader.finish()
    if not len(trace.host) and not len(trace.device):
        raise (NotATrace if stream.is_bare_array else StepscopeError)(
            "it has no operators, ranges or kernels"
        )
    trace.header = stream.header
    trace.collections |= _our_collections(trace)
    if damaged := stream.damaged + reader.damaged:
        trace.notes.append(f"{path.name}: {damaged} damaged event(s) are left out.")
    return trace


def _our_collections(trace: Trace) -> Spans:
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        since_epoch = np.array(trace.ours["collections_ns"], np.int64).reshape(-1, 2)
        return Spans.of(*(since_epoch - trace.base_ns).T)
    return Spans.of()


class _Reader:
    def __init__(self) -> None:
        self.damaged = 0
        self._labels = Labels()
        self._shapes = _Shapes({b"": 0})
        self._flows = Numbering()
        self._start, self._end, self._link = (_Column(np.int64) for _ in range(3))
        self._label, self._shape = _Column(np.int32), _Column(np.int32)
        self._allocations = [_Column(np.int64) for _ in range(5)]

    def add(self, events: list[Event]) -> None:
        labels = _array(map(self._labels.__getitem__, map(_LABEL, events)), np.int32)
        kinds = np.frombuffer(self._labels.kinds, np.uint8)[labels]
        start, length = _times(events, "ts"), _times(events, "dur")
        for event in _pick(events, kinds == Kind.PROCESS_NAME):
            self._labels.processes[event.pid] = str(event.args.name)
        kinds[kinds == Kind.PROCESS_NAME] = Kind.IGNORED
        timeless = ((start < 0) | (length < 0)) & (kinds != Kind.IGNORED)
        self.damaged += int(timeless.sum())
        kinds[timeless] = Kind.IGNORED
        if (allocates := kinds == Kind.ALLOCATION).any():
            self._add_allocations(_pick(events, allocates), start[allocates])
        kept = (kinds != Kind.IGNORED) & ~allocates
        self._start.extend(start[kept])
        self._end.extend((start + length)[kept])
        self._label.extend(labels[kept])
        dims = map(bytes, map(attrgetter("args.dims"), events))
        self._shape.extend(_array(map(self._shapes.__getitem__, dims), np.int32)[kept])
        linked = _pick(events, _is_linked(kinds))
        self._link.extend(
            [self._flows[e.id] if e.ph != "X" else _in_range(e.args.correlation) for e in linked]
        )

    def _add_allocations(self, events: list[Event], times: Array) -> None:
        self._allocations[0].extend(times)
        names = ("size", "address", "total", "device")
        for column, name in zip(self._allocations[1:], names, strict=True):
            values = list(map(attrgetter(f"args.{name}"), events))
            try:
                column.extend(values)
            except OverflowError:
                column.extend(list(map(_in_range, values)))

    def finish(self) -> Trace:
        names, name_of, kind_of, track_of = self._labels.resolve()
        label, start, end = self._label.release(), self._start.release(), self._end.release()
        shape, kinds = self._shape.release(), kind_of[label]
        linked = np.flatnonzero(_is_linked(np.frombuffer(self._labels.kinds, np.uint8))[label])
        links = self._link.release()

        def rows_of(*wanted: Kind) -> Array:
            return np.flatnonzero(np.isin(np.arange(len(Kind)), wanted)[kinds]).astype(np.int32)

        def events(rows: Array) -> Events:
            ours = label[rows]
            return Events(start[rows], end[rows], name_of[ours], track_of[ours], shape[rows])

        def ordered(rows: Array) -> Events:
            return events(rows[in_call_order(track_of[label[rows]], start[rows], end[rows])])

        on_device = rows_of(*_DEVICE_KINDS)
        on_device = on_device[np.argsort(start[on_device], kind="stable")]

        def link_of(rows: Array) -> Array:
            return _look_up(rows, linked, links)

        def flow_starts(first: Kind, last: Kind) -> Array:
            starts, ends = rows_of(first), rows_of(last)
            flow = _look_up(start[on_device], start[ends], link_of(ends))
            return _look_up(flow, link_of(starts), start[starts])

        calls, notes = rows_of(Kind.RUNTIME), []
        if len(rows_of(Kind.KERNEL_FLOW, Kind.SUBMITTED_FLOW)):
            called = flow_starts(Kind.LAUNCH_FLOW, Kind.KERNEL_FLOW)
            submitted = flow_starts(Kind.SUBMIT_FLOW, Kind.SUBMITTED_FLOW)
            launch = np.where(called == UNKNOWN, submitted, called)
            launch_end = np.where(submitted == UNKNOWN, called, submitted)
        else:
            link, call_links = link_of(on_device), link_of(calls)
            launch, launch_end = (_look_up(link, call_links, t[calls]) for t in (start, end))
            launching = np.array([bool(vocabulary.LAUNCH.search(name)) for name, _ in names])
            notes = _dropped_kernels(call_links[launching[name_of[label[calls]]]], link)
        collections = rows_of(Kind.COLLECTION)
        allocations = Allocations(*(column.release() for column in self._allocations))
        return Trace(
            names=names,
            shapes=list(map(_shape_text, self._shapes)),
            host=ordered(rows_of(Kind.OPERATOR, Kind.RANGE, Kind.RUNTIME)),
            frames=ordered(rows_of(Kind.FRAME)),
            device=DeviceEvents(**vars(events(on_device)), launch=launch, launch_end=launch_end),
            allocations=allocations.take(np.argsort(allocations.time, kind="stable")),
            differentiated=start[rows_of(Kind.BACKWARD_FLOW)],
            collections=Spans.of(start[collections], end[collections]),
            notes=notes,
        )


def _dropped_kernels(launched: Array, seen: Array) -> list[str]:
    missing = int((~np.isin(launched, seen)).sum())
    if not len(seen) or missing < max(10, len(launched) / 50):
        return []
    return [
        f"{missing:,} of {len(launched):,} launches have no kernel in the trace, so the device "
        "looks more idle than it was. Kineto's buffers were full, or the recording ended first."
    ]


def _shape_text(dims: bytes) -> str:
    return b"".join(dims.split()).decode(errors="replace").strip('"')


def _is_linked(kinds: Array) -> Array:
    """A launch and its kernel share a number."""
    on_device = (kinds >= Kind.COMPUTE) & (kinds <= Kind.MEMORY)
    return np.asarray((kinds == Kind.RUNTIME) | on_device | (kinds >= Kind.LAUNCH_FLOW))


def _look_up(wanted: Array, keys: Array, values: Array) -> Array:
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where((keys[found] == wanted) & (wanted != UNKNOWN), values[found], UNKNOWN)


def _in_range(number: int) -> int:
    return number if -(2**63) <= number < 2**63 else number % 2**63


def _array(values: Iterable[Any], dtype: type) -> Array:
    return np.fromiter(values, dtype)


def _pick(events: list[Event], chosen: Array) -> list[Event]:
    return list(map(events.__getitem__, np.flatnonzero(chosen).tolist()))


def _times(events: list[Event], field: str) -> Array:
    """In nanoseconds, or UNKNOWN."""
    values = list(map(attrgetter(field), events))
    try:
        sum(values)
    except TypeError:  # Ascend writes them as text.
        return _array(map(exact_time, values), np.int64)
    micro = np.array(values, np.float64)
    valid = (micro >= 0) & (micro < _LATEST_US)
    fraction, whole = np.modf(np.where(valid, micro, 0))
    exact = whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
    return np.where(valid, exact, UNKNOWN)


def exact_time(value: float | str) -> int:
    try:
        time = nanoseconds(value if isinstance(value, str) else f"{value:.3f}")
    except (ValueError, OverflowError):
        return UNKNOWN
    return time if 0 <= time < _LATEST_US * 1000 else UNKNOWN
