"""Reads a Kineto trace, or Ascend's trace_view.json, into columns."""

import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.analysis.model import flops, vocabulary
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.trace import (
    DEVICE_KINDS,
    UNKNOWN,
    Allocations,
    CallDetails,
    Kind,
    Numbering,
    Trace,
    nanoseconds,
)
from stepscope.analysis.read.event_table import EventTable
from stepscope.analysis.read.json_stream import ByteRange, EventStream, NotATrace, Progress, pieces
from stepscope.errors import StepscopeError
from stepscope.util.process_pool import map_in_forks
from stepscope.util.wording import counted

# Such as hcom_allReduce__586_12_1: the group, and then the call's number.
_ASCEND = re.compile(r"hcom_\w+?__(\d+)_(\d+)_")
_BYTES = {"double": 8, "long": 8, "64": 8, "128": 16, "half": 2, "short": 2, "16": 2}
_ONE_BYTE = re.compile(r"char|byte|bool|8", re.IGNORECASE)


def _call_details(name: str, arguments: Any) -> CallDetails:
    """Reads what a trace's event says about the collective that it is."""
    if match := _ASCEND.match(name):
        return CallDetails("", match[1], (), int(match[2][:18]), UNKNOWN, 0, 0)
    counts = _number(arguments.elements_in), _number(arguments.elements_out)
    dtype, ranks = _text(arguments.dtype), _ranks(bytes(arguments.group_ranks))
    if max(counts) < 0:
        counts, dtype = _first_input(bytes(arguments.dims), bytes(arguments.types))
    return CallDetails(
        name=arguments.collective,
        group=_text(arguments.group),
        members=ranks,
        number=_number(arguments.number),
        peer=max(_number(arguments.source), _number(arguments.destination)),
        bytes=min(max(*counts, 0) * _element_bytes(dtype), 2**62),
        size=max(_number(arguments.group_size), len(ranks)),
    )


def _text(raw: Any) -> str:
    return bytes(raw).decode(errors="replace").strip('"')


def _number(raw: Any) -> int:
    text = bytes(raw).strip(b'"')
    return int(text) if text.isdigit() and len(text) < 19 else UNKNOWN


@lru_cache(4096)
def _ranks(raw: bytes) -> tuple[int, ...]:
    # torch shortens a long list with dots, and it is then of no use.
    return () if b"..." in raw else tuple(map(int, re.findall(rb"\d{1,9}", raw)))


@lru_cache(4096)
def _first_input(dims: bytes, types: bytes) -> tuple[tuple[int, int], str]:
    with suppress(ValueError, TypeError, LookupError):
        return (int(math.prod(json.loads(dims)[0])), 0), str(json.loads(types)[0])
    return (0, 0), ""


@lru_cache(256)
def _element_bytes(dtype: str) -> int:
    name = dtype.lower().removeprefix("c10::")
    known = next((size for word, size in _BYTES.items() if word in name), None)
    return known or (1 if _ONE_BYTE.search(name) else 4)


Place = int | str
# Phase, category, name, process, thread; on Ascend the type of a task and of an mstx event; and the
# collective that a kernel says it is.
Label = tuple[str, str, str, Place, Place, str, str, str]

# By their role, whichever vendor's name stands before it. The first match counts.
_CATEGORIES = {
    "": Kind.BY_PROCESS,
    "cpu_op|operator": Kind.OPERATOR,
    "user_annotation": Kind.RANGE,
    "python_function": Kind.FRAME,
    "gc": Kind.COLLECTION,
    r"(\w+_)?(runtime|driver)": Kind.RUNTIME,
    r"(\w+_)?kernel|mtia_ccp_events|hpu_op": Kind.COMPUTE,
    r"(\w+_)?mem(cpy|set|copy)": Kind.MEMORY,
    "collective_comm": Kind.COMMUNICATION,
    # These repeat other events, or are the profiler's own.
    r"trace|overhead|\w+_user_annotation|\w+_sync|cuda_event|\w+_profiler_range|(en|de)queue": (
        Kind.IGNORED
    ),
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MSTX, _MSTX_STEP = "mstx", re.compile(r"(?:step |ProfilerStep#)(\d{1,18})")
_MOST_REMEMBERED = 200_000


class Labels(dict[Label, int]):
    """Sorts the events of a Chrome trace into kinds, once for each distinct label.

    Numbers the labels. All that we ignore get 0.
    """

    def __init__(self) -> None:
        self.kinds = bytearray([Kind.IGNORED])
        self.has_flops, self.is_a_call = bytearray(1), bytearray(1)
        self.processes: dict[Place, str] = {}
        self._numbers = Numbering({("", 0, 0, "", Kind.IGNORED): 0})

    def __missing__(self, label: Label) -> int:
        phase, category, name, process, thread, task, mstx, collective = label
        kind, number = _kind(phase, category, name), 0
        if mstx and kind is Kind.BY_PROCESS:
            kind, task = Kind.RANGE, _MSTX
        elif collective and kind is Kind.COMPUTE and not vocabulary.TORCHS_KERNEL.search(name):
            kind = Kind.COMMUNICATION
        if kind is not Kind.IGNORED:
            name = (
                _ADDRESS.sub("", name) if kind is Kind.FRAME else vocabulary.collective_name(name)
            )
            name = category if kind is Kind.UNKNOWN_CATEGORY else name
            name = "" if kind >= Kind.LAUNCH_FLOW else name
            number = self._numbers[name, process, thread, task, kind]
            if number == len(self.kinds):
                self.kinds.append(kind)
                self.has_flops.append(kind is Kind.OPERATOR and flops.is_counted(name))
                self.is_a_call.append(name.startswith(("gloo:", "hcom_", "record_param_comms")))
            self.is_a_call[number] |= bool(collective)
        # Ascend gives each flow a name of its own.
        if len(self) < _MOST_REMEMBERED:
            self[label] = number
        return number

    def take_over(self, other: "Labels") -> Array:
        """Gives our number for each of the other's."""
        self.processes |= other.processes
        numbers = [self._numbers[key] for key in other._numbers]
        for theirs, ours in enumerate(numbers):
            if ours == len(self.kinds):
                self.kinds.append(other.kinds[theirs])
                self.has_flops.append(other.has_flops[theirs])
                self.is_a_call.append(other.is_a_call[theirs])
        return np.array(numbers, np.int32)

    def resolve(self) -> tuple[list[tuple[str, Kind]], Array, Array, Array]:
        """Gives all names, and each label's name, kind and track. Call it after the last event."""
        names, tracks, rows = Numbering(), Numbering(), []
        marks_steps = any(
            vocabulary.STEP.match(n) and t != _MSTX for n, _, _, t, _ in self._numbers
        )
        for name, process, thread, task, kind in self._numbers:
            if task == _MSTX and (step := _MSTX_STEP.fullmatch(name)):
                name, kind = f"ProfilerStep#{step[1]}", Kind.IGNORED if marks_steps else kind
            if kind is Kind.BY_PROCESS:
                kind = _ascend_kind(self.processes.get(process, ""), name, task)
            # Ascend files a thread's calls into CANN under a process of their own.
            track = (process, thread) if kind in DEVICE_KINDS else thread
            rows.append((names[name, kind], kind, tracks[track]))
        name_of, kind_of, track_of = np.array(rows, np.int32).T
        return list(names), name_of, kind_of.astype(np.uint8), track_of

    def process_of_each(self) -> list[Place]:
        return [process for _, process, *_ in self._numbers]

    @property
    def is_ascend(self) -> bool:
        return "Ascend Hardware" in self.processes.values()


@lru_cache(256)
def _role(category: str) -> Kind:
    found = (kind for role, kind in _CATEGORIES.items() if re.fullmatch(role, category.lower()))
    return next(found, Kind.UNKNOWN_CATEGORY)


def _kind(phase: str, category: str, name: str) -> Kind:
    if phase == "X":
        kind = _role(category)
        if kind is Kind.COMPUTE:
            return vocabulary.kernel_kind(name)
        if vocabulary.COLLECTION.match(name):
            return Kind.COLLECTION
        return Kind.RANGE if kind is Kind.OPERATOR and vocabulary.KNOWN_RANGE.match(name) else kind
    if category in ("fwdbwd", "forward_backward"):
        return Kind.FORWARD_FLOW if phase == "s" else Kind.BACKWARD_FLOW
    if category == "async_npu":
        return Kind.LAUNCH_FLOW if phase == "s" else Kind.KERNEL_FLOW
    if category == "HostToDevice":
        return Kind.SUBMIT_FLOW if phase == "s" else Kind.SUBMITTED_FLOW
    if name.startswith("AI Core Freq"):
        return Kind.CLOCK
    if name == "[memory]":
        return Kind.ALLOCATION
    return Kind.PROCESS_NAME if name == "process_name" else Kind.IGNORED


def _ascend_kind(process: str, name: str, task: str) -> Kind:
    if process == "Ascend Hardware":
        # With no task type, it is the span of an mstx range on that stream.
        return vocabulary.ascend_kind(name, task) if task else Kind.IGNORED
    if process in ("HCCL", "Communication"):
        return Kind.COMMUNICATION if name.startswith("hcom_") else Kind.IGNORED
    is_read = process == "CANN" and vocabulary.CANN_CALL.search(name)
    return Kind.RUNTIME if is_read else Kind.IGNORED


_LATEST_US = 4e15
_MOST_SHAPES, _BATCH = 200_000, 10_000


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: int = UNKNOWN
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=msgspec.Raw())
    types: msgspec.Raw = msgspec.field(name="Input type", default=msgspec.Raw())
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=msgspec.Raw())
    collective: str = msgspec.field(name="Collective name", default="")
    task: str = msgspec.field(name="Task Type", default="")
    event_type: str = ""
    size: int = msgspec.field(name="Bytes", default=0)
    address: int = msgspec.field(name="Addr", default=0)
    total: int = msgspec.field(name="Total Allocated", default=0)
    device: int = msgspec.field(name="Device Id", default=UNKNOWN)
    name: Any = None
    elements_in: msgspec.Raw = msgspec.field(name="In msg nelems", default=msgspec.Raw())
    elements_out: msgspec.Raw = msgspec.field(name="Out msg nelems", default=msgspec.Raw())
    dtype: msgspec.Raw = msgspec.Raw()
    group: msgspec.Raw = msgspec.field(name="Process Group Name", default=msgspec.Raw())
    group_ranks: msgspec.Raw = msgspec.field(name="Process Group Ranks", default=msgspec.Raw())
    group_size: msgspec.Raw = msgspec.field(name="Group size", default=msgspec.Raw())
    number: msgspec.Raw = msgspec.field(name="Seq", default=msgspec.Raw())
    source: msgspec.Raw = msgspec.field(name="Src Rank", default=msgspec.Raw())
    destination: msgspec.Raw = msgspec.field(name="Dst Rank", default=msgspec.Raw())
    stack: msgspec.Raw = msgspec.field(name="Call stack", default=msgspec.Raw())
    mhz: msgspec.Raw = msgspec.field(name="MHz", default=msgspec.Raw())


class ChromeEvent(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | str = math.nan
    dur: float | str = 0.0
    args: Arguments = Arguments()
    id: int | str = 0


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


def read(
    path: Path, on_progress: Progress, processes: int = 1, *, by_device: bool = True
) -> Iterator[Trace]:
    def read_piece(piece: ByteRange) -> ChromeReader:
        tell = (lambda share: None) if piece.start else on_progress
        reader = ChromeReader(stream := EventStream(path, ChromeEvent, tell, piece))
        reader.header, reader.is_bare_array = stream.header, stream.is_bare_array
        reader.damaged += stream.damaged
        return reader

    parts = pieces(path, processes)
    readers = map_in_forks(read_piece, parts) if len(parts) > 1 else map(read_piece, parts)
    reader = reduce(ChromeReader.followed_by, readers)
    for trace in reader.finish(by_device=by_device):
        if not len(trace.host) and not len(trace.device):
            raise (NotATrace if reader.is_bare_array else StepscopeError)(
                ". ".join(["it has no operators, ranges or kernels", *trace.notes]).rstrip(".")
            )
        trace.header = reader.header
        trace.collections |= _our_collections(trace)
        if reader.damaged:
            trace.notes.append(
                f"{path.name}: {counted(reader.damaged, 'damaged event')} had to be left out."
            )
        yield trace


def _our_collections(trace: Trace) -> Spans:
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        since_epoch = np.array(trace.ours["collections_ns"], np.int64).reshape(-1, 2)
        return Spans.of(*(since_epoch - trace.base_ns).T)
    return Spans.of()


class ChromeReader:
    def __init__(self, batches: Iterable[list[ChromeEvent]]) -> None:
        self.damaged, self.is_bare_array = 0, False
        self.header: dict[str, Any] = {}
        self._labels = Labels()
        self._shapes = _Shapes({b"": 0})
        self._flows = Numbering()
        self._call_details: dict[tuple[int, int], list[CallDetails]] = {}
        self._call_stacks: dict[int, bytes] = {}
        self._distinct_stacks: dict[bytes, bytes] = {}
        self._clock: list[tuple[int, float]] = []
        self._start, self._end, self._link = (_Column(np.int64) for _ in range(3))
        self._label, self._shape = _Column(np.int32), _Column(np.int32)
        self._allocations = [_Column(np.int64) for _ in range(5)]
        for batch in filter(None, batches):
            self._add(batch)

    @classmethod
    def of_events(cls, events: Iterator[ChromeEvent]) -> "ChromeReader":
        return cls(iter(lambda: list(islice(events, _BATCH)), []))

    def followed_by(self, later: "ChromeReader") -> "ChromeReader":
        """Takes over the events of the file's next piece, with our own numbers for their names."""
        label = self._labels.take_over(later._labels)[later._label.release()]
        kinds = np.frombuffer(self._labels.kinds, np.uint8)[label]
        link, is_a_flow = later._link.release(), kinds[_is_linked(kinds)] >= Kind.LAUNCH_FLOW
        link[is_a_flow] = np.array([self._flows[key] for key in later._flows], int)[link[is_a_flow]]
        self._label.extend(label)
        self._link.extend(link)
        self._shape.extend(
            np.array([self._shapes[k] for k in later._shapes])[later._shape.release()]
        )
        ours, theirs = ((each._start, each._end, *each._allocations) for each in (self, later))
        for column, more in zip(ours, theirs, strict=True):
            column.extend(more.release())
        for key, details in later._call_details.items():
            self._call_details.setdefault(key, []).extend(details)
        self._call_stacks |= later._call_stacks
        self._clock += later._clock
        self.header, self.damaged = later.header | self.header, self.damaged + later.damaged
        return self

    def _add(self, events: list[ChromeEvent]) -> None:
        labels = self._labels_of(events)
        kinds = np.frombuffer(self._labels.kinds, np.uint8)[labels]
        start, length = _times([e.ts for e in events]), _times([e.dur for e in events])
        for event in _pick(events, kinds == Kind.PROCESS_NAME):
            self._labels.processes[event.pid] = str(event.args.name)
        kinds[kinds == Kind.PROCESS_NAME] = Kind.IGNORED
        timeless = ((start < 0) | (length < 0)) & (kinds != Kind.IGNORED)
        self.damaged += int(timeless.sum())
        kinds[timeless] = Kind.IGNORED
        if (allocates := kinds == Kind.ALLOCATION).any():
            self._add_allocations(_pick(events, allocates), start[allocates])
        is_a_clock = kinds == Kind.CLOCK
        for time, event in zip(start[is_a_clock].tolist(), _pick(events, is_a_clock), strict=True):
            with suppress(ValueError):
                if 0 < (mhz := float(bytes(event.args.mhz).strip(b'"'))) < math.inf:
                    self._clock.append((time, mhz))
        for event in [event for event in events if event.args.stack]:
            stack = bytes(event.args.stack)
            self._call_stacks[exact_time(event.ts)] = self._distinct_stacks.setdefault(stack, stack)
        kept = (kinds != Kind.IGNORED) & ~allocates & ~is_a_clock
        self._start.extend(start[kept])
        self._end.extend((start + length)[kept])
        self._label.extend(labels[kept])
        # To join a Raw to empty bytes is the quickest way to copy it.
        numbers = self._shapes
        shapes = np.array([numbers[b"" + e.args.dims] for e in events], np.int32)
        counted = np.frombuffer(self._labels.has_flops, bool)[labels] & (shapes > 0)
        inputs = [event.args for event in _pick(events, counted)]
        shapes[counted] = [numbers[b"" + a.dims, b"" + a.types, b"" + a.values] for a in inputs]
        self._shape.extend(shapes[kept])
        calls = np.frombuffer(self._labels.is_a_call, bool)[labels] & kept
        times = zip(start[calls].tolist(), (start + length)[calls].tolist(), strict=True)
        for key, event in zip(times, _pick(events, calls), strict=True):
            details = _call_details(event.name, event.args)
            self._call_details.setdefault(key, []).append(details)
        linked = _pick(events, _is_linked(kinds))
        self._link.extend(
            [self._flows[e.id] if e.ph != "X" else _in_range(e.args.correlation) for e in linked]
        )

    def _labels_of(self, events: list[ChromeEvent]) -> Array:
        known = self._labels
        numbers = [
            known[e.ph, e.cat, e.name, e.pid, e.tid, (a := e.args).task, a.event_type, a.collective]
            for e in events
        ]
        return np.array(numbers, np.int32)

    def _add_allocations(self, events: list[ChromeEvent], times: Array) -> None:
        self._allocations[0].extend(times)
        names = ("size", "address", "total", "device")
        for column, name in zip(self._allocations[1:], names, strict=True):
            values = list(map(attrgetter(f"args.{name}"), events))
            try:
                column.extend(values)
            except OverflowError:
                column.extend(list(map(_in_range, values)))

    def finish(self, *, by_device: bool) -> list[Trace]:
        names, name_of, kind_of, track_of = self._labels.resolve()
        label = self._label.release()
        linked = np.flatnonzero(_is_linked(np.frombuffer(self._labels.kinds, np.uint8))[label])
        allocations = Allocations(*(column.release() for column in self._allocations))
        table = EventTable(
            names=names,
            name_of=name_of,
            kind_of=kind_of,
            track_of=track_of,
            process_of=self._labels.process_of_each(),
            label=label,
            start=self._start.release(),
            end=self._end.release(),
            shape=self._shape.release(),
            linked=linked,
            links=self._link.release(),
        )
        traces = table.traces(by_device=by_device and not self._labels.is_ascend)
        keys = list(self._shapes)
        for trace in traces:
            trace.shapes = [_shape_text(key[0] if type(key) is tuple else key) for key in keys]
            trace.inputs = {index: key for index, key in enumerate(keys) if type(key) is tuple}
            others = (allocations.device >= 0) & (allocations.device != trace.device_id)
            own = allocations.take(~others) if isinstance(trace.device_id, int) else allocations
            trace.allocations = own.take(np.argsort(own.time, kind="stable"))
            trace.call_details, trace.call_stacks = self._call_details, self._call_stacks
            trace.ascend.clock = sorted(self._clock)
            trace.is_ascend = self._labels.is_ascend
        return traces


def _shape_text(dims: bytes) -> str:
    # Ascend breaks the line after each input.
    text = b"".join(dims.split()).decode(errors="replace").strip('"')
    return text.replace("\\r", "").replace("\\n", "").rstrip(";")


def _is_linked(kinds: Array) -> Array:
    # A launch and its kernel share a number.
    on_device = (kinds >= Kind.COMPUTE) & (kinds <= Kind.MEMORY)
    by_process = kinds == Kind.BY_PROCESS
    return np.asarray(
        (kinds == Kind.RUNTIME) | on_device | by_process | (kinds >= Kind.LAUNCH_FLOW)
    )


def _in_range(number: int) -> int:
    return number if -(2**63) <= number < 2**63 else number % 2**63


def _pick(events: list[ChromeEvent], chosen: Array) -> list[ChromeEvent]:
    return list(map(events.__getitem__, np.flatnonzero(chosen).tolist()))


def _times(values: list[Any]) -> Array:
    """Gives nanoseconds, or UNKNOWN."""
    try:
        micro = np.frombuffer(array("d", values))
    except TypeError:  # Ascend writes them as text.
        return np.array(list(map(exact_time, values)), np.int64)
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
