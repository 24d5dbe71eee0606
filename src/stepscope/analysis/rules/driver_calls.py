import numpy as np

from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule

_FEW_CALLS = 3
_ON_ASCEND = "PYTORCH_NPU_ALLOC_CONF"


class DriverCalls(TraceRule):
    kind = "driver_calls"
    part_of = ("host_sync", IDLE)
    summary = "The device waits while the driver allocates and frees memory"
    evidence = "such calls ({count} a step) leave it idle for {lost}; most of it in {culprits}"
    remedy = (
        "Remove any empty_cache() from the loop. Keep shapes steady, or set "
        "expandable_segments:True in the allocator's settings."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        if (device := measured.device) is None:
            return None
        timeline, rows = measured.timeline, np.flatnonzero(device.is_a_slow_driver_call)
        calls = Spans(timeline.host.start[rows], timeline.host.end[rows])
        idle = (device.waits_for_a_launch & timeline.in_steps).within(calls)
        # A long call that sets a library up has many short ones beside it.
        rows, idle = (each[idle > idle.max(initial=0) / 100] for each in (rows, idle))
        names, places = measured.calls_named(rows, idle), measured.places_of_calls(rows, idle)
        return Symptom(micro(idle.sum()), len(rows), names, places)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        steps, call = len(digest.steps), symptom.culprits[0].partition(" ")[0]
        # CANN's libraries set themselves up with allocations, but free nothing.
        if digest.ascend and any("Free" in name for name in symptom.culprits):
            return self.summary, self.remedy.replace("the allocator's settings", _ON_ASCEND)
        if symptom.count >= steps > 1 or (symptom.count > _FEW_CALLS and "alloc" in call.lower()):
            return self.summary, self.remedy
        return (
            f"The device waits for a one-off {call}, as when a library starts",
            "Record later steps, after a warm-up. If it recurs, look for an empty_cache().",
        )
