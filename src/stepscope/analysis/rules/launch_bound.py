from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.metrics.device import LONGEST_LAUNCH_NS
from stepscope.analysis.model.digest import Digest, Symptom
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule
from stepscope.base.units import duration_us

_TINY_KERNEL_US = 25


class LaunchBound(TraceRule):
    kind = "launch_bound"
    part_of = (IDLE,)
    summary = "The host cannot launch tiny kernels fast enough"
    evidence = "the device waits {lost} a step for launches, and the median kernel takes {kernel}"
    remedy = (
        "Use a larger batch, torch.compile or graph capture, so that each launch does more work."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        if (device := measured.device) is None:
            return None
        gaps = device.idle_causes.get("host_busy", Spans.of())
        is_short = gaps.end - gaps.start < LONGEST_LAUNCH_NS
        in_the_driver = measured.timeline.host.spans(device.is_a_slow_driver_call)
        return measured.of_spans(Spans(gaps.start[is_short], gaps.end[is_short]) - in_the_driver)

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        return share >= self.smallest_share and 0 < _median_kernel_us(digest) < _TINY_KERNEL_US

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        return super().figures(digest, symptom) | {"kernel": duration_us(_median_kernel_us(digest))}


def _median_kernel_us(digest: Digest) -> float:
    return (digest.device and digest.device.median_kernel_us) or 0
