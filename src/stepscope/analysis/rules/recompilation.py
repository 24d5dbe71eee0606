from stepscope.analysis.advisers.interruptions import COMPILER
from stepscope.analysis.ledger.table import COMPUTE
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import OF_AN_IDLE_DEVICE, Measurements, TraceRule


class Recompilation(TraceRule):
    kind = "recompilation"
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE[::-1])
    yields_to_samples = True
    summary, remedy = COMPILER
    evidence = "compilations ({count} a step) take {lost}"

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        return measured.of_spans(host.spans(trace.named(host, vocabulary.COMPILATION)))
