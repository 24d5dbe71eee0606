"""What a kind of finding consists of: a measure, a rule and words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics.arithmetic import Arithmetic
from stepscope.analysis.metrics.device import Device
from stepscope.analysis.metrics.phases import Phases
from stepscope.analysis.metrics.sampled import SampledTrace
from stepscope.analysis.metrics.source_lines import SourceLines
from stepscope.analysis.model.digest import Digest, Place, Symptom, micro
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
    # Those at fault, not those that wait for them.
    ranks: list[int]
    # The place to change comes first.
    where: list[Place] = []
    # What a step would gain with the cause gone.
    saving_us: float | None = None
    call_path: list[str] = []
    # What `share` is a share of: "step", "run", or nothing, as for a crash.
    share_of: str | None = "step"


@dataclass(frozen=True)
class Measurements:
    """What is known of one rank's trace."""

    timeline: Timeline
    phases: Phases
    device: Device | None
    lines: SourceLines
    sampled: SampledTrace | None
    arithmetic: Arithmetic

    def places_in(self, spans: Spans) -> list[Place]:
        return [] if self.sampled is None else self.sampled.places_in(spans)

    def of_events(self, events: Events, chosen: Array, lost: Spans | None = None) -> Symptom:
        """The time that is lost is that of the chosen events, unless it is given."""
        timeline = self.timeline
        ours = events.take(chosen & timeline.in_steps.holds(events.start))
        time = np.bincount(ours.name, ours.end - ours.start)
        names = [timeline.trace.text(n) for n in np.argsort(-time)[:MOST_CULPRITS] if time[n]]
        lost_ns = timeline.lost(ours.spans() if lost is None else lost)
        return Symptom(micro(lost_ns), len(ours), names)

    def of_spans(self, spans: Spans) -> Symptom:
        count = len(spans & self.timeline.in_steps)
        return Symptom(micro(self.timeline.lost(spans)), count, [], self.places_in(spans))


class Rule(ABC):
    kind: str
    # Of the step.
    smallest_share: float
    summary: str
    # May use {lost} and {count}, which are for one step, and {culprits}.
    evidence: str
    remedy: str
    # True if a rule on the stack samples judges the same thing, from more steps.
    yields_to_samples = False

    @abstractmethod
    def measure(self, measured: Measurements) -> Symptom | None:
        """From the trace. The result is stored in the digest, and the rest works from that."""

    def lost_us(self, digest: Digest, symptom: Symptom, slowest: Digest | None) -> float:
        """`slowest` is the straggler, or else on CPUs the rank that waits least."""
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


class IdleDeviceRule(Rule):
    """For a device that waits for the host."""

    def lost_us(self, digest: Digest, symptom: Symptom, slowest: Digest | None) -> float:
        """Less what the samples explain better, and what the profiler itself has added."""
        if (sampled := digest.sampled) is None:
            return symptom.lost_us
        explained_us = sum(cause.saving_us or 0 for cause in sampled.causes)
        idle_us = sum(step.device.idle_us for step in digest.steps if step.device)
        added_us = max(digest.mean_us() - sampled.step_us, 0)
        return min(symptom.lost_us, idle_us - (explained_us + added_us) * len(digest.steps))


class KernelRule(Rule):
    """For kernels that are worth fixing once the device is fed, though the step hides them yet."""

    smallest_share = 0.01
    smallest_share_of_compute = 0.02

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        of_compute = symptom.lost_us / max(digest.device.compute_us, 1) if digest.device else 0
        return share >= self.smallest_share or of_compute >= self.smallest_share_of_compute
