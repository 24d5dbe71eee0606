"""The kinds of finding, and how they are applied."""

from statistics import fmean

from stepscope.analysis.findings.ai_cpu import AiCpu
from stepscope.analysis.findings.data_loading import DataLoading
from stepscope.analysis.findings.exposed_communication import ExposedCommunication
from stepscope.analysis.findings.format_conversion import FormatConversion
from stepscope.analysis.findings.garbage_collection import GarbageCollection
from stepscope.analysis.findings.host_sync import HostSync
from stepscope.analysis.findings.launch_bound import LaunchBound
from stepscope.analysis.findings.recompilation import Recompilation
from stepscope.analysis.findings.rule import Finding, Measurements, Rule
from stepscope.analysis.findings.straggler import about_straggler
from stepscope.analysis.findings.unfused_optimizer import UnfusedOptimizer
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Digest, Symptom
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
]


def measure(measured: Measurements) -> dict[str, Symptom]:
    found = {rule.kind: rule.measure(measured) for rule in RULES}
    return {kind: symptom for kind, symptom in found.items() if symptom and symptom.lost_us > 0}


def unmeasured(digest: Digest) -> list[str]:
    """The kinds that are newer than a stored digest."""
    return [rule.kind for rule in RULES if rule.kind not in digest.measured]


def find(digests: list[Digest], straggler: Straggler | None) -> list[Finding]:
    """The largest first."""
    found = [] if straggler is None else [about_straggler(straggler)]
    for rule in RULES:
        shares = [(_share(rule, digest, straggler), digest) for digest in digests]
        if affected := [(share, digest) for share, digest in shares if share]:
            found.append(_finding(rule, affected, name_ranks=len(digests) > 1))
    return sorted(found, key=lambda finding: -finding.share)


def _share(rule: Rule, digest: Digest, straggler: Straggler | None) -> float:
    """Zero unless it deserves a finding."""
    symptom = digest.symptoms.get(rule.kind)
    if symptom is None or not digest.steps_us:
        return 0
    share = rule.lost_us(digest, symptom, straggler) / digest.steps_us
    return share if rule.deserves_a_finding(digest, symptom, share) else 0


def _finding(rule: Rule, affected: list[tuple[float, Digest]], *, name_ranks: bool) -> Finding:
    worst = max(affected, key=lambda pair: pair[0])[1]
    evidence = rule.evidence.format(**rule.figures(worst, worst.symptoms[rule.kind]))
    ranks = [digest.rank for _, digest in affected]
    return Finding(
        kind=rule.kind,
        summary=rule.summary + (f" on {named_ranks(ranks)}" if name_ranks else ""),
        evidence=f"On rank {worst.rank}, {evidence}.",
        remedy=rule.remedy,
        share=round(fmean(share for share, _ in affected), 4),
        ranks=ranks,
    )
