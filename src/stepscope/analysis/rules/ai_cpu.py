from stepscope.analysis.model.digest import Symptom
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.trace_rule import KernelRule, Measurements


class AiCpu(KernelRule):
    kind = "ai_cpu"
    summary = "Operators fall back to the AI CPU"
    evidence = "kernels ({count} a step) take {lost} there: {culprits}"
    remedy = (
        "Give them data types that the AI Core supports (int32 for int64, float32 for float64), "
        "or use an equivalent operator."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace = measured.timeline.trace
        return measured.of_events(trace.device, trace.of_kind(trace.device, Kind.AI_CPU))
