"""What a rule is, and the kind of rule whose measure a trace's digest stores."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence, Part
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger
from stepscope.analysis.metrics import owners
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.finding import ITS_TIME, Basis, Claim, Finding, Urgency
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import NOBODY, Timeline, nearest_ancestor
from stepscope.analysis.model.trace import Events
from stepscope.analysis.trace import at_samples, operators
from stepscope.analysis.trace.device import Device
from stepscope.analysis.trace.modules import label
from stepscope.analysis.trace.operators import Arithmetic, SourceLines
from stepscope.analysis.trace.phases import Phases
from stepscope.classify import Activity, Origin, Place
from stepscope.util.wording import named_ranks, shortened


class Rule(ABC):
    # The kinds of finding that it can give.
    kinds: tuple[str, ...]
    # It runs where the evidence has any of these.
    needs: tuple[Part, ...]

    @abstractmethod
    def find(self, evidence: Evidence, ledger: Ledger) -> Iterable[Finding]:
        """Gives defects and regressions, or findings whose time is `part_of` rows of the ledger."""

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """Adds why, where it knows, to a finding of any rule. The findings are ranked by now."""
        return finding

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterable[str]:
        """Gives what it has seen, but which is not seen to cost time."""
        return ()


class Explanation(Rule):
    """Finds nothing by itself."""

    kinds = ()
    needs: tuple[Part, ...] = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterable[Finding]:
        return ()

    @abstractmethod
    def explain(self, finding: Finding, evidence: Evidence) -> Finding: ...


def of_all_ranks(found: Iterable[Finding], evidence: Evidence) -> list[Finding]:
    """Joins what a rule has found on each rank. Their evidence follows "On rank 0, "."""
    if not (same := list(found)):
        return []
    worst, ranks = max(same, key=lambda f: f.share), sorted({f.ranks[0] for f in same})
    joined = replace(
        worst,
        summary=worst.summary + (f" on {named_ranks(ranks)}" if evidence.has_several_ranks else ""),
        evidence=f"On rank {worst.ranks[0]}, {worst.evidence}.",
        share=fmean(each.share for each in same),
        saving_us=worst.saving_us and fmean(each.saving_us or 0 for each in same),
        ranks=ranks,
        worst_rank=worst.ranks[0],
    )
    return [joined]


def split_off(
    ledger: Ledger,
    kind: str,
    us: float,
    part_of: tuple[str, ...],
    *words: str,
    claim: Claim = "cost",
    where: Sequence[Place] = (),
) -> Finding:
    """Makes a finding of that much of a step. The words are its summary, evidence and remedy."""
    summary, evidence, remedy = words
    is_unseen = (
        ledger.profile is not None and ledger.profile.on_a_device and not ledger.sees_the_device
    )
    return Finding(
        kind=kind,
        claim=claim,
        summary=summary,
        evidence=evidence,
        remedy=remedy,
        share=us / (ledger.step_us or 1),
        ranks=ledger.leads,
        where=list(where),
        saving_us=us,
        basis=ledger.basis,
        part_of=part_of,
        is_unconfirmed=is_unseen,
    )


def about_values(
    kind: str, summary: str, evidence: str, remedy: str, ranks: list[int], **more: Any
) -> Finding:
    """Makes a finding for a fault in the job's numbers, which is no share of any time."""
    return Finding(
        kind=kind,
        summary=summary,
        evidence=evidence,
        remedy=remedy,
        ranks=ranks,
        share_of=None,
        basis=Basis.VALUES,
        urgency=Urgency.HAS_STOPPED_LEARNING,
        **more,
    )


def with_no_figure(finding: Finding, evidence: str) -> Finding:
    """Strips the figure from a recorded fact whose cost is not known."""
    return replace(
        finding,
        evidence=evidence,
        share=1,
        share_of=None,
        saving_us=None,
        part_of=(),
        is_unconfirmed=False,
    )


# A rule on traces: a measure that the digest stores, a threshold, and words.


MOST_CULPRITS = 3
OF_AN_IDLE_DEVICE = ("launch_bound", "host_sync", IDLE)


@dataclass(frozen=True)
class Measurements:
    """Holds what is known of one rank's trace."""

    timeline: Timeline
    # By what held each moment up, and by what the host was doing in it.
    phases: Phases
    host_phases: Phases
    device: Device | None
    lines: SourceLines
    profile: Profile | None
    arithmetic: Arithmetic

    def places_in(self, spans: Spans) -> list[Place]:
        return at_samples.places_in(self.timeline.trace, self.profile, spans)

    def places_of_calls(self, calls: Array, weights: Array) -> list[Place]:
        """Finds the line behind the heaviest of these host events, or else asks the samples."""
        timeline, host = self.timeline, self.timeline.host
        if recorded := operators.places_in_call_stacks(timeline, calls, weights):
            return recorded
        outer = np.where(timeline.outer_call[calls] == NOBODY, calls, timeline.outer_call[calls])
        each = Spans(host.start[outer], host.end[outer])
        found = at_samples.places_of_calls(timeline, self.profile, each, weights)
        return found or self.places_in(host.spans(calls))

    def places_of_kernels(self, kernels: Array, weights: Array) -> list[Place]:
        launcher = self.timeline.launcher[kernels]
        known = launcher != NOBODY
        return self.places_of_calls(launcher[known], weights[known]) if known.any() else []

    def module_of(self, calls: Array, weights: Array) -> str:
        """Names the innermost module around most of the weight, if there is one."""
        timeline = self.timeline
        is_module = timeline.trace.named(timeline.host, vocabulary.MODULE)
        modules = nearest_ancestor(timeline.parent, is_module)[calls]
        totals = Counter[str]()
        for row, weight in zip(modules.tolist(), weights.tolist(), strict=True):
            totals[
                "" if row == NOBODY else label(timeline.trace.text(timeline.host.name[row]))
            ] += weight
        return max(totals, key=totals.__getitem__, default="")

    def places_in_module(self, name: str) -> list[Place]:
        """Finds the busiest of that module's own lines, for calls that are too short to sample."""
        kind = name.rpartition("(")[2].removesuffix(")")
        if self.profile is None:
            return []
        found = owners.innermost_owners(self.profile.doing(Activity.MODEL), self.profile)
        own = [
            s
            for each in found
            if each.path[-1:] and each.path[-1].function == f"{kind}.forward"
            for s in each.samples
        ]
        direct = [
            sample for sample in own if classify.origin(sample.stack[-1]) is not Origin.RUNTIME
        ]
        return owners.innermost_owners(direct, self.profile)[0].where if direct else []

    def of_events(self, events: Events, chosen: Array, lost: Spans | None = None) -> Symptom:
        """Makes a symptom of the chosen events.

        The time that is lost is that of the chosen events, unless it is given.
        """
        timeline = self.timeline
        ours = events.take(chosen := chosen & timeline.in_steps.holds(events.start))
        time = np.bincount(ours.name, ours.end - ours.start)
        names = [timeline.trace.text(n) for n in np.argsort(-time)[:MOST_CULPRITS] if time[n]]
        lost_ns = timeline.lost(ours.spans() if lost is None else lost)
        is_work = lost is None and events is timeline.device
        places = self.places_of_kernels(chosen, ours.end - ours.start) if is_work else []
        return Symptom(micro(lost_ns), len(ours), names, places)

    def calls_named(self, calls: Array, weights: Array | None = None) -> list[str]:
        """Names the heaviest of these host events, with the user's lines if the trace has them."""
        trace, totals = self.timeline.trace, Counter[tuple[int, int]]()
        amounts = np.ones(len(calls), int) if weights is None else weights
        rows = np.column_stack((trace.host.name[calls], self.lines.of(calls), amounts))
        for name, frame, amount in rows.tolist():
            totals[name, frame] += amount
        return [
            trace.text(name) + ("" if frame == NOBODY else f" in {trace.text(frame)}")
            for (name, frame), _ in totals.most_common(MOST_CULPRITS)
        ]

    def of_spans(self, spans: Spans) -> Symptom:
        count = len(spans & self.timeline.in_steps)
        return Symptom(micro(self.timeline.lost(spans)), count, [], self.places_in(spans))


class TraceRule(Rule):
    needs = ("traces",)
    kind: str
    claim: Claim = "cost"
    # The rows in which its time lies, the likeliest first.
    part_of: tuple[str, ...] = COMPUTE
    summary: str
    # May use {lost} and {count}, which are for one step, and {culprits}.
    evidence: str
    remedy: str
    # True if stack samples give the same row, from more steps.
    yields_to_samples = False
    only_on_ascend = False

    def __init__(self) -> None:
        self.kinds = (self.kind,)

    @property
    def smallest_share(self) -> float:
        return thresholds.FROM_A_TRACE.get(self.kind, thresholds.COST)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        if self.yields_to_samples and ledger.accounts is not None:
            return []
        found = (self._on_a_rank(digest, evidence) for digest in evidence.traces)
        return of_all_ranks(filter(None, found), evidence)

    def _on_a_rank(self, digest: Digest, evidence: Evidence) -> Finding | None:
        symptom = digest.symptoms.get(self.kind)
        if symptom is None or not digest.steps_us or digest.is_a_fragment:
            return None
        lost_us = self.lost_us(digest, symptom, evidence)
        if lost_us <= 0 or not self.deserves_a_finding(digest, symptom, lost_us / digest.steps_us):
            return None
        summary, remedy = self.words(digest, symptom)
        return Finding(
            kind=self.kind,
            claim=self.claim,
            summary=summary
            + "".join(f", in {place}" for place in symptom.where[:1])
            + (f", in the module {symptom.module}" if symptom.module else ""),
            evidence=self.evidence.format(**self.figures(digest, symptom)),
            remedy=remedy,
            share=lost_us / digest.steps_us,
            ranks=[digest.rank],
            where=symptom.where,
            saving_us=lost_us / len(digest.steps),
            call_path=[str(place) for place in symptom.where[::-1]],
            basis=Basis.TRACE,
            part_of=self.rows(symptom),
        )

    @abstractmethod
    def measure(self, measured: Measurements) -> Symptom | None:
        """Measures the trace. The digest stores the result, and the rest works from that."""

    def lost_us(self, digest: Digest, symptom: Symptom, evidence: Evidence) -> float:
        return symptom.lost_us

    def rows(self, symptom: Symptom) -> tuple[str, ...]:
        return self.part_of

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        return share >= self.smallest_share

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        """Gives the summary and the remedy that fit this evidence."""
        return self.summary, self.remedy

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        """Gives the figures that fill in `evidence`."""
        steps = len(digest.steps)
        each_step = symptom.count / steps
        # A trace's frames have the line on which their function begins, so a known line is better.
        names = (name.partition(" in ")[0] if symptom.where else name for name in symptom.culprits)
        return {
            "lost": ITS_TIME,
            "count": f"{each_step:.0f}" if each_step >= 10 else f"{each_step:.2g}",
            "culprits": ", ".join(shortened(name, 100) for name in dict.fromkeys(names)),
        }


class KernelRule(TraceRule):
    """Judges kernels that are worth fixing once the device is fed, though they are hidden now."""

    smallest_share_of_compute = 0.02

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        of_compute = symptom.lost_us / max(digest.device.compute_us, 1) if digest.device else 0
        return share >= self.smallest_share or of_compute >= self.smallest_share_of_compute
