"""Lasting changes of the step time."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.advisers.cost import FOR_THE_OTHER, doing, waits_for_another
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger import start_up
from stepscope.analysis.ledger.start_up import StartUpPart
from stepscope.analysis.ledger.table import RUN, Ledger
from stepscope.analysis.model.digest import DEVICE_PHASE_NAMES
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.model.profile import main_state, total_us
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.rules.straggler import row_of_ranks
from stepscope.analysis.run import changes
from stepscope.analysis.run.changes import WorkChange
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.classify import Activity
from stepscope.store.samples import ThreadState
from stepscope.util.wording import clock, counted, duration, duration_us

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


class SlowdownRule(Rule):
    kinds = ("slowdown",)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        # A return to an earlier step time is told with the slowdown that it ends.
        assert evidence.run is not None
        has_slowed = False
        for traced in evidence.run.changes:
            is_slower = traced.change.after_us > traced.change.before_us
            if (is_slower or not has_slowed) and _is_asked_for(evidence, traced):
                yield _about(traced, evidence.run.summary.steps)
            has_slowed |= is_slower


def _is_asked_for(evidence: Evidence, traced: TracedChange) -> bool:
    # A capture tells of a slowdown that it lies in, or that has come since.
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
            f"step{doing(grown.owner.samples) if more_us > 0 else ''}."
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
    if more_us > 0 and (why := work_cause(traced)):
        if not change.cause or change.work != "same":
            how += f": {why.in_brief}"
        evidence, remedy = f"{evidence} {why.evidence}", why.remedy or remedy
    if excuse := _why_it_is_no_fault(traced):
        how, evidence = "", excuse
    lasted, whole_us, holds = 1.0, max(change.after_us, change.before_us), change.until is None
    shares = (
        min(max(abs(more_us) + sign * change.noise_us, 0) / whole_us, 1) for sign in (0, -1, 1)
    )
    share, low, high = (round(each, 4) for each in shares)
    covers = (
        [grown.account.key]
        if grown
        else (["device_work"] if change.cause in ("device_work", None) else [])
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
        claim="cost" if keeps_its_rate(traced) else "regression",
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
        if traced.change.work is None:
            said.append("Even the update changed, whose work does not depend on the batch.")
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


# Whether slower steps make more calls, have larger shapes, or do the same work more slowly.


_REGISTER_ONCE = "Register each hook once, before the loop, or call .remove() on its handle."
_ON_THE_SAME_SHAPES = (
    "Try torch.set_flush_denormal(True): values that have decayed into denormal floats slow a CPU "
    "manyfold. Otherwise look for a lowered clock, or neighbours that take its cache and memory."
)


class WorkCause(NamedTuple):
    in_brief: str
    evidence: str
    remedy: str


def keeps_its_rate(traced: TracedChange) -> bool:
    """Tells steps that are longer only for doing more, so that no less is done in a second."""
    found, change = traced.work, traced.change
    if found is None or found.verdict in (None, "same"):
        return False
    old, new = (
        changes.throughput(found.quick, change.before_us),
        changes.throughput(found.slow, change.after_us),
    )
    if old and new:
        rates = [each.tokens_per_s or each.samples_per_s for each in (old, new)]
        if rates[1] * thresholds.PACE_FACTOR > rates[0]:
            return True
    return change.in_every_phase and change.cause is None and found.has_grown("samples")


def work_cause(traced: TracedChange) -> WorkCause | None:
    if (found := traced.work) is None or traced.lost_its_core:
        return None
    if found.verdict == "more_calls":
        return _about_calls(traced, found)
    if found.verdict == "larger_shapes":
        return _about_shapes(traced, found)
    if (held := found.medians("parameter_hooks"))[1] > thresholds.MORE_WORK * max(held[0], 1):
        said = "Backward ran {:,.0f} hooks of parameters in a step, and now runs {:,.0f}."
        return WorkCause("hooks pile up inside backward", said.format(*held), _REGISTER_ONCE)
    if (hooks := found.medians("hooks")[1]) and _is_in_hooks(traced):
        return WorkCause(
            "hooks pile up",
            f"The job registers {counted(hooks, 'more hook')} in each step, so a step makes "
            "more calls.",
            _REGISTER_ONCE,
        )
    if found.verdict != "same":
        return None
    if (computes := _computes(traced)) and _only_the_model_grew(traced):
        return WorkCause(
            "work with no gradient was added, or the same operators take longer",
            "A step's autograd graph has not changed, but work under no_grad is no part of it.",
            "First look for calls of a model that began then, such as a teacher's. "
            + _ON_THE_SAME_SHAPES,
        )
    if computes or traced.change.cause == "device_speed":
        return WorkCause(
            "the same operators on the same shapes take longer",
            "A step's autograd graph and the sizes of its tensors have not changed.",
            "" if traced.change.cause else _ON_THE_SAME_SHAPES,
        )
    return None


def _only_the_model_grew(traced: TracedChange) -> bool:
    is_the_model = traced.grown is not None and traced.grown.activity is classify.Activity.MODEL
    return is_the_model and not traced.change.in_every_phase


def _about_calls(traced: TracedChange, found: WorkChange) -> WorkCause:
    # A graph that is carried along keeps growing, where a change in the job makes one jump.
    said = "The autograd graph of a step has grown from {:,.0f} to {:,.0f} operators"
    said = said.format(*found.medians("nodes"))
    if found.has_grown("samples"):
        said += ", and its samples from {:,.0f} to {:,.0f}".format(*found.medians("samples"))
    remedy = (
        "Look for a tensor that is carried from step to step with its graph, such as a hidden "
        "state or a sum of losses, and .detach() it. Longer sequences in a loop do that too."
    )
    _, sizes = found.counts("nodes")
    if len(sizes) > 1 and sizes[-1] <= sizes[0] and traced.change.gradual_until_step is None:
        remedy = (
            "It has not grown since. Look for what was added then, such as unfrozen layers, more "
            "micro-batches or longer sequences. Nothing is lost if that is meant."
        )
    return WorkCause("each step makes more calls", f"{said}.", remedy)


def _about_shapes(traced: TracedChange, found: WorkChange) -> WorkCause:
    change, said = traced.change, []
    old = changes.throughput(found.quick, change.before_us)
    new = changes.throughput(found.slow, change.after_us)
    if found.has_grown("elements"):
        quick, slow = found.medians("elements")
        said.append(f"A step's tensors are {slow / quick:.1f} times as large.")
    brief, remedy = "the shapes are larger", "Look for longer inputs, or for more padding."
    if old and new:
        name = "tokens" if old.tokens_per_s and new.tokens_per_s else "samples"
        counts, rates = ([getattr(t, f"{name}_per_{n}") for t in (old, new)] for n in ("step", "s"))
        said.append(f"It has {counts[1]:,.0f} {name}, against {counts[0]:,.0f}.")
        more = rates[1] / rates[0] - 1
        brief += f", and {name} a second {'rose' if more > 0 else 'fell'} by {abs(more):.0%}"
        if more > -0.05:
            remedy = f"Nothing is lost if the larger batches are meant. If not: {remedy.lower()}"
    return WorkCause(brief, " ".join(said), remedy)


def _is_in_hooks(traced: TracedChange) -> bool:
    # A hook that does little is mostly seen in the loop that calls it.
    samples = traced.grown.owner.samples if traced.grown else []
    hooks = [
        sample
        for sample in samples
        if classify.hook_depth(sample.stack)
        or any(f.function.endswith(".inner") for f in sample.stack[-1:])
    ]
    return 2 * total_us(hooks) > total_us(samples)


def _computes(traced: TracedChange) -> bool:
    grown = traced.grown
    if grown is None or traced.change.cause is not None or grown.activity not in classify.COMPUTE:
        return False
    samples = grown.owner.samples
    in_torch = total_us(s for s in samples if s.stack and classify.package(s.stack[-1]) == "torch")
    return main_state(samples) is ThreadState.NATIVE and 2 * in_torch > total_us(samples)


# Every job needs these, or nothing is known of them.
_ORDINARY = (start_up.IMPORTS, start_up.COMPILATION, start_up.NOT_SAMPLED, start_up.THE_MODEL)
_UNTRAINED = (
    "If it skips them to resume, skip their indices in the sampler, or restore the loader's state, "
    "so that they are never made. If it counts or inspects them, keep the result."
)
_UNSEEN = "Run `stepscope capture DIR` during the next start-up. It names the line."
_REMEDIES = {
    start_up.RENDEZVOUS: "It waits for the other ranks, so look at what those do meanwhile.",
    start_up.INITIAL_WEIGHTS: "If a checkpoint replaces them, build the model on the meta device.",
}
_WAITS = "The thread sleeps there, so look at what it waits for: storage, a server or a lock."
_ONCE = "If its result is the same in each launch, save it once. If it is never used, leave it out."


class SlowStart(Rule):
    """A large part of the start-up, and above all work that is done there and never trained on."""

    kinds = ("start_up",)
    needs = ("start",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        assert evidence.start is not None
        start = evidence.start
        whole_s = evidence.run.summary.wall_s if evidence.run else start.seconds
        for part in [p for p in start.parts if p.where and p.what not in _ORDINARY][:1]:
            least_s = thresholds.START_UP_S * (2 if part.what == start_up.BEFORE_THE_MODEL else 1)
            if start.is_a_glimpse:
                is_large = start.age_s > 2 * least_s and 2 * part.seconds > whole_s
            else:
                is_large = part.seconds >= max(least_s, thresholds.START_UP * whole_s)
            if is_large:
                yield _about_a_slow_start(
                    part, start, whole_s, has_stepped=evidence.run is not None
                )


def _about_a_slow_start(
    part: StartUpPart, start: start_up.Start, whole_s: float, *, has_stepped: bool
) -> Finding:
    summary = f"Start-up spends its time on {part.name}"
    said = f"That took {duration(part.seconds)} of the {duration(start.seconds)} "
    said += "that were sampled" if start.is_a_glimpse else "before the first step"
    said += f", mostly inside {part.inside}." if part.inside else "."
    is_untrained = part.what == start_up.BATCHES and start.batches > thresholds.FIRST_BATCHES
    remedy = _REMEDIES.get(part.what, _WAITS if part.waits else _ONCE)
    if part.what == start_up.BEFORE_THE_MODEL:
        summary, remedy = f"Start-up spends its time {part.name}", _UNSEEN
        said += " That leaves the imports out. No monitor samples a process until it has a model."
    elif is_untrained:
        summary = f"Start-up draws batches that are never trained on, in {part.where[0]}"
        said += f" A DataLoader handed out at least {start.batches:,} batches, with no step."
        remedy = _UNTRAINED
    elif part.what == start_up.BATCHES:
        summary = f"Start-up waits for a DataLoader, in {part.where[0]}"
        remedy = "Look at what its dataset and its workers do before they give the first batch."
    share = round(min(part.seconds / whole_s, 1), 4)
    return Finding(
        kind="start_up",
        claim="cost",
        summary=summary,
        evidence=said + ("" if has_stepped else " The job has taken no step so far."),
        remedy=remedy,
        share=share,
        share_low=share,
        share_high=share,
        share_of=RUN,
        ranks=[start.rank],
        where=part.where,
        call_path=[str(place) for place in part.where[::-1]],
        basis=Basis.RUN,
        urgency=Urgency.SLOWS_THE_JOB if is_untrained or share > 0.5 else Urgency.COMES_SECOND,
    )
