"""From the events of a Chrome trace, as columns, to a trace for each device."""

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.nesting import in_call_order
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.trace import (
    DEVICE_KINDS,
    UNKNOWN,
    Derivatives,
    DeviceEvents,
    Events,
    Kind,
    Trace,
)
from stepscope.analysis.readers import devices
from stepscope.analysis.readers.devices import Part, Process
from stepscope.base.units import duration_us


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
        parts = devices.parts(busy_ns, launchers)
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

    def _kinds_in(self, part: Part, on_device: Array) -> Array:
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
