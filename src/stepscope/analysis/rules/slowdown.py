"""Lasting changes of the step time."""

from collections.abc import Iterator, Sequence

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.device_step import DEVICE_PHASE_NAMES
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules import sample_rule, slower_work
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.base.units import clock, duration_us
from stepscope.classify import Activity

REMEDIES = {
    Activity.LOADER: "Check the storage and the data that it reads, and what else uses them.",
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

# A CPU that is shared, or whose clock follows its heat, swings by up to this much, for this long.
_LARGEST_SWING, _LONGEST_SWING_S = 2, 60


class Slowdown(Rule):
    kinds = ("slowdown",)
    needs = ("run",)

    def find(self, evidence: Evidence, causes: Sequence[Finding]) -> Iterator[Finding]:
        """A return to an earlier step time is told with the slowdown that it ends."""
        assert evidence.run is not None
        has_slowed = False
        for traced in evidence.run.changes:
            is_slower = traced.change.after_us > traced.change.before_us
            if is_slower or not has_slowed:
                yield _about(traced, evidence.run.summary.steps)
            has_slowed |= is_slower


def phase_name(phase: str) -> str:
    return "the loop's own code" if phase == "other" else phase.replace("_", " ")


def _about(traced: TracedChange, last_step: int) -> Finding:
    change, grown = traced.change, traced.grown
    more_us, phase = change.after_us - change.before_us, phase_name(change.phase)
    at = f"{'at' if change.exact else 'near'} step {change.step} ({clock(change.time)})"
    if change.gradual_until_step is not None:
        at = f"little by little, from before step {change.step} ({clock(change.time)})"
    evidence = f"Most of the difference is in {phase}."
    remedy = "Look at what changed then: the data, a schedule in the job, or the machine's load."
    how = f", in {grown.name}" if grown else ""
    if traced.lost_its_core:
        evidence = "Most of the difference is time in which the training thread waits for a core."
        remedy = "Look for other processes or threads that began to use the job's cores then."
    elif grown is not None:
        old, new = (grown.before_us, grown.after_us)[:: 1 if more_us > 0 else -1]
        doing = sample_rule.doing(grown.owner.samples) * (more_us > 0)
        evidence += (
            f" In the stack samples, {grown.name} went from {duration_us(old)} to "
            f"{duration_us(new)} a "
            f"step{doing}."
        )
        remedy = REMEDIES.get(grown.activity, remedy)
        if grown.activity is Activity.OTHER and sample_rule.waits_for_another(grown.owner.samples):
            how = f", in a wait for another thread or process at {grown.name}"
            remedy = sample_rule.FOR_THE_OTHER
    elif traced.on_the_device or traced.waits_in:
        evidence, remedy = _about_the_device(traced, is_slower=more_us > 0)
    else:
        evidence += " The samples single out no function."
    if change.cause and more_us > 0:
        how = f": {_CAUSES[change.cause]}{how}"
    if more_us > 0 and (why := slower_work.why(traced)):
        how += f": {why.in_brief}" * (not change.cause or change.work != "same")
        evidence, remedy = f"{evidence} {why.evidence}", why.remedy or remedy
    if is_a_swing := _may_be_a_swing(traced, last_step):
        how = ""
        evidence = (
            f"Every phase changed alike, and for under {_LONGEST_SWING_S} s. A machine's own "
            "speed swings that much, so this is not yet taken for a fault."
        )
    lasted = 1.0
    if change.until is not None and change.until_step is not None:
        evidence += f" That pace held until step {change.until_step} ({clock(change.until)})."
        lasted = (change.until_step - change.step) / max(last_step, 1)
    return Finding(
        kind="slowdown" if more_us > 0 else "speedup",
        summary=f"Steps went from {duration_us(change.before_us)} to "
        f"{duration_us(change.after_us)} {at}{how}",
        evidence=evidence,
        remedy=remedy,
        share=round(abs(more_us) / max(change.after_us, change.before_us), 4),
        ranks=traced.ranks,
        where=change.where,
        saving_us=round(more_us * lasted, 1) if more_us > 0 else None,
        call_path=grown.owner.call_path if grown else [],
        basis=Basis.RUN if change.until is None and more_us > 0 else Basis.PAST,
        covers=None if change.cause not in ("device_work", None) or grown else "device_work",
        step=change.step,
        is_a_note=is_a_swing or more_us < 0,
    )


def _may_be_a_swing(traced: TracedChange, last_step: int) -> bool:
    change, grown = traced.change, traced.grown
    held_s = ((change.until_step or last_step) - change.step) * change.after_us / 1e6
    has_a_cause = (
        change.cause
        or traced.on_the_device
        or traced.lost_its_core
        or change.work not in (None, "same")
        or (grown and grown.activity in (Activity.WAITING_FOR_GIL, Activity.GARBAGE_COLLECTION))
    )
    is_small = 1 < change.after_us / change.before_us < _LARGEST_SWING
    return change.in_every_phase and is_small and held_s < _LONGEST_SWING_S and not has_a_cause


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
