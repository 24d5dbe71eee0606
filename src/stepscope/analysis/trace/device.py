"""What the device did, and why it did nothing."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import Ascend, AscendRecords
from stepscope.analysis.model.digest import Collective, Compute, DeviceTime, Operator, micro
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import UNKNOWN, Kind, Trace
from stepscope.analysis.trace.phases import Phases

# The device is often still finishing as a blocking call returns.
_SYNC_SLACK_NS = 20_000
# A launch takes microseconds, unless the queue is full.
_LONG_CALL_NS = 100_000
# With the device idle, a longer launch, or a longer time between two, is something else.
LONGEST_LAUNCH_NS = 20_000_000


class Device:
    def __init__(self, timeline: Timeline, host: Phases) -> None:
        trace, events = timeline.trace, timeline.device
        self._timeline, self._events = timeline, events
        self._computes = trace.of_kind(events, Kind.COMPUTE, Kind.AI_CPU)
        self._compute = events.spans(self._computes) | timeline.earlier_work
        self._all_communication = events.spans(trace.of_kind(events, Kind.COMMUNICATION))
        self._communication = self._all_communication - self._compute
        self._busy = events.spans() | timeline.earlier_work
        self._memory = self._busy - self._compute - self._communication
        self.idle_causes = self._explain_idle(host)

    @cached_property
    def is_sync(self) -> Array:
        """Marks the host's calls that wait for the device."""
        trace, host = self._timeline.trace, self._timeline.host
        copies = self._events.launch[trace.named(self._events, vocabulary.BLOCKING_COPY)]
        waits = trace.named(host, vocabulary.SYNC, Kind.RUNTIME)
        calls = np.flatnonzero(trace.of_kind(host, Kind.RUNTIME))
        waits[calls[np.isin(host.start[calls], copies)]] = True
        return np.asarray(waits & self._timeline.on_training_track)

    @cached_property
    def is_a_slow_driver_call(self) -> Array:
        """Marks those that manage memory or set something up, as a kernel's first launch does."""
        trace, host = self._timeline.trace, self._timeline.host
        length = host.end - host.start
        manages = trace.named(host, vocabulary.DRIVER_WORK, Kind.RUNTIME) & (length > _LONG_CALL_NS)
        loads = trace.named(host, vocabulary.LAUNCH, Kind.RUNTIME) & (length > LONGEST_LAUNCH_NS)
        return np.asarray(manages | loads)

    @cached_property
    def waits(self) -> Spans:
        """Finds the time in which the host stood in a sync, or in a launch, for a busy device."""
        trace, host = self._timeline.trace, self._timeline.host
        is_held_up = trace.of_kind(host, Kind.RUNTIME) & (host.end - host.start > _LONG_CALL_NS)
        return (
            host.spans(self.is_sync | (is_held_up & self._timeline.on_training_track)) & self._busy
        )

    @cached_property
    def binding(self) -> Spans:
        """Finds the work that the steps wait for, and not that after which the device starves."""
        causes, host = self.idle_causes, self._timeline.host
        starved = Spans.of()
        for cause in causes.keys() - {"queued", "host_sync"}:
            starved |= causes[cause]
        runs = self._busy | causes.get("queued", Spans.of())
        syncs = np.sort(np.append(host.end[self.is_sync], [0]))
        last_sync = syncs[np.searchsorted(syncs, runs.end + _SYNC_SLACK_NS, "right") - 1]
        ends = np.where(starved.holds(runs.end), np.minimum(last_sync, runs.end), runs.end)
        return Spans.of(runs.start, ends)

    @cached_property
    def waits_for_a_launch(self) -> Spans:
        """Returns the time in which the device waits for the host's next launch.

        On Ascend, a launch that the job has made may still be in torch_npu's own queue.
        """
        causes, none = self.idle_causes, Spans.of()
        queued = causes.get("queued", none) if self._timeline.trace.is_ascend else none
        return causes.get("host_busy", none) | causes.get("host_sync", none) | queued

    def _explain_idle(self, host: Phases) -> dict[str, Spans]:
        # A gap is the host's until it launches what ends the gap, and the queue's after that.
        events, busy = self._events, self._busy
        if not busy:
            return {}
        opening = min(busy.start[0], self._timeline.steps.start[0])
        gaps = Spans(np.append(opening, busy.end[:-1]), busy.start)
        launch = events.launch[np.searchsorted(events.start, gaps.end)]
        known = launch != UNKNOWN
        launched = np.clip(launch, gaps.start, gaps.end)
        late = Spans.of(gaps.start[known], launched[known])
        sync_ends = self._timeline.host.end[self.is_sync]
        drained = Spans.of(sync_ends - 1, sync_ends + _SYNC_SLACK_NS).within(late) > 0
        causes = {}
        for cause, spans in (
            ("data_loading", host["data_loading"]),
            ("garbage_collection", self._timeline.trace.collections),
            ("host_sync", Spans(late.start[drained], late.end[drained])),
            ("host_busy", late),
        ):
            causes[cause] = late & spans
            late -= spans
        return causes | {"queued": Spans.of(launched[known], gaps.end[known])}

    def overall(self) -> DeviceTime:
        """Measures from the first device event to the last."""
        work = (self._compute | self._communication) - self._timeline.earlier_work
        if self._timeline.trace.is_ascend and work:  # As in the vendor's own totals.
            return self.within(Spans(work.start[:1], work.end[-1:]))[0]
        return self.within(Spans(self._events.start[:1], self._events.end.max(keepdims=True)))[0]

    def within(self, windows: Spans) -> list[DeviceTime]:
        events = self._events
        kinds = (self._compute, self._communication, self._memory, self._all_communication)
        compute, exposed, memory, communication = (spans.within(windows) for spans in kinds)
        span = windows.end - windows.start
        idle = span - compute - exposed - memory
        causes = {cause: spans.within(windows) for cause, spans in self.idle_causes.items()}
        causes["unknown"] = idle - sum(causes.values())
        first, last = (np.searchsorted(events.start, edge) for edge in (windows.start, windows.end))
        times = []
        for i in range(len(windows)):
            ours = events.take(slice(first[i], last[i]))
            lengths = (ours.end - ours.start)[self._computes[first[i] : last[i]]]
            delays = np.maximum(ours.start - ours.launch_end, 0)[ours.launch != UNKNOWN]
            hidden = 100 * (1 - exposed[i] / communication[i]) if communication[i] else None
            times.append(
                DeviceTime(
                    span_us=micro(span[i]),
                    compute_us=micro(compute[i]),
                    communication_us=micro(exposed[i]),
                    memory_us=micro(memory[i]),
                    idle_us=micro(idle[i]),
                    comm_overlap_pct=None if hidden is None else round(float(hidden), 2),
                    idle_causes_us={cause: micro(ns[i]) for cause, ns in causes.items() if ns[i]},
                    kernels=len(lengths),
                    median_kernel_us=_quantile(lengths, 0.5),
                    median_launch_delay_us=_quantile(delays, 0.5),
                    p95_launch_delay_us=_quantile(delays, 0.95),
                )
            )
        return times


def _quantile(values: Array, share: float) -> float | None:
    index = int(share * len(values))
    return micro(np.partition(values, index)[index]) if len(values) else None


# Sums up what only an Ascend result has: the clock, the peak, FLOPs by kernel and the waits.


# A cube core multiplies two 16-bit matrices of 16 by 16 in each cycle.
_FLOPS_A_CYCLE = 2 * 16**3
# With fewer cycles, no kernel can have used all the cores of a card.
_LEAST_CUBE_MHZ = 20 * 1500


def ascend_summary(timeline: Timeline, device: Device | None) -> Ascend | None:
    trace, records = timeline.trace, timeline.trace.ascend
    if not trace.is_ascend or device is None:
        return None
    working = trace.device.spans(trace.of_kind(trace.device, Kind.COMPUTE))
    binding = working & device.binding & timeline.in_true_steps
    highest = max((mhz for _, mhz in records.clock), default=None)
    peak, source = _peak(records)
    return Ascend(
        clock_mhz=_mean_clock(records, working),
        full_mhz=records.rated_mhz or highest,
        is_rated=records.rated_mhz > 0,
        binding_us=micro(binding.total),
        binding_mhz=_mean_clock(records, binding),
        peak_tflops=peak,
        peak_source=source,
        links=records.links,
        groups=list(records.groups.values()),
        variables=records.variables,
    )


def _mean_clock(records: AscendRecords, during: Spans) -> float | None:
    if not records.clock or not during:
        return None
    times, mhz = (np.array(column) for column in zip(*records.clock, strict=True))
    periods = Spans(np.append([0], times[1:]), np.append(times[1:], [2**62]))
    return round(float(np.average(mhz, weights=during.within(periods))), 1)


def _peak(records: AscendRecords) -> tuple[float | None, str | None]:
    if (mhz := records.cores * records.rated_mhz) > 0:
        source = f"its {records.cores} cube cores at {records.rated_mhz:g} MHz, by info.json"
    elif (mhz := records.cube_mhz) >= _LEAST_CUBE_MHZ:
        source = "the cycles of its cube cores, by the counters of the widest kernel"
    else:
        return None, None
    return round(mhz * _FLOPS_A_CYCLE / 1e6), f"{source}. Data sheets give about 6% more"


def ascend_compute(timeline: Timeline) -> Compute | None:
    """Kernels tell more than operators here, since torch_npu has operators of its own."""
    trace, device = timeline.trace, timeline.device
    if not (known := trace.ascend.kernels):
        return None
    works = trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
    kernels = device.take(works & timeline.in_true_steps.holds(device.start))
    flops = np.array([known[at].flops if at in known else 0 for at in kernels.start.tolist()])
    if not flops.any():
        return None
    length = kernels.end - kernels.start
    return Compute(
        flops=float(flops.sum()),
        bytes=0,
        counted_us=micro(length[flops > 0].sum()),
        whole_us=micro(length.sum()),
    )


def with_counters(trace: Trace, kernels: list[Operator]) -> list[Operator]:
    if known := trace.ascend.kernels:
        by_length = trace.device.take(np.argsort(trace.device.end - trace.device.start))
        longest = dict(zip(map(trace.text, by_length.name), by_length.start.tolist(), strict=True))
        for kernel in kernels:
            if (details := known.get(longest[kernel.name])) and details.unit:
                kernel.busiest_unit = f"{details.unit} {details.busy:.0%}"
    return kernels


def ascend_collectives(trace: Trace) -> list[Collective]:
    by_name = defaultdict(list)
    for transfer in trace.ascend.transfers:
        by_name[vocabulary.collective_name(transfer.name)].append(transfer)
    return [
        Collective(
            name=name,
            calls=len(calls),
            bytes=round(sum(call.bytes for call in calls)),
            wait_us=micro(sum(call.elapsed_ns - call.transit_ns for call in calls)),
            transfer_us=micro(sum(call.transit_ns for call in calls)),
        )
        for name, calls in by_name.items()
    ]
