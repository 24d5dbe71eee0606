"""Lists the rules, and applies them."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger
from stepscope.analysis.model.digest import Digest, Symptom
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules import (
    ascend,
    ascend_links,
    cann_errors,
    compiler,
    device_health,
    endings,
    hang,
    host,
    leaks,
    not_finite,
    not_learning,
    operators,
    role_trouble,
    role_waits,
    settings,
    slowdown,
    straggler,
    waiting,
)
from stepscope.analysis.rules.rule import Measurements, Rule, TraceRule, of_all_ranks

# Explanations are added to a finding in this order.
RULES: list[Rule] = [
    ascend.AiCpu(),
    ascend.AscendClock(),
    ascend.LaunchBlocking(),
    ascend.OperatorCompilation(),
    ascend_links.AscendLinks(),
    role_waits.Blocked(),
    cann_errors.CannErrors(),
    compiler.CompilerRule(),
    settings.CostlySettings(),
    settings.SuspectSettings(),
    host.DataLoading(),
    device_health.DeviceHealthRule(),
    operators.DeviceWork(),
    operators.LongOnTheDevice(),
    operators.WatchedDeviceWork(),
    host.DriverCalls(),
    endings.CrashOrKill(),
    straggler.ExposedCommunication(),
    ascend.FormatConversion(),
    operators.DenseEmbedding(),
    operators.IndexingGradients(),
    ascend.FusableOperators(),
    host.GarbageCollection(),
    hang.Hang(),
    straggler.HeavyStage(),
    host.HostSync(),
    host.LaunchBound(),
    host.LongGap(),
    leaks.MemoryLeak(),
    operators.TinyOperators(),
    not_finite.NotFinite(),
    not_learning.NotLearning(),
    not_learning.ReplicasDiffer(),
    endings.OutOfMemoryRule(),
    ascend_links.BandwidthContention(),
    ascend_links.MisalignedPackets(),
    ascend_links.Retransmission(),
    ascend_links.SmallPackets(),
    host.Recompilation(),
    operators.Repeats(),
    leaks.ResourceLeak(),
    role_trouble.RoleTrouble(),
    role_waits.RoleWaits(),
    operators.Float32Products(),
    operators.MisalignedShapes(),
    operators.SlowOperator(),
    ascend.SlowKernel(),
    slowdown.SlowStart(),
    slowdown.SlowdownRule(),
    straggler.LessWaiting(),
    straggler.SlowSteps(),
    settings.Network(),
    settings.OddRank(),
    host.SyncBatchNorm(),
    operators.UnfusedOptimizer(),
    waiting.WaitingForRanks(),
]


def apply(evidence: Evidence, ledger: Ledger) -> list[Finding]:
    found = [finding for rule in _able(evidence) for finding in rule.find(evidence, ledger)]
    return [*found, *_stored_causes(evidence)]


def explain(ranked: list[Finding], evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """Gives the findings with their reasons, and notes. Two may turn out to have one cause."""
    able, kept = _able(evidence), dict[object, Finding]()
    for index, finding in enumerate(ranked):
        for rule in able:
            finding = rule.explain(finding, evidence)
        has_one_cause = finding.kind in ("recompilation", "device_throttled")
        kept.setdefault((finding.kind, *finding.where[:1]) if has_one_cause else index, finding)
    found = list(kept.values())
    return found, [note for rule in able for note in rule.notes(evidence, found)]


def _able(evidence: Evidence) -> list[Rule]:
    return [rule for rule in RULES if any(map(evidence.has, rule.needs))]


def kinds(evidence: Evidence | None = None) -> set[str]:
    """Gives those of all rules, or of the rules that have the evidence they need."""
    return {kind for rule in (_able(evidence) if evidence else RULES) for kind in rule.kinds}


def _stored_causes(evidence: Evidence) -> Iterator[Finding]:
    alike = defaultdict(list)
    for digest in evidence.traces:
        for cause in digest.sampled.causes if digest.sampled else ():
            pools = (IDLE, cause.kind, *COMPUTE[::-1])
            alike[cause.kind, str(cause.where[:1])].append(
                Finding(
                    **asdict(cause),
                    claim="cost",
                    ranks=[digest.rank],
                    basis=Basis.WINDOW_SAMPLES,
                    part_of=pools,
                )
            )
    for same in alike.values():
        yield from of_all_ranks(same, evidence)


def _trace_rules(on_ascend: bool) -> list[TraceRule]:
    found = [rule for rule in RULES if isinstance(rule, TraceRule)]
    return [rule for rule in found if on_ascend or not rule.only_on_ascend]


def measure(measured: Measurements) -> dict[str, Symptom]:
    on_ascend = measured.timeline.trace.is_ascend
    found = {rule.kind: rule.measure(measured) for rule in _trace_rules(on_ascend)}
    return {kind: symptom for kind, symptom in found.items() if symptom and symptom.lost_us > 0}


def measures(*, on_ascend: bool) -> tuple[str, ...]:
    """Names all that a digest of today has measured."""
    return (*(rule.kind for rule in _trace_rules(on_ascend)), "waits_across_ranks", "stack_samples")


def unmeasured(digest: Digest) -> list[str]:
    on_ascend = digest.source.endswith("_ascend_pt") and digest.device is not None
    return [name for name in measures(on_ascend=on_ascend) if name not in digest.measured]
