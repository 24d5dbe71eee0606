"""Compares the ranks' own work, where their collectives are not matched."""

from collections.abc import Iterator, Sequence
from dataclasses import replace as copy
from statistics import median

from msgspec.structs import replace

from stepscope.analysis import advisers, thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import UNKNOWN, Account
from stepscope.analysis.ledger.step import only_waits
from stepscope.analysis.ledger.table import COMPUTE, EXCESS, IDLE, RUN, Ledger, Row
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.rules.garbage_collection import GarbageCollection
from stepscope.analysis.rules.heavy_stage import heavy_ranks
from stepscope.analysis.rules.rule import Rule, split_off
from stepscope.base.units import duration_us
from stepscope.store.ranks import named_ranks

EVEN_OUT = "Pack or sort the samples so that every rank gets about as much work in each step."
TAKING_TURNS = "The ranks wait for one another, and the slowest changes from step to step"
REMEDIES = {
    "data_loading": "Look at that rank's DataLoader workers, and at its shard of the data.",
    "garbage_collection": GarbageCollection.remedy,
    "other": "Look for work that only that rank does, such as logging or saving, and at its host.",
}
_FOR_COMPUTE = (
    "Check that rank's device for throttling, its host for other load, and whether its batches "
    "are larger."
)


class SlowSteps(Rule):
    kinds = ("straggler", "moving_imbalance")
    needs = ("traces", "steps")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if evidence.collectives or heavy_ranks(evidence):  # Those tell waiting from work.
            return
        lacks_the_device = evidence.steps is not None and evidence.steps.lacks_the_device
        if evidence.straggler is not None:
            yield from _about_straggler(evidence.straggler, ledger, evidence)
        elif evidence.steps and evidence.steps.straggler and evidence.about == "run":
            found = _about_straggler(evidence.steps.straggler, ledger, evidence)
            yield from (replace(each, is_unconfirmed=lacks_the_device) for each in found)
        if evidence.steps and (moving := evidence.steps.moving):
            yield Finding(
                kind="moving_imbalance",
                claim="cost",
                summary=TAKING_TURNS,
                evidence=f"In {moving.steps} steps of the watch, the slowest rank's own work took "
                f"{ITS_TIME} longer than the mean, and {moving.ranks} ranks "
                "took turns at it.",
                remedy=EVEN_OUT,
                share=moving.share,
                saving_us=moving.lost_us,
                basis=Basis.STEPS,
                part_of=("communication", "backward", UNKNOWN, "other", "forward"),
                is_unconfirmed=lacks_the_device,
            )


def own_cause(ledger: Ledger, evidence: Evidence, rank: int, excess_us: float) -> Finding | None:
    """A wait is charged to what the awaited rank did meanwhile, and its peers did not."""
    if (accounts := ledger.accounts) is None or rank not in accounts.profiles:
        return None

    def in_a_step_us(account: Account, of: int) -> float:
        if account.in_steps:
            return ledger.host_us[of].get(account, 0)
        return total_us(account.by_rank.get(of, ())) / (accounts.profiles[of].steps or 1)

    peers = [other for other in accounts.profiles if other != rank]
    more_us = {
        account: in_a_step_us(account, rank)
        - min((in_a_step_us(account, p) for p in peers), default=0)
        for account in accounts.all
        if account.is_a_cost and not (ledger.sees_the_device and only_waits(account.samples))
    }
    largest = max(more_us, key=more_us.__getitem__, default=None)
    if largest is None or more_us[largest] <= excess_us / 2:
        return None
    us = in_a_step_us(largest, rank)
    row = Row(largest.kind, largest.name, us, us, us, ledger.each, [rank], largest)
    found = advisers.advise(row, ledger, copy(evidence, has_several_ranks=False))
    return replace(found, share_of=ledger.each if largest.in_steps else RUN)


def holding_up(finding: Finding, cause: Finding | None, ledger: Ledger) -> Iterator[Finding]:
    """Gives nothing where another row tells it: a pause, or the rank's wait for a core."""
    waits_us = ledger.no_core_us
    more_us = max(waits_us.get(rank, 0) for rank in finding.ranks) - min(waits_us.values() or [0])
    if 2 * more_us > finding.share * ledger.step_us or (cause and cause.share_of == RUN):
        return
    yield replace(
        finding,
        claim="regression",
        where=cause.where if cause else [],
        call_path=cause.call_path if cause else [],
        part_of=(
            EXCESS,
            IDLE,
            UNKNOWN,
            *COMPUTE,
            "data_loading",
            "communication",
        ),
        row=row_of_ranks(finding.ranks),
    )


def row_of_ranks(ranks: Sequence[int]) -> str:
    return f"slow {named_ranks(ranks)}"


def _about_straggler(straggler: Straggler, ledger: Ledger, evidence: Evidence) -> Iterator[Finding]:
    cause = own_cause(ledger, evidence, straggler.rank, straggler.delay_us)
    phase = "no known phase" if straggler.phase == "other" else straggler.phase.replace("_", " ")
    phase += " on its device" * straggler.on_device
    how = "does something else" if cause and straggler.phase == "other" else f"is slow in {phase}"
    how += "".join(f", in {place}" for place in (cause.where[:1] if cause else ()))
    last, steps = straggler.steps_last, straggler.steps
    how_often = f"It is last in {last} of {steps} steps. " if steps else ""
    found = Finding(
        kind="straggler",
        summary=f"The other ranks wait for rank {straggler.rank}, which {how}",
        evidence=f"{how_often}The others wait {ITS_TIME} a step, and it "
        f"spends {duration_us(straggler.phase_delay_us)} more than they do in {phase}."
        + (f" {cause.summary}." if cause else ""),
        remedy=cause.remedy if cause else REMEDIES.get(straggler.phase, _FOR_COMPUTE),
        share=straggler.share,
        ranks=[straggler.rank],
        saving_us=straggler.delay_us,
        basis=Basis.STEPS,
    )
    return holding_up(found, cause, ledger)


class LessWaiting(Rule):
    """With no steps, a slow rank is one that waits far less than the others."""

    kinds = ("straggler",)
    needs = ("samples",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if ledger.basis is not Basis.CLOCK_SAMPLES or ledger.accounts is None:
            return
        waiting = {
            rank: ledger.by_rank[rank]["communication"] / (ledger.step_us or 1)
            for rank, profile in ledger.accounts.profiles.items()
            if profile.count >= thresholds.FEWEST_SAMPLES
        }
        if len(waiting) < 2:
            return
        rank = min(waiting, key=waiting.__getitem__)
        others = median(share for other, share in waiting.items() if other != rank)
        lost_us = (lost := others - waiting[rank]) * ledger.step_us
        if lost >= thresholds.LESS_WAITING and not own_cause(ledger, evidence, rank, lost_us):
            found = split_off(
                ledger,
                "straggler",
                lost_us,
                (),
                f"The other ranks wait for rank {rank}",
                f"They wait in torch for {others:.0%} of the time, and it for "
                f"{waiting[rank]:.0%}. Samples do not tell more work from slower work.",
                "Compare its batches and its device with the others'. A capture with --shapes of "
                "the armed job tells which.",
            )
            yield from holding_up(replace(found, ranks=[rank]), None, ledger)
