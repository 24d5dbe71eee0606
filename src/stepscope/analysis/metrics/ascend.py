"""Sums up what only an Ascend result has: the clock, the peak, FLOPs by kernel and the waits."""

from collections import defaultdict

import numpy as np

from stepscope.analysis.metrics.device import Device
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import Ascend, AscendRecords
from stepscope.analysis.model.digest import Collective, Compute, Operator, micro
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Kind, Trace

# A cube core multiplies two 16-bit matrices of 16 by 16 in each cycle.
_FLOPS_A_CYCLE = 2 * 16**3
# With fewer cycles, no kernel can have used all the cores of a card.
_LEAST_CUBE_MHZ = 20 * 1500


def summed_up(timeline: Timeline, device: Device | None) -> Ascend | None:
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


def compute(timeline: Timeline) -> Compute | None:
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


def collectives(trace: Trace) -> list[Collective]:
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
