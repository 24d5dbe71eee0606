"""Compares the ranks' own work, where their collectives are not matched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as copy
from statistics import fmean, median

from msgspec.structs import replace

from stepscope.analysis import advisers, thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import UNKNOWN, Account
from stepscope.analysis.ledger.step import only_waits
from stepscope.analysis.ledger.table import COMPUTE, EXCESS, IDLE, RUN, Ledger, Row
from stepscope.analysis.metrics.stragglers import Straggler, WatchedSteps
from stepscope.analysis.model import calls, vocabulary
from stepscope.analysis.model.digest import PHASES, Digest, Flame, Operator, Symptom, by_size
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.host import GarbageCollection
from stepscope.analysis.rules.rule import Measurements, Rule, TraceRule, split_off
from stepscope.classify import Place
from stepscope.util.wording import duration_us, named_ranks, shortened

# A pipeline's heavy stage by each rank's compute, where its messages cannot be followed.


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
    """Finds the pipeline stages that compute much more than the others.

    The other ranks' wait for these is then no finding of its own.
    """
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
        yield from turns_in_the_step_log(evidence.steps)


def turns_in_the_step_log(steps: WatchedSteps | None) -> Iterator[Finding]:
    if steps and (moving := steps.moving):
        yield Finding(
            kind="moving_imbalance",
            claim="cost",
            summary=TAKING_TURNS,
            evidence=f"In {moving.steps} steps of the watch, the slowest rank's own work took "
            f"{ITS_TIME} longer than the mean, and {moving.ranks} ranks took turns at it.",
            remedy=EVEN_OUT,
            share=moving.share,
            saving_us=moving.lost_us,
            basis=Basis.STEPS,
            part_of=("communication", "backward", UNKNOWN, "other", "forward"),
            is_unconfirmed=steps.lacks_the_device,
        )


def own_cause(ledger: Ledger, evidence: Evidence, rank: int, excess_us: float) -> Finding | None:
    """Finds what the awaited rank did meanwhile, and its peers did not."""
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
    if straggler.on_device:
        phase += " on its device"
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


# What a rank did while the others waited: more work, the same work slower, or other work.


_MORE = 1.15


@dataclass
class SlowRankCause:
    # Follows "which".
    clause: str
    evidence: str
    remedy: str


def explain_slow_rank(
    slow: Digest, peer: Digest, excess_us: float, cause: Finding | None
) -> SlowRankCause:
    more_us = {p: slow.mean_us(p) - peer.mean_us(p) for p in PHASES if p != "communication"}
    phase = max(more_us, key=more_us.__getitem__)
    words = "no known phase" if phase == "other" else phase.replace("_", " ")
    longer = f"It spends {duration_us(more_us[phase])} more than rank {peer.rank} in {words}."
    slow_in = "does something else" if phase == "other" else f"is slow in {words}"
    if (sizes := _more_work(slow, peer)) is not None and phase in ("forward", "backward"):
        remedy = "Give the ranks equal work: balance batches by their tokens or sizes, and shards."
        return SlowRankCause("has more work than they have", f"{longer} {sizes}", remedy)
    if cause is not None:
        shared = peer.sampled and cause.where and _calls(peer.sampled.flame, cause.where[0])
        is_the_same = shared and cause.kind == "python_in_model" and _largest_with_shapes(slow)
        clause = ("does the same work slower" if is_the_same else slow_in) + "".join(
            f", in {place}" for place in cause.where[:1]
        )
        return SlowRankCause(clause, f"{longer} {cause.summary}.", cause.remedy)
    if slow.device and peer.device:
        idle_us = (slow.device.idle_us - peer.device.idle_us) / len(slow.steps)
        if idle_us > excess_us / 2:
            evidence = f"{longer} Its device idles {duration_us(idle_us)} more a step."
            remedy = (
                "Look at that rank's host: other load on its cores, and work that only it does."
            )
            return SlowRankCause(
                "launches its work late",
                evidence,
                REMEDIES.get(phase, remedy) if phase != "other" else remedy,
            )
    if phase in REMEDIES:
        return SlowRankCause(slow_in, longer, REMEDIES[phase])
    remedy = "Check that rank's device for throttling and errors, and its host for other load."
    if _largest_with_shapes(slow) is None:
        unknown = (
            "With no shapes on record, larger batches would look the same; "
            "`stepscope capture DIR --shapes` tells."
        )
        return SlowRankCause(slow_in, f"{longer} {unknown}", remedy)
    return SlowRankCause(
        f"does the same work slower, in {words}",
        f"{longer} Its operators have the same shapes.",
        remedy,
    )


def _calls(flame: Flame, place: Place) -> bool:
    is_it = flame.name == f"{place.function} ({place.file})"
    return is_it or any(_calls(child, place) for child in flame.children)


def _largest_with_shapes(digest: Digest) -> Operator | None:
    shaped = [
        o
        for o in digest.operators
        if o.kind == "operator" and o.shapes and o.name.startswith("aten::")
    ]
    return max(shaped, key=lambda operator: (operator.flops, operator.self_us), default=None)


def _more_work(slow: Digest, peer: Digest) -> str | None:
    flops = [each.compute.flops / len(each.steps) if each.compute else 0 for each in (slow, peer)]
    ours = _largest_with_shapes(slow)
    theirs = next((o for o in peer.operators if ours and o.name == ours.name and o.shapes), None)
    sizes = ""
    if ours and theirs and by_size(ours.largest_shapes)[0] > by_size(theirs.largest_shapes)[0]:
        own, other = (shortened(each.largest_shapes, 80) for each in (ours, theirs))
        sizes = f" Its {ours.name} has the shapes {own}, against {other}."
    if flops[0] > _MORE * flops[1] > 0:
        return f"It computes {flops[0] / flops[1]:.1f} times as many FLOPs.{sizes}"
    if sizes and not any(flops):
        return sizes.strip()
    counts = [
        sum(o.count for o in each.kernels or each.operators) / len(each.steps)
        for each in (slow, peer)
    ]
    if counts[0] > 1.5 * counts[1] > 0:
        return f"It runs {counts[0]:,.0f} operations a step, against {counts[1]:,.0f}."
    return None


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
        # Waiting for a slower rank looks like communication. That rank's own is the real one.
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
