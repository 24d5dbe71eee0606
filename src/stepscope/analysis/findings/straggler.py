"""The findings that compare the ranks' own work, where their collectives are not matched."""

from stepscope.analysis.findings.garbage_collection import GarbageCollection
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.metrics.stragglers import MovingImbalance, Straggler
from stepscope.analysis.model.digest import Digest
from stepscope.base.units import duration_us

EVEN_OUT = "Pack or sort the samples so that every rank gets about as much work in each step."
REMEDIES = {
    "data_loading": "Look at that rank's storage, its DataLoader workers and its shard.",
    "garbage_collection": GarbageCollection.remedy,
    "other": "Look for work that only that rank does, such as logging or saving, and at its host.",
}


def about_straggler(straggler: Straggler, slowest: Digest | None = None) -> Finding:
    causes = slowest.sampled.causes if slowest and slowest.sampled else []
    cause = next((c for c in causes if (c.saving_us or 0) > straggler.delay_us / 2), None)
    phase = "no known phase" if straggler.phase == "other" else straggler.phase.replace("_", " ")
    phase += " on its device" * straggler.on_device
    last, steps = straggler.steps_last, straggler.steps
    how_often = f"It is last in {last} of {steps} steps. " if steps else ""
    return Finding(
        kind="straggler",
        summary=f"The other ranks wait for rank {straggler.rank}, which is slow in {phase}",
        evidence=(
            f"{how_often}The others wait "
            f"{duration_us(straggler.delay_us)} a step, and it spends "
            f"{duration_us(straggler.phase_delay_us)} more than they do in {phase}."
        ),
        remedy=cause.remedy
        if cause
        else REMEDIES.get(
            straggler.phase,
            "Check that rank's device for throttling, its host for other load, and whether its "
            "batches are larger.",
        ),
        share=straggler.share,
        ranks=[straggler.rank],
        where=cause.where if cause else [],
        saving_us=straggler.delay_us,
        call_path=cause.call_path if cause else [],
    )


def about_moving(moving: MovingImbalance) -> Finding:
    return Finding(
        kind="moving_imbalance",
        summary="The ranks wait for one another, and the slowest changes from step to step",
        evidence=f"In {moving.steps} steps of the watch, the slowest rank's own work took "
        f"{duration_us(moving.lost_us)} longer than the mean, and {moving.ranks} ranks took turns "
        "at it.",
        remedy=EVEN_OUT,
        share=moving.share,
        ranks=[],
        saving_us=moving.lost_us,
    )
