from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


class GarbageCollection(TraceRule):
    kind = "garbage_collection"
    smallest_share = 0.05
    yields_to_samples = True
    summary = "Python's garbage collector pauses training"
    evidence = "collections ({count} a step) take {lost}"
    remedy = (
        "Call gc.collect() less often if the loop does. Call gc.freeze() after set-up, or "
        "gc.disable() and collect at the same step on all ranks."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        return measured.of_spans(measured.timeline.trace.collections)
