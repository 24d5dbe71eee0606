"""Launches that CANN holds up: it compiles an operator, or waits for each kernel."""

import re

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom, micro
from stepscope.analysis.model.trace import UNKNOWN, Kind
from stepscope.analysis.rules.trace_rule import OF_AN_IDLE_DEVICE, Measurements, TraceRule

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
