"""Finds the rules in this package, and applies them."""

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from msgspec.structs import asdict

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger
from stepscope.analysis.model.digest import Digest, Symptom
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules.rule import Rule, of_all_ranks
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


@cache
def rules() -> list[Rule]:
    found = []
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"{__package__}.{file.name}")
        for name, kind in inspect.getmembers(module, inspect.isclass):
            is_its_own = kind.__module__ == module.__name__ and not name.startswith("_")
            if is_its_own and issubclass(kind, Rule) and not inspect.isabstract(kind):
                found.append(kind())
    return found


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
    return [rule for rule in rules() if any(map(evidence.has, rule.needs))]


def kinds(evidence: Evidence | None = None) -> set[str]:
    """Gives those of all rules, or of the rules that have the evidence they need."""
    return {kind for rule in (_able(evidence) if evidence else rules()) for kind in rule.kinds}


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
    found = [rule for rule in rules() if isinstance(rule, TraceRule)]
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
