"""The kinds of finding, and how they are applied."""

from collections import defaultdict
from itertools import zip_longest
from statistics import fmean

from stepscope.analysis.findings.ai_cpu import AiCpu
from stepscope.analysis.findings.costly_settings import CostlySettings
from stepscope.analysis.findings.cpu_contention import CpuContention
from stepscope.analysis.findings.data_loading import DataLoading
from stepscope.analysis.findings.exposed_communication import ExposedCommunication
from stepscope.analysis.findings.format_conversion import FormatConversion
from stepscope.analysis.findings.garbage_collection import GarbageCollection
from stepscope.analysis.findings.host_sync import HostSync
from stepscope.analysis.findings.input_pipeline import InputPipeline
from stepscope.analysis.findings.interruptions import Interruptions
from stepscope.analysis.findings.launch_bound import LaunchBound
from stepscope.analysis.findings.model_overhead import ModelOverhead
from stepscope.analysis.findings.recompilation import Recompilation
from stepscope.analysis.findings.rule import Finding, Measurements, Rule
from stepscope.analysis.findings.sample_rule import SampleRule, has_enough_samples
from stepscope.analysis.findings.slow_arithmetic import (
    Float32Products,
    MisalignedShapes,
    SlowOperator,
)
from stepscope.analysis.findings.straggler import about_straggler
from stepscope.analysis.findings.unfused_optimizer import UnfusedOptimizer
from stepscope.analysis.findings.user_code import UserCode
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Cause, Digest, Symptom
from stepscope.store.ranks import named_ranks

RULES: list[Rule] = [
    DataLoading(),
    HostSync(),
    LaunchBound(),
    ExposedCommunication(),
    GarbageCollection(),
    Recompilation(),
    UnfusedOptimizer(),
    AiCpu(),
    FormatConversion(),
    SlowOperator(),
    MisalignedShapes(),
    Float32Products(),
]
SAMPLE_RULES: list[SampleRule] = [
    UserCode(),
    InputPipeline(),
    ModelOverhead(),
    Interruptions(),
    CpuContention(),
    CostlySettings(),
]


def measure(measured: Measurements) -> dict[str, Symptom]:
    found = {rule.kind: rule.measure(measured) for rule in RULES}
    return {kind: symptom for kind, symptom in found.items() if symptom and symptom.lost_us > 0}


def causes(sampled: SampledSteps) -> list[Cause]:
    found = [cause for rule in SAMPLE_RULES for cause in rule.causes(sampled)]
    return sorted(found, key=lambda cause: -cause.share)


def names() -> tuple[str, ...]:
    return (
        *(rule.kind for rule in RULES),
        *(rule.name for rule in SAMPLE_RULES),
        "waits_across_ranks",
    )


def unmeasured(digest: Digest) -> list[str]:
    """The rules that are newer than a stored digest."""
    return [name for name in names() if name not in digest.measured]


def find(digests: list[Digest], straggler: Straggler | None) -> list[Finding]:
    """The largest saving first."""
    slowest = next((d for d in digests if straggler and d.rank == straggler.rank), None)
    found = [] if straggler is None else [about_straggler(straggler, slowest)]
    name_ranks = len(digests) > 1
    # With a device, ranks also differ in how much of their communication is hidden.
    on_hosts = [digest for digest in digests if digest.device is None]
    least_waiting = slowest or min(on_hosts, key=lambda d: d.mean_us("communication"), default=None)
    for rule in RULES:
        losses = [(_lost_us(rule, digest, least_waiting), digest) for digest in digests]
        if affected := [(_cause(rule, digest, us), digest.rank) for us, digest in losses if us]:
            found.append(_finding(affected, name_ranks=name_ranks))
    sampled = [(c, d.rank) for d in digests if d.sampled for c in d.sampled.causes]
    return by_saving(found + across_ranks(sampled, name_ranks=name_ranks))


def by_saving(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -(finding.saving_us or 0))


def across_ranks(causes: list[tuple[Cause, int]], *, name_ranks: bool) -> list[Finding]:
    """Takes each cause with its rank."""
    alike, found = defaultdict(list), []
    for cause, rank in causes:
        alike[cause.kind, cause.where[0].function if cause.where else ""].append((cause, rank))
    for same in alike.values():
        # Two lines of one function on one rank stay two findings.
        by_rank = [
            [pair for pair in same if pair[1] == rank] for rank in dict.fromkeys(r for _, r in same)
        ]
        found += [
            _finding(list(filter(None, row)), name_ranks=name_ranks)
            for row in zip_longest(*by_rank)
        ]
    return found


def _lost_us(rule: Rule, digest: Digest, slowest: Digest | None) -> float:
    """Zero unless it deserves a finding."""
    symptom = digest.symptoms.get(rule.kind)
    if symptom is None or not digest.steps_us or _is_a_fragment(digest):
        return 0
    sampled_too = digest.sampled and any(c.kind == rule.kind for c in digest.sampled.causes)
    if sampled_too or (rule.yields_to_samples and has_enough_samples(digest)):
        return 0
    lost_us = rule.lost_us(digest, symptom, slowest)
    return lost_us if rule.deserves_a_finding(digest, symptom, lost_us / digest.steps_us) else 0


def _is_a_fragment(digest: Digest) -> bool:
    """All that was recorded is the start of one step."""
    cut = digest.unfinished_step
    is_all = cut is not None and digest.steps[-1].step == cut.step
    return is_all and digest.steps_us < (digest.usual_step_us or 0)


def _cause(rule: Rule, digest: Digest, lost_us: float) -> Cause:
    symptom = digest.symptoms[rule.kind]
    return Cause(
        kind=rule.kind,
        summary=rule.summary + "".join(f", in {place}" for place in symptom.where[:1]),
        evidence=rule.evidence.format(**rule.figures(digest, symptom)),
        remedy=rule.remedy,
        share=lost_us / digest.steps_us,
        saving_us=round(lost_us / len(digest.steps), 1),
        where=symptom.where,
        call_path=[str(place) for place in symptom.where[::-1]],
    )


def _finding(affected: list[tuple[Cause, int]], *, name_ranks: bool) -> Finding:
    worst, its_rank = max(affected, key=lambda pair: pair[0].share)
    ranks = list(dict.fromkeys(rank for _, rank in affected))
    return Finding(
        kind=worst.kind,
        summary=worst.summary + (f" on {named_ranks(ranks)}" if name_ranks else ""),
        evidence=f"On rank {its_rank}, {worst.evidence}.",
        remedy=worst.remedy,
        share=round(fmean(cause.share for cause, _ in affected), 4),
        ranks=ranks,
        where=worst.where,
        saving_us=worst.saving_us,
        call_path=worst.call_path,
    )
