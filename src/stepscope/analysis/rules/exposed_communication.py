from collections.abc import Sequence

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.heavy_stage import heavy_ranks
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule

MOSTLY_WAITING = 0.5
WAITING_SUMMARY = "Collectives mostly wait for other ranks, with no compute beside them"
WAITING_REMEDY = (
    "If the job has more ranks, report on them all together: the late one waits least. If not, "
    "see in the timeline what these calls wait for."
)


def waiting_by_the_vendor(digests: Sequence[Digest]) -> float | None:
    """Gives the share of the collectives' time that is waiting. Only Ascend's results tell it."""
    collectives = [collective for digest in digests for collective in digest.collectives]
    wait_us = sum(collective.wait_us for collective in collectives)
    whole_us = wait_us + sum(collective.transfer_us for collective in collectives)
    return wait_us / whole_us if whole_us else None


class ExposedCommunication(TraceRule):
    kind = "exposed_communication"
    part_of = ("communication",)
    summary = "Communication is not hidden behind compute"
    evidence = "{lost} a step goes to {culprits} with no compute beside it{waiting}"
    remedy = (
        "Overlap it (bucket size, prefetching, async collectives), send less (bf16 gradients, "
        "accumulation under no_sync), or check the network."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, waits = measured.timeline.trace, measured.phases["communication"]
        if measured.device is None:
            return measured.of_events(
                trace.host, trace.named(trace.host, vocabulary.COLLECTIVE), waits
            )
        collectives = trace.of_kind(trace.device, Kind.COMMUNICATION)
        return measured.of_events(trace.device, collectives, waits)

    def lost_us(self, digest: Digest, symptom: Symptom, evidence: Evidence) -> float:
        """Waiting for a slower rank looks like communication. That rank's own is the real one."""
        if evidence.collectives or heavy_ranks(evidence):  # Those tell it better.
            return 0
        if (slowest := evidence.least_waiting) is None:
            return symptom.lost_us
        real_us = slowest.phase_us("communication") / len(slowest.steps) * len(digest.steps)
        return min(symptom.lost_us, real_us)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        if (waiting_by_the_vendor([digest]) or 0) > MOSTLY_WAITING:
            return WAITING_SUMMARY, WAITING_REMEDY
        return self.summary, self.remedy

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        share = waiting_by_the_vendor([digest])
        waiting = (
            "" if share is None else f". By the vendor's analysis, {share:.0%} of it is waiting"
        )
        return super().figures(digest, symptom) | {"waiting": waiting}

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        # With no operators or kernels we cannot see the compute beside it.
        return share >= self.smallest_share and (digest.has_operators or digest.device is not None)
