from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.rules.trace_rule import KernelRule, Measurements


class FormatConversion(KernelRule):
    kind = "format_conversion"
    summary = "Tensors are converted between layouts"
    evidence = "TransData kernels ({count} a step) take {lost}"
    remedy = (
        "Set torch_npu.npu.config.allow_internal_format = False, or keep tensors in one layout "
        "and avoid views between convolutions and matrix products."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace = measured.timeline.trace
        conversions = trace.named(trace.device, vocabulary.FORMAT_CONVERSION)
        return measured.of_events(trace.device, conversions)
