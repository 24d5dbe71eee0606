"""Products, convolutions and attention that a device runs more slowly than it could."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import compress

from stepscope.analysis.metrics.arithmetic import Calls
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.peaks import known_tflops
from stepscope.analysis.rules.trace_rule import MOST_CULPRITS, Measurements, TraceRule

# A shorter call cannot fill a device, whatever its shapes.
_SHORTEST_NS = 100_000
_FASTEST_DEVICE = 3e6
_FAR_BELOW, _BELOW = 4, 1.5
# Tensor cores load rows in pieces of this many bytes.
_ALIGNMENT = 16
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}
_ON_TENSOR_CORES = re.compile(r"tf32|tensorop|s1688|xf32", re.IGNORECASE)


class _ArithmeticRule(TraceRule):
    @abstractmethod
    def losses(self, groups: list[Calls], peak: float | None) -> Iterator[tuple[Calls, float]]:
        """Gives the calls at fault, with the nanoseconds that each loses. `peak` is in FLOP/ns."""

    def measure(self, measured: Measurements) -> Symptom | None:
        if measured.device is None:
            return None
        tflops = known_tflops(measured.timeline.trace.device_name)
        peak = tflops and 1000 * tflops
        # Eight bits and a causal mask each double it. A faster call has a wrong time.
        possible = 4 * (peak or _FASTEST_DEVICE)
        groups = [g for g in measured.arithmetic.groups if 0 < g.flops_per_ns < possible]
        found = sorted(self.losses(groups, peak), key=lambda loss: -loss[1])
        culprits = [
            f"{calls.name} {calls.shapes} at {calls.flops_per_ns / 1000:.3g} TFLOP/s"
            + "".join(f" (size {size})" for size in compress(calls.cost.sizes, _odd_sizes(calls)))
            for calls, _ in found[:MOST_CULPRITS]
        ]
        count = sum(calls.count for calls, _ in found)
        return Symptom(micro(sum(ns for _, ns in found)), count, culprits)

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        """A device that mostly idles gains nothing from faster kernels."""
        device = digest.device
        return share >= self.smallest_share and not (device and device.idle_us > device.span_us / 2)


def _least_ns(calls: Calls, groups: list[Calls]) -> float | None:
    """Assumes the best arithmetic that others of its dtype reach, and the best bandwidth of any."""
    peers = [g for g in groups if g is not calls and g.cost.dtype == calls.cost.dtype]
    if not peers:
        return None
    computing = calls.cost.flops / max(peer.flops_per_ns for peer in peers)
    bandwidth = max(group.cost.bytes * group.count / group.ns for group in groups)
    return calls.count * max(computing, calls.cost.bytes / bandwidth if bandwidth else 0)


def _heaviest(groups: list[Calls]) -> list[Calls]:
    return sorted((g for g in groups if g.ns >= g.count * _SHORTEST_NS), key=lambda g: -g.ns)[:100]


def _odd_sizes(calls: Calls) -> list[bool]:
    element = _ELEMENT_BYTES.get(calls.cost.dtype, _ALIGNMENT)
    return [size > _ALIGNMENT and size * element % _ALIGNMENT != 0 for size in calls.cost.sizes]


class SlowOperator(_ArithmeticRule):
    kind = "slow_operator"
    summary = "A heavy operator runs far below what others reach on this device"
    evidence = "at their pace, {culprits} would take {lost} a step less"
    remedy = (
        "Look at its shapes and its memory layout: one large product in place of many thin ones, "
        "channels_last for a convolution, or another attention back end."
    )

    def losses(self, groups: list[Calls], peak: float | None) -> Iterator[tuple[Calls, float]]:
        for calls in _heaviest(groups):
            least = None if any(_odd_sizes(calls)) else _least_ns(calls, groups)
            if least is not None and calls.ns > _FAR_BELOW * least:
                yield calls, calls.ns - least


class MisalignedShapes(_ArithmeticRule):
    kind = "misaligned_shapes"
    summary = "Matrix sizes miss the hardware's alignment"
    evidence = "{culprits}: a size is no multiple of 16 bytes, which costs about {lost} a step"
    remedy = "Pad that size, such as the vocabulary or the hidden width, to a multiple of 64."

    def losses(self, groups: list[Calls], peak: float | None) -> Iterator[tuple[Calls, float]]:
        aligned = [calls for calls in groups if not any(_odd_sizes(calls))]
        for calls in _heaviest(groups):
            odd = _odd_sizes(calls)
            least = _least_ns(calls, [*aligned, calls]) if any(odd) else None
            near_the_peak = peak is not None and calls.flops_per_ns > peak / 3
            # With nothing to compare: the columns always lie side by side in memory.
            if least is None and any(odd[2:]) and not near_the_peak:
                yield calls, calls.ns / 2
            elif least is not None and calls.ns > _BELOW * least:
                yield calls, calls.ns - least


class Float32Products(_ArithmeticRule):
    kind = "float32_products"
    summary = "Products run in float32, where a lower precision would be faster"
    evidence = "16 bits would save roughly {lost} a step, in {culprits}"
    remedy = (
        "If the model tolerates it, use torch.autocast with bfloat16, or at least "
        'torch.set_float32_matmul_precision("high").'
    )

    def losses(self, groups: list[Calls], peak: float | None) -> Iterator[tuple[Calls, float]]:
        for calls in groups:
            if calls.cost.dtype == "float32" and calls.ns >= calls.count * _SHORTEST_NS / 2:
                yield calls, calls.ns * (0.5 if _ON_TENSOR_CORES.search(calls.kernel) else 0.75)
