from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


class Recompilation(TraceRule):
    kind = "recompilation"
    smallest_share = 0.02
    yields_to_samples = True
    summary = "torch.compile compiles during training"
    evidence = "compilations ({count} a step) take {lost}"
    remedy = (
        "Run with TORCH_LOGS=recompiles to see which guard fails. Mark changing sizes as dynamic, "
        "and pass changing numbers as tensors. If these were the first steps, capture later ones."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        return measured.of_spans(host.spans(trace.named(host, vocabulary.COMPILATION)))
