"""Faults of kernels and launches that only an Ascend result shows."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, Ledger
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import KernelDetails
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.trace import UNKNOWN, Kind
from stepscope.analysis.rules.rule import (
    MOST_CULPRITS,
    OF_AN_IDLE_DEVICE,
    KernelRule,
    Measurements,
    Rule,
    TraceRule,
    of_all_ranks,
)
from stepscope.util.wording import counted, duration_us


class AiCpu(KernelRule):
    kind = "ai_cpu"
    summary = "Operators fall back to the AI CPU"
    evidence = "kernels ({count} a step) take {lost} there: {culprits}"
    remedy = (
        "Give them data types that the AI Core supports (int32 for int64, float32 for float64), "
        "or use an equivalent operator."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace = measured.timeline.trace
        return measured.of_events(trace.device, trace.of_kind(trace.device, Kind.AI_CPU))


class FormatConversion(KernelRule):
    kind = "format_conversion"
    summary = "Tensors are converted between layouts"
    evidence = "TransData kernels ({count} a step) take {lost}"
    remedy = (
        "Set torch_npu.npu.config.allow_internal_format = False, or keep tensors in one layout "
        "and avoid views between convolutions and matrix products."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace = measured.timeline.trace
        conversions = trace.named(trace.device, vocabulary.FORMAT_CONVERSION)
        return measured.of_events(trace.device, conversions)


_LOWERED = 0.95
# The slowest card of the Ascend 910B family is rated at this.
_LEAST_FULL_MHZ = 1500


class AscendClock(Rule):
    """An AI Core that runs below its clock, by the readings in an Ascend result."""

    kinds = ("device_throttled",)
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        return of_all_ranks(self._on_each_rank(evidence), evidence)

    def _on_each_rank(self, evidence: Evidence) -> Iterator[Finding]:
        # One that costs too little for a finding becomes a note, since the card is still sick.
        results = [(digest, digest.ascend) for digest in evidence.traces if digest.ascend]
        of_peers = max((ascend.full_mhz or 0 for _, ascend in results), default=0)
        for digest, ascend in results:
            own = ascend.full_mhz or 0
            full_mhz = own if ascend.is_rated else max(of_peers, _LEAST_FULL_MHZ)
            if ascend.clock_mhz and ascend.clock_mhz < _LOWERED * full_mhz and digest.steps_us:
                lost_us = ascend.binding_us * max(1 - (ascend.binding_mhz or 0) / full_mhz, 0)
                steps = len(digest.steps)
                yield Finding(
                    kind="device_throttled",
                    summary=f"The AI Core's clock is lowered to {ascend.clock_mhz:.0f} MHz",
                    evidence=f"it should be at least {full_mhz:.0f} MHz. A step waits "
                    f"{duration_us(ascend.binding_us / steps)} for kernels, and the saving takes "
                    "all of those to follow the clock",
                    remedy="Look at that card's temperature and power with npu-smi info, and have "
                    "its cooling checked. Until that is mended, run the job without that node.",
                    share=lost_us / digest.steps_us,
                    ranks=[digest.rank],
                    saving_us=lost_us / steps,
                    basis=Basis.TRACE,
                    part_of=("straggler", *COMPUTE),
                )


# Launches that CANN holds up: it compiles an operator, or waits for each kernel.


_READS_A_VALUE = re.compile(
    r"^aten::(item|_local_scalar_dense|is_nonzero|nonzero|copy_|_to_copy|masked_select|equal)$"
)
_MANY_LAUNCHES, _MOST_LAUNCHES = 20, 0.5


class OperatorCompilation(TraceRule):
    kind = "operator_compilation"
    only_on_ascend = True
    part_of = OF_AN_IDLE_DEVICE
    summary = "Operators go through CANN's compiler during training"
    evidence = "calls ({count} a step) leave the device idle for {lost}; most are for {culprits}"
    remedy = (
        "Call torch_npu.npu.set_compile_mode(jit_compile=False) and set "
        "torch_npu.npu.config.allow_internal_format = False, so that built kernels serve every "
        "shape. If these were the first steps, capture later ones."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host, device = measured.timeline, measured.timeline.host, measured.device
        compiles = timeline.trace.named(host, vocabulary.OPERATOR_COMPILATION, Kind.RUNTIME)
        if device is None or not compiles.any():
            return None
        calls = host.spans(compiles)
        idle = (device.waits_for_a_launch & timeline.in_true_steps).within(calls)
        # They run on the queue's thread, so only the kernels that they submit lead to the job.
        call = calls.index_of(timeline.device.launch_end)
        is_known = (call >= 0) & (timeline.launcher >= 0)
        launchers, weights = timeline.launcher[is_known], idle[call[is_known]] + 1
        outer = timeline.outer_call[launchers]
        names = measured.calls_named(np.where(outer < 0, launchers, outer), weights)
        places = measured.places_of_kernels(is_known, weights)
        return Symptom(micro(idle.sum()), len(calls), names or ["unknown operators"], places)


class LaunchBlocking(TraceRule):
    kind, claim = "debug_mode", "defect"
    only_on_ascend = True
    part_of = OF_AN_IDLE_DEVICE
    summary = "Most launches wait for their kernel, as with ASCEND_LAUNCH_BLOCKING=1"
    evidence = "{count} launches a step are followed by a sync, and {lost} could otherwise overlap"
    remedy = "Launch without ASCEND_LAUNCH_BLOCKING, and remove any synchronize() from hooks."

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host, device = measured.timeline, measured.timeline.host, measured.device
        trace, kernels = timeline.trace, timeline.device
        is_submitted = trace.of_kind(kernels, Kind.COMPUTE) & (kernels.launch_end != UNKNOWN)
        launches = np.sort(kernels.launch_end[is_submitted])
        reading = host.spans(trace.named(host, _READS_A_VALUE))
        is_a_sync = trace.named(host, vocabulary.SYNC, Kind.RUNTIME) & ~reading.holds(host.start)
        followed = len(np.unique(np.searchsorted(launches, host.start[is_a_sync])))
        if device is None or followed < max(_MANY_LAUNCHES, _MOST_LAUNCHES * len(launches)):
            return None
        waits_ns = timeline.lost(host.spans(is_a_sync))
        return Symptom(micro(min(timeline.lost(device.waits_for_a_launch), waits_ns)), followed, [])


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
    """Kernels in which, by the AI Core's counters, no unit has much to do."""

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
        """Tells whether the symptom is large enough.

        A table of kernels alone does not tell for what the device idles.
        """
        device = digest.device
        return share >= self.smallest_share and not (device and device.idle_us > device.span_us / 2)


# Each operator stands as its name and a space.
_FUSED_FORMS = {
    "npu_fusion_attention": "(matmul|bmm|baddbmm) ((mul|div|add|masked_fill|where) )*softmax "
    "(dropout )?(matmul|bmm) ",
    "npu_scaled_masked_softmax": "((mul|div) )?masked_fill softmax ",
    "npu_rms_norm": "pow mean add rsqrt mul (mul )?",
    "npu_rotary_mul": "(mul )?(chunk )?neg cat (mul ){1,2}add ",
    "npu_swiglu": "(chunk|split) (silu|sigmoid mul) mul ",
    "npu_geglu": "(chunk|split) gelu mul ",
    "npu_add_layer_norm": "add layer_norm ",
    "npu_group_norm_silu": "group_norm silu ",
}
_RUN = re.compile("|".join(rf"\b(?P<{name}>{run})" for name, run in _FUSED_FORMS.items()))
# These change only the view or the type, and may stand anywhere in a run.
_BETWEEN = re.compile(
    r"^aten::(to|type_as|view|reshape|transpose|permute|contiguous|slice|select|expand|t|"
    r"(un)?squeeze|size|empty\w*|as_strided)$"
)
_PRODUCT = re.compile("matmul", re.IGNORECASE)


class FusableOperators(TraceRule):
    """Runs of operators for which torch_npu has one fused operator."""

    kind = "fusable_operators"
    only_on_ascend = True
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE)
    summary = "Runs of small operators have a fused form on the NPU"
    evidence = "runs ({count} a step) would take about {lost} less, and their backward less too"
    remedy = "Replace them with {culprits}."

    def measure(self, measured: Measurements) -> Symptom | None:
        # A fused operator is taken to cost one launch, and its products or its longest kernel.
        timeline, trace, host = measured.timeline, measured.timeline.trace, measured.timeline.host
        is_a_call = timeline.is_outer_call & timeline.on_training_track
        rows = np.flatnonzero(is_a_call & ~trace.named(host, _BETWEEN))
        words = [trace.text(name).removeprefix("aten::").strip("_") for name in host.name[rows]]
        offsets = np.cumsum([0, *(len(word) + 1 for word in words)])
        runs = list(_RUN.finditer(" ".join([*words, ""])))
        if (device := measured.device) is None or not runs:
            return None
        first, end = np.searchsorted(offsets, np.array([run.span() for run in runs]).T)
        each = Spans(host.start[rows[first]], host.end[rows[end - 1]])
        kernels = timeline.device.take(trace.of_kind(timeline.device, Kind.COMPUTE))
        kernels = kernels.take(np.argsort(kernels.launch))
        length = (device.binding & timeline.in_true_steps).within(Spans(kernels.start, kernels.end))
        is_a_product = trace.named(kernels, _PRODUCT)
        lost = (timeline.in_true_steps - device.binding).within(each) * (1 - 1 / (end - first))
        forms = Counter[str]()
        for index, run in enumerate(runs):
            own = slice(*np.searchsorted(kernels.launch, (each.start[index], each.end[index])))
            stays = max(length[own].max(initial=0), length[own][is_a_product[own]].sum())
            lost[index] += length[own].sum() - stays
            forms[f"torch_npu.{run.lastgroup}"] += int(lost[index])
        names = [name for name, _ in forms.most_common(MOST_CULPRITS)]
        is_first = np.array([names[0] == f"torch_npu.{run.lastgroup}" for run in runs])
        places = measured.places_of_calls(rows[first][is_first], lost[is_first])
        return Symptom(micro(lost.sum()), len(runs), names, places)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        return self.summary, self.remedy.format(**self.figures(digest, symptom))
