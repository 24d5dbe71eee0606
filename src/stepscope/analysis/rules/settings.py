"""Settings that cost time: dtypes, debug modes, a rank's odd environment and its network."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import UNKNOWN
from stepscope.analysis.ledger.table import IDLE, PASSES, Ledger
from stepscope.analysis.metrics.run_timeline import RunProfile
from stepscope.analysis.model import environment
from stepscope.analysis.model.environment import Suspect, suspect_variables, suspects_in
from stepscope.analysis.model.finding import ITS_TIME, Finding, Urgency
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    may_be_in_an_operator,
    share_in,
    total_us,
)
from stepscope.analysis.rules.rule import (
    OF_AN_IDLE_DEVICE,
    Explanation,
    Rule,
    split_off,
    with_no_figure,
)
from stepscope.store.samples import ANOMALY_DETECTION, ThreadState
from stepscope.util.wording import size

# Dtypes and debug modes that slow the whole model down.


_ANOMALY_MODE = "Autograd's anomaly detection is on"


class CostlySettings(Rule):
    kinds = ("debug_mode", "costly_dtype")
    needs = ("samples",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if (profile := ledger.profile) is None:
            return
        for found in filter(None, (each(ledger, profile) for each in _SETTINGS)):
            if found.share >= thresholds.FROM_A_TRACE[found.kind]:
                yield found
            elif found.summary == _ANOMALY_MODE and profile.trace is None:
                said = "The job has run backward with it. What it costs there, samples do not show."
                yield replace(with_no_figure(found, said), urgency=Urgency.COMES_SECOND)


class SuspectSettings(Explanation):
    needs = ("samples", "traces")

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        for setting in _suspects(evidence):
            if finding.kind in setting.shows_as:
                return finding.with_more(
                    f"The job runs with {setting.name}, which {setting.effect}.",
                    f"First try it without {setting.name}. {finding.remedy}",
                )
        return finding

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        said = " ".join(f"{each.summary} {each.evidence} {each.remedy}" for each in findings)
        settings = [each.settings for each in evidence.samples[:1]]
        if modes := [mode for each in settings for mode in each.debug_modes if mode not in said]:
            how = " A capture tells what it costs." if evidence.about == "run" else ""
            yield f"The job runs with {', '.join(modes)}, which can slow every step.{how}"
        for setting in _suspects(evidence):
            if setting.name not in said + "".join(modes):
                yield f"The job runs with {setting.name}, which {setting.effect}."


def _suspects(evidence: Evidence) -> list[Suspect]:
    if evidence.samples:
        return list(suspects_in(evidence.samples[0].settings))
    return list(suspect_variables(next(iter(evidence.environments.values()), {})))


def _launch_blocking(ledger: Ledger, profile: Profile) -> Finding | None:
    # Each launch then waits for its kernel, so the device idles whenever the host works.
    name = f"{'ASCEND' if profile.settings.device == 'NPU' else 'CUDA'}_LAUNCH_BLOCKING=1"
    if name not in profile.settings.debug_modes or not ledger.sees_the_device:
        return None
    idle_us = ledger.us(IDLE)
    if isinstance(profile, RunProfile) and (device := profile.timeline.device) is not None:
        if sum(device.busy_us.values()) > device.step_us / 10:
            return None  # The host does run ahead.
        working = (
            s for s in profile.samples if s.state is ThreadState.PYTHON or not _may_launch(s)
        )
        idle_us = min(ledger.step_us * total_us(working) / profile.us, device.most_idle_us())
    return split_off(
        ledger,
        "debug_mode",
        min(idle_us, ledger.step_us - idle_us),
        (*OF_AN_IDLE_DEVICE, UNKNOWN),
        f"{name} makes every launch wait for its kernel",
        f"The device idles while the host works, and {ITS_TIME} a step could otherwise overlap.",
        f"Launch without {name}.",
        claim="defect",
    )


def _may_launch(sample: Sample) -> bool:
    return sample.activity in classify.COMPUTE or may_be_in_an_operator(sample)


def _anomaly_detection(ledger: Ledger, profile: Profile) -> Finding | None:
    stacks_us, checks_us = (
        ledger.us("anomaly_detection"),
        profile.trace.nan_checks_us if profile.trace else 0,
    )
    if not stacks_us and ANOMALY_DETECTION not in profile.settings.debug_modes:
        return None
    return split_off(
        ledger,
        "debug_mode",
        stacks_us + checks_us * ledger.trace_scale,
        ("anomaly_detection", "backward"),
        _ANOMALY_MODE,
        f"It takes {ITS_TIME} to note operators' stacks"
        + (", and to look for NaN in backward" if checks_us else "")
        + ".",
        f"Remove {ANOMALY_DETECTION}, or the detect_anomaly that sets it.",
        claim="defect",
    )


def _dtype(ledger: Ledger, profile: Profile) -> Finding | None:
    settings = profile.settings
    dtype = max(settings.dtypes, key=settings.dtypes.__getitem__, default=None)
    emulated = dtype in ("float16", "bfloat16") and dtype not in settings.native_dtypes
    if dtype != "float64" and (profile.on_a_device or not emulated):
        return None
    compute_us, passes = ledger.us(*PASSES, "optimizer"), profile.doing(*classify.COMPUTE)
    compute_us *= 1 if ledger.sees_the_device else 1 - share_in(passes, ThreadState.PYTHON)
    why = "float32 moves half the bytes and does at least twice the arithmetic"
    why = "this processor has no instructions for it" if emulated else why
    found = split_off(
        ledger,
        "costly_dtype",
        compute_us / 2,
        (*PASSES[::-1], "optimizer"),
        f"The model trains in {dtype}",
        f"Half of its operators' time, {ITS_TIME}, is taken as the gain, since {why}.",
        "Use float32, unless you need this dtype: look for .double(), .to(dtype) and "
        "torch.set_default_dtype.",
    )
    return replace(found, is_unconfirmed=False)


_SETTINGS = (_anomaly_detection, _launch_blocking, _dtype)


# What lies around a rank: an environment unlike its peers', and the network that it uses.


_OF_THE_NETWORK = ("exposed_communication", "slow_link", "small_collectives")
_LAST_PERIODS, _MOST_NOTES = 10, 5
# What is sent between nodes in a second while gradients pass, at the least.
_BUSY_BYTES = 10 << 20
_TO_INFINIBAND = (
    "Launch once with NCCL_DEBUG=INFO, whose NET/IB lines tell why. Check NCCL_IB_DISABLE, "
    "NCCL_IB_HCA, and that the container has /dev/infiniband and libibverbs."
)


class OddRank(Explanation):
    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        if finding.kind in ("straggler", "hang", "slow_link"):
            for ranks, said in environment.odd_ranks(evidence.environments):
                if set(ranks) & set(finding.ranks):
                    return finding.with_more(said, f"Set it up like its peers. {finding.remedy}")
        return finding

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> list[str]:
        found = [said for _, said in environment.odd_ranks(evidence.environments)]
        return [s for s in found if not any(s in f.evidence for f in findings)][:_MOST_NOTES]


class Network(Explanation):
    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        changes = evidence.run.summary.changes if evidence.run else []
        has_slowed = finding.kind == "slowdown" and changes[-1].cause == "communication"
        if finding.kind in _OF_THE_NETWORK or has_slowed:
            for said, is_on_sockets in _transports(evidence):
                if is_on_sockets:
                    return finding.with_more(said, _TO_INFINIBAND, because="NCCL runs on sockets")
                return finding.with_more(said)
        return finding

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> list[str]:
        found = [said for said, is_on_sockets in _transports(evidence) if is_on_sockets][:1]
        untold = [said for said in found if not any(said in each.evidence for each in findings)]
        return [f"NCCL seems to run on sockets. {said} {_TO_INFINIBAND}" for said in untold]


def _transports(evidence: Evidence) -> Iterator[tuple[str, bool]]:
    """Says what carries the traffic of each node with InfiniBand, and whether sockets do."""
    for timeline in evidence.timelines:
        periods = [p for p in timeline.periods if p.steps and "infiniband_bytes" in p.counts]
        periods, settings = periods[-_LAST_PERIODS:], timeline.header.settings
        if not periods or settings is None or settings.device != "CUDA":
            continue
        seconds = sum(period.end - period.start for period in periods)
        sockets, infiniband = (
            sum(period.counts.get(name, 0) for period in periods) / seconds
            for name in ("socket_bytes", "infiniband_bytes")
        )
        if max(sockets, infiniband) > _BUSY_BYTES:
            yield (
                f"{timeline.header.host} sends {size(infiniband)} a second through InfiniBand's "
                f"ports, and {size(sockets)} through sockets.",
                infiniband < sockets / 100,
            )
