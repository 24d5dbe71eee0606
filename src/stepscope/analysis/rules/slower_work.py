"""Whether slower steps make more calls, have larger shapes, or do the same work more slowly."""

from typing import NamedTuple

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.model.profile import main_state, total_us
from stepscope.analysis.run import work
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.analysis.run.work import WorkChange
from stepscope.base.units import counted
from stepscope.store.samples import State

_REGISTER_ONCE = "Register each hook once, before the loop, or call .remove() on its handle."
_ON_THE_SAME_SHAPES = (
    "Try torch.set_flush_denormal(True): values that have decayed into denormal floats slow a CPU "
    "manyfold. Otherwise look for a lowered clock, or neighbours that take its cache and memory."
)


class Why(NamedTuple):
    in_brief: str
    evidence: str
    remedy: str


def keeps_its_rate(traced: TracedChange) -> bool:
    """Tells steps that are longer only for doing more, so that no less is done in a second."""
    found, change = traced.work, traced.change
    if found is None or found.verdict in (None, "same"):
        return False
    old, new = (
        work.throughput(found.quick, change.before_us),
        work.throughput(found.slow, change.after_us),
    )
    if old and new:
        rates = [each.tokens_per_s or each.samples_per_s for each in (old, new)]
        if rates[1] * thresholds.PACE_FACTOR > rates[0]:
            return True
    return change.in_every_phase and change.cause is None and found.has_grown("samples")


def why(traced: TracedChange) -> Why | None:
    if (found := traced.work) is None or traced.lost_its_core:
        return None
    if found.verdict == "more_calls":
        return _about_calls(traced, found)
    if found.verdict == "larger_shapes":
        return _about_shapes(traced, found)
    if (held := found.medians("parameter_hooks"))[1] > thresholds.MORE_WORK * max(held[0], 1):
        said = "Backward ran {:,.0f} hooks of parameters in a step, and now runs {:,.0f}."
        return Why("hooks pile up inside backward", said.format(*held), _REGISTER_ONCE)
    if (hooks := found.medians("hooks")[1]) and _is_in_hooks(traced):
        return Why(
            "hooks pile up",
            f"The job registers {counted(hooks, 'more hook')} in each step, so a step makes "
            "more calls.",
            _REGISTER_ONCE,
        )
    if found.verdict != "same":
        return None
    if (computes := _computes(traced)) and _only_the_model_grew(traced):
        return Why(
            "work with no gradient was added, or the same operators take longer",
            "A step's autograd graph has not changed, but work under no_grad is no part of it.",
            "First look for calls of a model that began then, such as a teacher's. "
            + _ON_THE_SAME_SHAPES,
        )
    if computes or traced.change.cause == "device_speed":
        return Why(
            "the same operators on the same shapes take longer",
            "A step's autograd graph and the sizes of its tensors have not changed.",
            "" if traced.change.cause else _ON_THE_SAME_SHAPES,
        )
    return None


def _only_the_model_grew(traced: TracedChange) -> bool:
    is_the_model = traced.grown is not None and traced.grown.activity is classify.Activity.MODEL
    return is_the_model and not traced.change.in_every_phase


def _about_calls(traced: TracedChange, found: WorkChange) -> Why:
    """A graph that is carried along keeps growing, where a change in the job makes one jump."""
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
    return Why("each step makes more calls", f"{said}.", remedy)


def _about_shapes(traced: TracedChange, found: WorkChange) -> Why:
    change, said = traced.change, []
    old = work.throughput(found.quick, change.before_us)
    new = work.throughput(found.slow, change.after_us)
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
    return Why(brief, " ".join(said), remedy)


def _is_in_hooks(traced: TracedChange) -> bool:
    """A hook that does little is mostly seen in the loop that calls it."""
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
    return main_state(samples) is State.NATIVE and 2 * in_torch > total_us(samples)
