from stepscope.analysis.findings.rule import Measurements, Rule
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom


class DataLoading(Rule):
    kind = "data_loading"
    smallest_share = 0.10
    summary = "Training waits for data"
    evidence = "{lost} a step goes to fetching {count} batch(es), with nothing else to do"
    remedy = (
        "Raise the DataLoader's num_workers and prefetch_factor, set persistent_workers and "
        "pin_memory, and move decoding out of the loop or the data to faster storage."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        fetches = trace.named(host, vocabulary.DATA)
        return measured.of_events(host, fetches, measured.phases["data_loading"])
