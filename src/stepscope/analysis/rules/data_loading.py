from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


class DataLoading(TraceRule):
    kind = "data_loading"
    part_of = (IDLE, "data_loading")
    yields_to_samples = True
    summary = "Training waits for data"
    evidence = "{lost} a step goes to fetching batches ({count} a step), with nothing else to do"
    remedy = (
        "A capture with stack samples names the function that makes the batches, and tells "
        "whether more workers would help."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        fetches = trace.named(host, vocabulary.DATA)
        return measured.of_events(host, fetches, measured.phases["data_loading"])
