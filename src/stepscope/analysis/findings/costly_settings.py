"""Dtypes and debug modes that slow the whole model down."""

from collections.abc import Iterator

from stepscope.analysis.findings.sample_rule import SampleRule, cause, is_large
from stepscope.analysis.metrics.sampled import SampledSteps, SampledTrace
from stepscope.analysis.model import code, vocabulary
from stepscope.analysis.model.code import Activity
from stepscope.analysis.model.digest import Cause
from stepscope.analysis.model.profile import total_us
from stepscope.base.units import duration_us
from stepscope.store.samples import ANOMALY_DETECTION, State

_SMALLEST_DEBUG_SHARE = 0.10


class CostlySettings(SampleRule):
    name = "costly_settings"

    def causes(self, sampled: SampledSteps) -> Iterator[Cause]:
        yield from _anomaly_detection(sampled)
        yield from _dtype(sampled)


def _anomaly_detection(sampled: SampledSteps) -> Iterator[Cause]:
    profile, checks_us = sampled.profile, 0.0
    stacks_us = total_us(profile.doing(Activity.ANOMALY_DETECTION))
    if not stacks_us and ANOMALY_DETECTION not in profile.settings.debug_modes:
        return
    if isinstance(sampled, SampledTrace):
        timeline = sampled.timeline
        checks = timeline.host.spans(timeline.trace.named(timeline.host, vocabulary.NAN_CHECK))
        checks_us = sampled.per_step_us(checks & sampled.host["backward"])
    if is_large(sampled, lost_us := stacks_us + checks_us, _SMALLEST_DEBUG_SHARE):
        yield cause(
            sampled,
            "debug_mode",
            lost_us,
            None,
            summary="Autograd's anomaly detection is on",
            evidence=f"{duration_us(stacks_us)} {profile.each} goes to noting operators' stacks"
            + f", and {duration_us(checks_us)} to looking for NaN in backward" * bool(checks_us),
            remedy=f"Remove {ANOMALY_DETECTION}, or the detect_anomaly that sets it.",
        )


def _dtype(sampled: SampledSteps) -> Iterator[Cause]:
    profile, settings = sampled.profile, sampled.profile.settings
    dtype = max(settings.dtypes, key=settings.dtypes.__getitem__, default=None)
    emulated = dtype in ("float16", "bfloat16") and dtype not in settings.native_dtypes
    if dtype != "float64" and (sampled.on_a_device or not emulated):
        return
    if isinstance(sampled, SampledTrace) and len(sampled.timeline.device):
        compute_us = profile.step_us - sampled.device_idle_us
    else:
        in_operators = [s for s in profile.doing(*code.COMPUTE) if s.state is not State.PYTHON]
        compute_us = total_us(in_operators)
    if is_large(sampled, compute_us / 2):
        why = (
            "this processor has no instructions for it; the gain is a guess of half"
            if emulated
            else "float32 moves half the bytes and does at least twice the arithmetic"
        )
        yield cause(
            sampled,
            "costly_dtype",
            compute_us / 2,
            None,
            summary=f"The model trains in {dtype}",
            evidence=f"its operators take {duration_us(compute_us)} {profile.each}, and {why}",
            remedy="Use float32, unless you need this dtype: look for .double(), .to(dtype) and "
            "torch.set_default_dtype.",
        )
