"""Runs of operators for which torch_npu has one fused operator."""

import re
from collections import Counter

import numpy as np

from stepscope.analysis.ledger.table import COMPUTE
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.trace_rule import (
    MOST_CULPRITS,
    OF_AN_IDLE_DEVICE,
    Measurements,
    TraceRule,
)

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
    kind = "fusable_operators"
    only_on_ascend = True
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE)
    summary = "Runs of small operators have a fused form on the NPU"
    evidence = "runs ({count} a step) would take about {lost} less, and their backward less too"
    remedy = "Replace them with {culprits}."

    def measure(self, measured: Measurements) -> Symptom | None:
        """A fused operator is taken to cost one launch, and its products or its longest kernel."""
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
