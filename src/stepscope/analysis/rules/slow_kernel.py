"""Kernels in which, by the AI Core's counters, no unit has much to do."""

from collections import Counter

import numpy as np

from stepscope.analysis.model.ascend import KernelDetails
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.rules.trace_rule import MOST_CULPRITS, Measurements, TraceRule
from stepscope.base.units import counted

_SHORTEST_NS = 100_000
# Good kernels keep one unit as busy as the first. Those under the second are judged.
_GOOD, _POOR = 0.8, 0.4
# No card has fewer cube cores, and each has two vector cores beside it.
_FEWEST_CORES = 20


def _share_of_the_cores(kernel: KernelDetails) -> float:
    return min(kernel.blocks / _FEWEST_CORES / (1 if kernel.is_cube else 2), 1) or 1


def _reason(kernel: KernelDetails) -> str:
    if _share_of_the_cores(kernel) <= _POOR:
        return f"runs on {counted(kernel.blocks, 'core')}"
    if kernel.scalar > 2 * kernel.busy:
        return "is bound by the scalar unit"
    return f"has {kernel.unit} as its busiest unit, at about {round(kernel.busy, 1):.0%}"


class SlowKernel(TraceRule):
    kind = "slow_kernel"
    only_on_ascend = True
    summary = "Heavy kernels leave the AI Core mostly idle"
    evidence = "with one unit kept busy, calls ({count} a step) would take {lost} less: {culprits}"
    remedy = (
        "Change what it is given: a longer and contiguous last axis, sizes that are multiples of "
        "16, and a 16-bit or 32-bit type. Or use an equivalent operator."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, trace, kernels = (
            measured.timeline,
            measured.timeline.trace,
            measured.timeline.device,
        )
        if measured.device is None:
            return None
        binding = measured.device.binding & timeline.in_true_steps
        length = binding.within(Spans(kernels.start, kernels.end))
        lost, culprits = np.zeros(len(kernels)), Counter[str]()
        for row in np.flatnonzero(length >= _SHORTEST_NS).tolist():
            kernel = trace.ascend.kernels.get(int(kernels.start[row]))
            if (
                kernel
                and kernel.unit
                and (used := kernel.busy * _share_of_the_cores(kernel)) < _POOR
            ):
                lost[row] = length[row] * (1 - used / _GOOD)
                name = trace.text(kernels.name[row]).rpartition("_")[2]
                shapes = trace.shapes[kernels.shape[row]].rstrip(";")[:40]
                culprits[f"{name} [{shapes}] {_reason(kernel)}"] += int(lost[row])
        names = [name for name, _ in culprits.most_common(MOST_CULPRITS)]
        places = measured.places_of_kernels(lost > 0, lost[lost > 0])
        return Symptom(micro(lost.sum()), int((lost > 0).sum()), names, places)

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        """A table of kernels alone does not tell for what the device idles."""
        device = digest.device
        return share >= self.smallest_share and not (device and device.idle_us > device.span_us / 2)
