from stepscope.analysis.advisers.interruptions import COLLECTOR
from stepscope.analysis.ledger.table import COMPUTE
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import OF_AN_IDLE_DEVICE, Measurements, TraceRule


class GarbageCollection(TraceRule):
    kind = "garbage_collection"
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE[::-1])
    yields_to_samples = True
    summary, remedy = COLLECTOR
    evidence = "collections ({count} a step) take {lost}"

    def measure(self, measured: Measurements) -> Symptom | None:
        return measured.of_spans(measured.timeline.trace.collections)
