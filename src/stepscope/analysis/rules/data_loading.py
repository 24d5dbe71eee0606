from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


class DataLoading(TraceRule):
    kind = "data_loading"
    smallest_share = 0.10
    yields_to_samples = True
    summary = "Training waits for data"
    evidence = "{lost} a step goes to fetching batches ({count} a step), with nothing else to do"
    remedy = (
        "If cores are free, raise the DataLoader's num_workers. Move decoding out of the loop, or "
        "the data to faster storage. A capture with stack samples names the function."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        fetches = trace.named(host, vocabulary.DATA)
        return measured.of_events(host, fetches, measured.phases["data_loading"])
