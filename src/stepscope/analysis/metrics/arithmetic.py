"""The FLOPs of matrix products, convolutions and attention, and the time that each took."""

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.model import flops, nesting
from stepscope.analysis.model.digest import Compute, micro
from stepscope.analysis.model.flops import Cost
from stepscope.analysis.model.nesting import NOBODY
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Kind


@dataclass(frozen=True)
class Calls:
    """Sums up the calls of one operator that have the same inputs."""

    name: str
    shapes: str
    cost: Cost
    count: int
    # Of its kernels, or with no device its own.
    ns: float
    kernel: str

    @property
    def flops_per_ns(self) -> float:
        return self.cost.flops * self.count / self.ns if self.ns else 0


class Arithmetic:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        trace, host = timeline.trace, timeline.host
        self.groups: list[Calls] = []
        # The host events that are counted, and the FLOPs of each.
        self.rows, self.flops = np.zeros(0, int), np.zeros(0)
        if not trace.inputs:
            return
        counted = np.isin(host.shape, list(trace.inputs)) & timeline.is_operator
        above = np.append(nesting.nearest(timeline.parent, counted), [NOBODY])[timeline.parent]
        # Under autocast an operator calls itself again, with the types that it really runs in.
        counted[above[counted & (above != NOBODY) & (host.name[above] == host.name)]] = False
        rows = np.flatnonzero(nesting.outermost(timeline.parent, counted))
        rows = rows[timeline.in_steps.holds(host.start[rows])]
        if trace.device_id is not None:  # The others ran on another of the file's devices.
            call = np.append(
                nesting.nearest(timeline.parent, np.isin(np.arange(len(host)), rows)), [NOBODY]
            )
            rows = rows[np.isin(rows, call[timeline.launcher])]
        keys = host.name[rows].astype(np.int64) * len(trace.shapes) + host.shape[rows]
        keys, group_of = np.unique(keys, return_inverse=True)
        times, kernels = self._times(rows, group_of, len(keys))
        each = np.zeros(len(keys))
        for index, (key, count) in enumerate(
            zip(keys.tolist(), np.bincount(group_of), strict=True)
        ):
            name, shape = divmod(key, len(trace.shapes))
            if (cost := flops.cost(trace.text(name), trace.inputs[shape])) is not None:
                each[index], shapes = cost.flops, trace.shapes[shape]
                calls = Calls(
                    trace.text(name), shapes, cost, int(count), times[index], kernels[index]
                )
                self.groups.append(calls)
        self.rows, self.flops = rows, each[group_of]

    def _times(self, rows: Array, group_of: Array, size: int) -> tuple[list[float], list[str]]:
        """Gives the time of each group of calls, and the name of its longest kernel."""
        timeline, names = self._timeline, [""] * size
        host, device = timeline.host, timeline.device
        if not len(device):
            return np.bincount(group_of, (host.end - host.start)[rows], size).tolist(), names
        group = np.full(len(host) + 1, NOBODY, np.int32)
        group[rows] = group_of
        owner = np.append(nesting.nearest(timeline.parent, group[:-1] != NOBODY), [NOBODY])
        of_kernel = group[owner[timeline.launcher]]
        ours = (of_kernel != NOBODY) & timeline.trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
        of_kernel, length = of_kernel[ours], (device.end - device.start)[ours]
        longest, order = np.full(size, NOBODY), np.argsort(length)
        longest[of_kernel[order]] = device.name[ours][order]
        names = ["" if name == NOBODY else timeline.trace.text(name) for name in longest]
        return np.bincount(of_kernel, length, size).tolist(), names

    def summed_up(self) -> Compute | None:
        if not self.groups:
            return None
        timeline = self._timeline
        host, device = timeline.host, timeline.device
        if len(device):
            ours = timeline.in_steps.holds(device.launch)
            works = ours & timeline.trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
            whole_ns = (device.end - device.start)[works].sum()
        else:
            whole_ns = (host.end - host.start)[timeline.is_outer_call].sum()
        return Compute(
            flops=float(self.flops.sum()),
            bytes=float(sum(calls.cost.bytes * calls.count for calls in self.groups)),
            counted_us=micro(sum(calls.ns for calls in self.groups)),
            whole_us=micro(whole_ns),
        )
