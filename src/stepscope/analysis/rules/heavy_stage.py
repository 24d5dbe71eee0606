"""A pipeline's heavy stage by each rank's compute, where its messages cannot be followed."""

from collections.abc import Iterator
from statistics import fmean

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, Ledger
from stepscope.analysis.model import calls
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules.rule import Rule
from stepscope.base.units import duration_us
from stepscope.store.ranks import named_ranks

MOVE_LAYERS = (
    "Move layers from that stage to the others. A last stage also has the output layer and the "
    "loss."
)


class HeavyStage(Rule):
    kinds = ("pipeline_stage",)
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if not (heavy := heavy_ranks(evidence)):
            return
        work = {digest.rank: _computes_us(digest) for digest in evidence.traces}
        others = [us for rank, us in work.items() if rank not in heavy]
        heavy_us = fmean(map(work.__getitem__, heavy))
        if (us := heavy_us - fmean(work.values())) >= thresholds.IMBALANCE * ledger.step_us > 0:
            yield Finding(
                kind="pipeline_stage",
                claim="cost",
                summary=f"The pipeline's stage on {named_ranks(heavy)} is heavier than the others",
                evidence=f"It computes {duration_us(heavy_us)} a step, against their "
                f"{duration_us(fmean(others))}. That goes by the totals alone, so slower devices "
                "would look the same.",
                remedy=MOVE_LAYERS,
                share=us / ledger.step_us,
                ranks=heavy,
                saving_us=us,
                basis=Basis.TRACE,
                part_of=COMPUTE,
            )


def heavy_ranks(evidence: Evidence) -> list[int]:
    """The other ranks' wait for these is then no finding of its own."""
    digests = evidence.traces
    names = {k.name for d in digests for k in d.kernels if k.name.startswith("hcom_")}
    messages = set(map(calls.plain_name, names)) & {calls.SEND, calls.RECEIVE, calls.BATCHED}
    if evidence.collectives or not messages:
        return []
    work = {digest.rank: _computes_us(digest) for digest in digests}
    middle_us = (max(work.values()) + min(work.values())) / 2
    heavy = {rank: us for rank, us in work.items() if us > middle_us}
    others = [us for rank, us in work.items() if rank not in heavy]
    stands_out = min(heavy.values(), default=0) > thresholds.HEAVY_STAGE * max(others) > 0
    return sorted(heavy) if stands_out else []


def _computes_us(digest: Digest) -> float:
    return fmean(s.device.compute_us if s.device else 0 for s in digest.steps if not s.set_apart)
