import re

import numpy as np

from stepscope.analysis.model.digest import Symptom, micro
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.trace_rule import OF_AN_IDLE_DEVICE, Measurements, TraceRule

_CALL = re.compile(r"^SyncBatchNorm(Backward)?$")


class SyncBatchNorm(TraceRule):
    kind = "sync_batch_norm"
    part_of = ("small_collectives", "exposed_communication", "communication", *OF_AN_IDLE_DEVICE)
    summary = "SyncBatchNorm stops every layer for a collective"
    evidence = "calls ({count} a step) keep the device from computing for {lost}"
    remedy = (
        "If each rank's batch is large enough, use plain BatchNorm. If not, give SyncBatchNorm a "
        "process group within the node, or use GroupNorm."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host, kernels = (
            measured.timeline,
            measured.timeline.host,
            measured.timeline.device,
        )
        rows = np.flatnonzero(timeline.trace.named(host, _CALL, Kind.OPERATOR))
        if measured.device is None or not len(rows):
            return None
        calls = host.spans(rows)
        theirs = timeline.trace.of_kind(kernels, Kind.COMMUNICATION) & calls.holds(kernels.launch)
        each = Spans(kernels.start[theirs], kernels.end[theirs])
        exposed = measured.phases["communication"].within(each)
        # The first of a step also waits for late ranks, which another call would then do.
        usual_ns = float(np.median(exposed)) if len(exposed) else 0
        lost_ns = usual_ns * len(exposed) + timeline.lost(
            measured.device.waits_for_a_launch & calls
        )
        places = measured.places_of_calls(rows, host.end[rows] - host.start[rows])
        return Symptom(micro(lost_ns), len(rows), [], places)
