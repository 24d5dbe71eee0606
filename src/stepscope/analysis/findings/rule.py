"""What a kind of finding consists of: a measure, a rule and words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics.device import Device
from stepscope.analysis.metrics.phases import Phases
from stepscope.analysis.metrics.source_lines import SourceLines
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Events
from stepscope.base.units import duration_us, shortened

MOST_CULPRITS = 3


class Finding(Struct):
    kind: str
    summary: str
    evidence: str
    remedy: str
    # Of the step, on the ranks that have it.
    share: float
    ranks: list[int]


@dataclass(frozen=True)
class Measurements:
    """What is known of one rank's trace."""

    timeline: Timeline
    phases: Phases
    device: Device | None
    lines: SourceLines

    def of_events(self, events: Events, chosen: Array, lost: Spans | None = None) -> Symptom:
        """The time that is lost is that of the chosen events, unless it is given."""
        timeline = self.timeline
        ours = events.take(chosen & timeline.in_steps.holds(events.start))
        time = np.bincount(ours.name, ours.end - ours.start)
        names = [timeline.trace.text(n) for n in np.argsort(-time)[:MOST_CULPRITS] if time[n]]
        lost_ns = timeline.lost(ours.spans() if lost is None else lost)
        return Symptom(micro(lost_ns), len(ours), names)

    def of_spans(self, spans: Spans) -> Symptom:
        return Symptom(micro(self.timeline.lost(spans)), len(spans & self.timeline.in_steps), [])


class Rule(ABC):
    kind: str
    # Of the step.
    smallest_share: float
    summary: str
    # May use {lost} and {count}, which are for one step, and {culprits}.
    evidence: str
    remedy: str

    @abstractmethod
    def measure(self, measured: Measurements) -> Symptom | None:
        """From the trace. The result is stored in the digest, and the rest works from that."""

    def lost_us(self, digest: Digest, symptom: Symptom, straggler: Straggler | None) -> float:
        return symptom.lost_us

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        return share >= self.smallest_share

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        """For `evidence`."""
        steps = len(digest.steps)
        each_step = symptom.count / steps
        return {
            "lost": duration_us(symptom.lost_us / steps),
            "count": f"{each_step:.0f}" if each_step >= 10 else f"{each_step:.2g}",
            "culprits": ", ".join(shortened(name, 100) for name in symptom.culprits),
        }


class KernelRule(Rule):
    """For kernels that are worth fixing once the device is fed, though the step hides them yet."""

    smallest_share = 0.01
    smallest_share_of_compute = 0.02

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        of_compute = symptom.lost_us / max(digest.device.compute_us, 1) if digest.device else 0
        return share >= self.smallest_share or of_compute >= self.smallest_share_of_compute
