"""An AI Core that runs below its clock, by the readings in an Ascend result."""

from collections.abc import Iterator

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, Ledger
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules.rule import Rule, of_all_ranks
from stepscope.base.units import duration_us

_LOWERED = 0.95
# The slowest card of the Ascend 910B family is rated at this.
_LEAST_FULL_MHZ = 1500


class AscendClock(Rule):
    kinds = ("device_throttled",)
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        return of_all_ranks(self._on_each_rank(evidence), evidence)

    def _on_each_rank(self, evidence: Evidence) -> Iterator[Finding]:
        """One that costs too little for a finding becomes a note, since the card is still sick."""
        results = [(digest, digest.ascend) for digest in evidence.traces if digest.ascend]
        of_peers = max((ascend.full_mhz or 0 for _, ascend in results), default=0)
        for digest, ascend in results:
            own = ascend.full_mhz or 0
            full_mhz = own if ascend.is_rated else max(of_peers, _LEAST_FULL_MHZ)
            if ascend.clock_mhz and ascend.clock_mhz < _LOWERED * full_mhz and digest.steps_us:
                lost_us = ascend.binding_us * max(1 - (ascend.binding_mhz or 0) / full_mhz, 0)
                steps = len(digest.steps)
                yield Finding(
                    kind="device_throttled",
                    summary=f"The AI Core's clock is lowered to {ascend.clock_mhz:.0f} MHz",
                    evidence=f"it should be at least {full_mhz:.0f} MHz. A step waits "
                    f"{duration_us(ascend.binding_us / steps)} for kernels, and the saving takes "
                    "all of those to follow the clock",
                    remedy="Look at that card's temperature and power with npu-smi info, and have "
                    "its cooling checked. Until that is mended, run the job without that node.",
                    share=lost_us / digest.steps_us,
                    ranks=[digest.rank],
                    saving_us=lost_us / steps,
                    basis=Basis.TRACE,
                    part_of=("straggler", *COMPUTE),
                )
