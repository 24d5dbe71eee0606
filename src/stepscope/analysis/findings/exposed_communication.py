from stepscope.analysis.findings.rule import Measurements, Rule
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom
from stepscope.analysis.model.trace import Kind


class ExposedCommunication(Rule):
    kind = "exposed_communication"
    smallest_share = 0.15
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

    def lost_us(self, digest: Digest, symptom: Symptom, slowest: Digest | None) -> float:
        """Waiting for a slower rank looks like communication. That rank's own is the real one."""
        if slowest is None:
            return symptom.lost_us
        real_us = slowest.phase_us("communication") / len(slowest.steps) * len(digest.steps)
        return min(symptom.lost_us, real_us)

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        wait_us = sum(collective.wait_us for collective in digest.collectives)
        whole_us = wait_us + sum(collective.transfer_us for collective in digest.collectives)
        waiting = f". By the vendor's analysis, {wait_us / (whole_us or 1):.0%} of it is waiting"
        return super().figures(digest, symptom) | {"waiting": waiting if whole_us else ""}

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        # With no operators or kernels we cannot see the compute beside it.
        return share >= self.smallest_share and (digest.has_operators or digest.device is not None)
