"""From the events of a Chrome trace, as columns, to a trace for each device."""

import re
from dataclasses import dataclass

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import in_call_order
from stepscope.analysis.model.trace import (
    DEVICE_KINDS,
    UNKNOWN,
    Derivatives,
    DeviceEvents,
    Events,
    Kind,
    Trace,
)
from stepscope.util.wording import counted, duration_us

# Which events of a file belong to which device. A file may hold several, or several ranks.


Process = int | str
_TAG = re.compile(r"\[[^]]*\]")
# A device with less of the busiest one's time was only touched in passing.
_SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class DeviceRows:
    device: Process | None = None
    # None where one process drives all the devices.
    host: Process | None = None


def _rows_by_device(busy_ns: dict[Process, float], hosts: list[Process]) -> list[DeviceRows]:
    """Takes the devices, and the processes that launch work, in the order of the file."""
    if len(busy_ns) < 2:
        return [DeviceRows()]
    devices = [d for d, ns in busy_ns.items() if ns >= _SMALLEST_SHARE * max(busy_ns.values())]
    by_tag = {_tag(host): host for host in hosts}
    if len(hosts) > 1 and all(_tag(device) and _tag(device) in by_tag for device in devices):
        return [DeviceRows(device, by_tag[_tag(device)]) for device in devices]
    if len(hosts) == len(devices) > 1:  # The ranks' files were joined.
        return list(map(DeviceRows, devices, hosts))
    return [DeviceRows(device) for device in sorted(devices, key=lambda d: (len(str(d)), str(d)))]


def _tag(process: Process) -> str:
    """Finds a tag such as the "[TP00]" that SGLang puts before each rank's processes."""
    found = _TAG.match(str(process))
    return found[0] if found else ""


@dataclass
class EventTable:
    names: list[tuple[str, Kind]]
    # By label.
    name_of: Array
    kind_of: Array
    track_of: Array
    process_of: list[Process]
    # By event.
    label: Array
    start: Array
    end: Array
    shape: Array
    # The events that share a number with another, such as a launch and its kernel, and the number.
    linked: Array
    links: Array

    def traces(self, *, by_device: bool) -> list[Trace]:
        on_device = np.isin(self.kind_of, DEVICE_KINDS)
        rows = self._rows(self.kind_of, *DEVICE_KINDS) if by_device else np.zeros(0, int)
        times = np.bincount(self.label[rows], self.end[rows] - self.start[rows], len(on_device))
        busy_ns: dict[Process, float] = {}
        for label in np.flatnonzero(on_device & by_device):
            busy_ns[self.process_of[label]] = busy_ns.get(self.process_of[label], 0) + times[label]
        launching = (
            self.process_of[label] for label in np.flatnonzero(self.kind_of == Kind.RUNTIME)
        )
        launchers = list(dict.fromkeys(launching))
        parts = _rows_by_device(busy_ns, launchers)
        hosts = list(dict.fromkeys(part.host for part in parts))
        traces = [self._trace(self._kinds_in(part, on_device)) for part in parts]
        passed_over = busy_ns.keys() - {part.device for part in parts}
        for trace, part in zip(traces, parts, strict=True):
            trace.device_id, trace.rank_offset = part.device, hosts.index(part.host)
            trace.device_process = next(iter(busy_ns), None) if part.device is None else part.device
            if part.device is not None and passed_over:
                names = ", ".join(sorted(map(str, passed_over)))
                trace.notes.append(f"Device {names} did under 1% of the work, and is left out.")
        if len(launchers) > 1 and hosts == [None]:
            traces[0].notes.append(
                f"{len(launchers)} processes launch work in this file, and their devices cannot be "
                "told apart, so the figures mix them. Report on each rank's own file."
            )
        if len(traces) == 1:
            traces[0].notes += self._dropped_kernels()
        return traces

    def _kinds_in(self, part: DeviceRows, on_device: Array) -> Array:
        device, host = (
            np.array([wanted in (None, process) for process in self.process_of])
            for wanted in (part.device, part.host)
        )
        return np.where(np.where(on_device, device, host), self.kind_of, Kind.IGNORED)

    def _rows(self, kinds: Array, *wanted: Kind) -> Array:
        return np.flatnonzero(np.isin(kinds, wanted)[self.label]).astype(np.int32)

    def _events(self, rows: Array) -> Events:
        ours = self.label[rows]
        start, end, shape = self.start[rows], self.end[rows], self.shape[rows]
        return Events(start, end, self.name_of[ours], self.track_of[ours], shape)

    def _ordered(self, rows: Array) -> Events:
        tracks = self.track_of[self.label[rows]]
        return self._events(rows[in_call_order(tracks, self.start[rows], self.end[rows])])

    def _link_of(self, rows: Array) -> Array:
        return np.asarray(self.links[np.searchsorted(self.linked, rows)])

    def _at(self, rows: Array, column: Array) -> Array:
        return np.where(rows == UNKNOWN, UNKNOWN, column[rows])

    def _track_at(self, rows: Array) -> Array:
        return np.where(rows == UNKNOWN, UNKNOWN, self.track_of[self.label[rows]])

    def _trace(self, kinds: Array) -> Trace:
        collections = self._rows(kinds, Kind.COLLECTION)
        forward, backward = (self._rows(kinds, k) for k in (Kind.FORWARD_FLOW, Kind.BACKWARD_FLOW))
        backward = _look_up(self._link_of(forward), self._link_of(backward), backward)
        return Trace(
            names=self.names,
            shapes=[],
            host=self._ordered(self._rows(kinds, Kind.OPERATOR, Kind.RANGE, Kind.RUNTIME)),
            frames=self._ordered(self._rows(kinds, Kind.FRAME)),
            device=self._on_device(kinds),
            derivatives=Derivatives(
                self.start[forward],
                self._track_at(forward),
                self._at(backward, self.start),
                self._track_at(backward),
            ),
            collections=Spans.of(self.start[collections], self.end[collections]),
            notes=self._unknown_categories(),
        )

    def _on_device(self, kinds: Array) -> DeviceEvents:
        rows = self._rows(kinds, *DEVICE_KINDS)
        rows = rows[np.argsort(self.start[rows], kind="stable")]

        def flow_starts(first: Kind, last: Kind) -> Array:
            starts, ends = self._rows(kinds, first), self._rows(kinds, last)
            flow = _look_up(self.start[rows], self.start[ends], self._link_of(ends))
            return _look_up(flow, self._link_of(starts), starts)

        if np.isin(kinds, (Kind.KERNEL_FLOW, Kind.SUBMITTED_FLOW)).any():
            called = flow_starts(Kind.LAUNCH_FLOW, Kind.KERNEL_FLOW)
            submitted = flow_starts(Kind.SUBMIT_FLOW, Kind.SUBMITTED_FLOW)
            call = np.where(called == UNKNOWN, submitted, called)
            launch_end = self._at(np.where(submitted == UNKNOWN, called, submitted), self.start)
        else:
            calls = self._rows(kinds, Kind.RUNTIME)
            call = _look_up(self._link_of(rows), self._link_of(calls), calls)
            launch_end = self._at(call, self.end)
        return DeviceEvents(
            **vars(self._events(rows)),
            launch=self._at(call, self.start),
            launch_end=launch_end,
            caller=self._track_at(call),
        )

    def _dropped_kernels(self) -> list[str]:
        launching = np.array([bool(vocabulary.LAUNCH.search(name)) for name, _ in self.names])
        launches = self._rows(self.kind_of * launching[self.name_of], Kind.RUNTIME)
        seen = self._link_of(self._rows(self.kind_of, *DEVICE_KINDS))
        missing = int((~np.isin(self._link_of(launches), seen)).sum())
        if not len(seen) or missing < max(10, len(launches) / 50):
            return []
        return [
            f"{missing:,} of {len(launches):,} launches have no kernel in the trace, so the device "
            "looks more idle than it was. Kineto's buffers were full, or the recording ended first."
        ]

    def _unknown_categories(self) -> list[str]:
        events = self._events(self._rows(self.kind_of, Kind.UNKNOWN_CATEGORY))
        return [
            f'Events of the unknown category "{self.names[name][0][:60]}" are left out. They cover '
            f"{duration_us(events.spans(events.name == name).total / 1000)}."
            for name in np.unique(events.name)[:5]
        ]


def _look_up(wanted: Array, keys: Array, values: Array) -> Array:
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where((keys[found] == wanted) & (wanted != UNKNOWN), values[found], UNKNOWN)


# The two clocks may differ by this much.
_SKEW_NS = 1_000_000
# A device may be this far behind the host, or ahead of the first thing that was recorded of it.
_LAG_NS = 60 * 10**9


def correct_device_events(trace: Trace) -> None:
    """Corrects the device events of a trace, and says what it did."""
    if len(trace.device):
        _drop_impossible_starts(trace)
        _shorten_impossible_lengths(trace)
        _find_collectives(trace)
        _drop_tasks_of_collectives(trace)


def _drop_impossible_starts(trace: Trace) -> None:
    device, host = trace.device, trace.host
    if len(host):
        first, last = host.start.min(), host.end.max()
    else:
        first, last = np.sort(device.start)[[len(device) // 4, len(device) * 3 // 4]]
    slack = _LAG_NS + 4 * (last - first)
    wrong = (device.start < first - slack) | (device.start > last + slack)
    if wrong.all():
        trace.notes.append(
            "The device's clock is not the host's, so its work has no step or phase."
        )
        return
    early = (device.launch != UNKNOWN) & (device.start < device.launch - _SKEW_NS) & ~wrong
    if early.mean() > 0.1 and early.sum() > 1:
        lead = duration_us(float((device.launch - device.start)[early].max()) / 1000)
        trace.notes.append(
            f"Kernels begin up to {lead} before their launch, so the device's clock is off. Launch "
            "delays and the causes of idle time are not reliable."
        )
    else:
        wrong |= early
    if wrong.any():
        trace.device = device.take(~wrong)
        trace.notes.append(
            f"{counted(wrong.sum(), 'device event')} with an impossible time, outside the "
            "trace or before "
            "their launch, had to be left out."
        )


def _shorten_impossible_lengths(trace: Trace) -> None:
    # A stream runs its work in order, so no event can outlast one that was launched after it.
    device = trace.device
    order = np.argsort(device.track, kind="stable")
    this, following = order[:-1], order[1:]
    outlasts = (
        (device.track[this] == device.track[following])
        & (device.launch[this] != UNKNOWN)
        & (device.launch[this] < device.launch[following])
        & (device.end[this] > device.end[following] + _SKEW_NS // 10)
    )
    device.end[this[outlasts]] = device.start[following[outlasts]]
    last = max(device.start.max(), trace.host.end.max(initial=0))
    endless = device.end > last + 10 * _LAG_NS
    device.end[endless] = device.start[endless]
    if count := int(outlasts.sum() + endless.sum()):
        trace.notes.append(
            f"{counted(count, 'device event')} with an impossible length, past later work "
            "on their stream "
            "or past the trace, had to be cut short."
        )


def _find_collectives(trace: Trace) -> None:
    """Goes by the operator that launched a kernel, where the kernel does not say so itself."""
    device, host = trace.device, trace.host
    calls = host.take(trace.named(host, vocabulary.COLLECTIVE))
    found = np.zeros(len(device), bool)
    for track in np.unique(calls.track):
        found |= (device.caller == track) & calls.spans(calls.track == track).holds(device.launch)
    found &= trace.of_kind(device, Kind.COMPUTE) & ~trace.named(device, vocabulary.TORCHS_KERNEL)
    names, which = np.unique(device.name[found], return_inverse=True)
    device.name[found] = trace.add_names([(trace.text(n), Kind.COMMUNICATION) for n in names])[
        which
    ]


def _drop_tasks_of_collectives(trace: Trace) -> None:
    # Ascend lists a collective, and then each of its tasks again.
    device = trace.device
    whole = trace.named(device, vocabulary.ASCEND_COLLECTIVE)
    if whole.any():
        tasks = trace.of_kind(device, Kind.COMMUNICATION) & ~whole
        trace.device = device.take(~(tasks & device.spans(whole).holds(_middle(device))))


def _middle(device: DeviceEvents) -> Array:
    return np.asarray(device.start + (device.end - device.start) // 2)
