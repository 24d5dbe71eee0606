"""Lasting changes of the step time."""

from collections.abc import Iterator
from math import inf

from stepscope.analysis.advisers.cost import FOR_THE_OTHER, doing, waits_for_another
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.device_step import DEVICE_PHASE_NAMES
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.rules import slower_work
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.rules.straggler import row_of_ranks
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.base.units import clock, duration_us
from stepscope.classify import Activity

REMEDIES = {
    Activity.GARBAGE_COLLECTION: "Look for Python objects that pile up, or call gc.freeze().",
    Activity.WAITING_FOR_GIL: "Look for a thread that began to work then.",
    Activity.COMMUNICATION: "Look at the network, and for a rank that the others wait for.",
}
_CAUSES = {
    "host": "the host got slower",
    "device_work": "the device got more work",
    "device_speed": "the same work takes longer on the device",
    "communication": "the devices wait longer in backward",
}


class Slowdown(Rule):
    kinds = ("slowdown",)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        """A return to an earlier step time is told with the slowdown that it ends."""
        assert evidence.run is not None
        has_slowed = False
        for traced in evidence.run.changes:
            is_slower = traced.change.after_us > traced.change.before_us
            if (is_slower or not has_slowed) and _is_asked_for(evidence, traced):
                yield _about(traced, evidence.run.summary.steps)
            has_slowed |= is_slower


def _is_asked_for(evidence: Evidence, traced: TracedChange) -> bool:
    """A capture tells of a slowdown that it lies in, or that has come since."""
    run, change = evidence.run, traced.change
    if evidence.about == "run" or run is None:
        return True
    return change.after_us > change.before_us and (change.until_step or inf) > (
        run.capture_step or 0
    )


def phase_name(phase: str) -> str:
    return "the loop's own code" if phase == "other" else phase.replace("_", " ")


def _about(traced: TracedChange, last_step: int) -> Finding:
    change, grown = traced.change, traced.grown
    more_us, phase = change.after_us - change.before_us, phase_name(change.phase)
    at = f"{'at' if change.exact else 'near'} step {change.step} ({clock(change.time)})"
    if change.gradual_until_step is not None:
        at = f"little by little, from before step {change.step} ({clock(change.time)})"
    evidence = f"Most of the difference is in {phase}."
    remedy = "Look at what changed for it then, such as the data or a schedule in the job."
    how = f", in {grown.name}" if grown else ""
    if traced.lost_its_core:
        evidence = "Most of the difference is time in which the training thread waits for a core."
    elif grown is not None:
        old, new = (grown.before_us, grown.after_us)[:: 1 if more_us > 0 else -1]
        evidence += (
            f" In the stack samples, {grown.name} went from {duration_us(old)} to "
            f"{duration_us(new)} a "
            f"step{doing(grown.owner.samples) * (more_us > 0)}."
        )
        remedy = REMEDIES.get(grown.activity, remedy)
        if grown.activity is Activity.OTHER and waits_for_another(grown.owner.samples):
            how = f", in a wait for another thread or process at {grown.name}"
            remedy = FOR_THE_OTHER
    elif traced.on_the_device or traced.waits_in:
        evidence, remedy = _about_the_device(traced, is_slower=more_us > 0)
    else:
        evidence += " The samples single out no function."
    if change.cause and more_us > 0:
        how = f": {_CAUSES[change.cause]}{how}"
    if more_us > 0 and (why := slower_work.why(traced)):
        how += f": {why.in_brief}" * (not change.cause or change.work != "same")
        evidence, remedy = f"{evidence} {why.evidence}", why.remedy or remedy
    if excuse := _why_it_is_no_fault(traced):
        how, evidence = "", excuse
    lasted, whole_us, holds = 1.0, max(change.after_us, change.before_us), change.until is None
    shares = (
        min(max(abs(more_us) + sign * change.noise_us, 0) / whole_us, 1) for sign in (0, -1, 1)
    )
    share, low, high = (round(each, 4) for each in shares)
    covers = (
        [grown.account.key] if grown else ["device_work"] * (change.cause in ("device_work", None))
    )
    if change.until is not None and change.until_step is not None:
        evidence += f" That pace held until step {change.until_step} ({clock(change.until)})."
        lasted = (change.until_step - change.step) / max(last_step, 1)
    return Finding(
        kind="slowdown" if more_us > 0 else "speedup",
        summary=f"Steps went from {duration_us(change.before_us)} to "
        f"{duration_us(change.after_us)} {at}{how}",
        evidence=evidence,
        remedy=remedy,
        claim="cost" if slower_work.keeps_its_rate(traced) else "regression",
        share=share,
        share_low=low,
        share_high=high,
        ranks=traced.ranks,
        where=change.where,
        saving_us=round(more_us * lasted, 1) if more_us > 0 else None,
        call_path=grown.owner.call_path if grown else [],
        basis=Basis.RUN if holds else Basis.PAST,
        urgency=Urgency.SLOWS_THE_JOB if holds else Urgency.COMES_SECOND,
        covers=(*covers, row_of_ranks(traced.ranks)) if holds else (),
        step=change.step,
        is_a_note=bool(excuse) or more_us < 0,
    )


def _why_it_is_no_fault(traced: TracedChange) -> str:
    if traced.change.new_optimizer:
        return "A new optimizer took over then, so these are the steps of another model or stage."
    if not traced.is_the_machines:
        return ""
    if traced.lost_its_core or traced.has_new_load:
        return "That is the machine's: the slower steps wait longer for a core."
    return "No part of the step stands out, and a machine's own speed swings that much."


def _about_the_device(traced: TracedChange, *, is_slower: bool) -> tuple[str, str]:
    """Gives the evidence and the remedy, where no work of the host's explains the change."""
    device, cause, said = traced.on_the_device, traced.change.cause, []
    if device is not None:
        old, new = (device.quick, device.slow)[:: 1 if is_slower else -1]
        phases = [
            f"{name} from {duration_us(old.us(phase))} to {duration_us(new.us(phase))}"
            for phase, name in DEVICE_PHASE_NAMES.items()
            if max(old.us(phase), new.us(phase)) > old.step_us / 100
        ]
        said.append(f"On the device of rank {device.rank}: {', '.join(phases)}.")
    remedy = "Take a capture now. It names the code that launches the kernels."
    if cause == "device_speed":
        said += ["Even the update changed, whose work does not depend on the batch."] * (
            traced.change.work is None
        )
        remedy = "Check the device's clock, temperature and power, and who else uses it."
    elif cause == "communication":
        remedy = REMEDIES[Activity.COMMUNICATION]
    elif cause and device is not None and device.both_passes_grew and not traced.change.work:
        said.append("Both passes changed and the update did not. A lowered clock can look alike.")
        remedy = "Look for larger batches or longer sequences, and then at the device's clock."
    elif cause is None:
        place = f", at {traced.waits_in.name}," if traced.waits_in else ""
        said.append(
            f"Whether the host{place} computes or waits for more work on the device cannot be told."
        )
    return " ".join(said), remedy
