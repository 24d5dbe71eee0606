"""Time inside the model that is not its arithmetic: Python, waits, and swarms of tiny operators."""

from collections.abc import Iterator

from stepscope.analysis.findings import sample_rule
from stepscope.analysis.findings.sample_rule import SampleRule, cause, is_large, time_taken
from stepscope.analysis.findings.unfused_optimizer import UnfusedOptimizer
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.sampled import SampledSteps, SampledTrace
from stepscope.analysis.model import code, vocabulary
from stepscope.analysis.model.code import Activity, Origin
from stepscope.analysis.model.digest import Cause
from stepscope.analysis.model.profile import Sample, share_in, total_us
from stepscope.base.units import duration_us
from stepscope.store.samples import State

# As the profiler times it, which adds about as much again.
_TINY_NS = 60_000
_SWARM = 400
_GIL_SHARE = 0.25
_SMALLEST_PYTHON_US = 2000
# What fusing leaves of an optimizer's time.
_FUSED = 0.25


class ModelOverhead(SampleRule):
    name = "model_overhead"

    def causes(self, sampled: SampledSteps) -> Iterator[Cause]:
        profile = sampled.profile
        tiny_calls = _tiny_calls(sampled, "forward")
        in_model = profile.doing(Activity.MODEL, Activity.BACKWARD)
        in_hooks = {sample for sample in in_model if code.hook_depth(sample.stack)}
        yield from _hooks(sampled, [sample for sample in in_model if sample in in_hooks])
        in_model = [sample for sample in in_model if sample not in in_hooks]
        # A tiny operator spends about half of its time with the GIL, and a real one next to none.
        # Where the trace shows little else, less is proof enough.
        least_gil = _GIL_SHARE / 2 if _is_mostly_tiny(sampled) else _GIL_SHARE
        for owner in owners.innermost_owners(in_model, profile.loop_depth):
            forward = [s for s in owner.samples if s.activity is Activity.MODEL]
            in_operators = share_in(forward, State.NATIVE) > _GIL_SHARE / 2
            may_be_a_swarm = in_operators and share_in(forward, State.PYTHON) > least_gil
            if may_be_a_swarm and isinstance(sampled, SampledTrace) and tiny_calls >= _SWARM:
                yield from _swarm(sampled, owner, forward, tiny_calls)
            # Only a trace tells Python that calls tiny operators from Python that computes.
            elif not may_be_a_swarm or isinstance(sampled, SampledTrace):
                yield from _python(sampled, owner)
        yield from _optimizer(sampled)


def _hooks(sampled: SampledSteps, samples: list[Sample]) -> Iterator[Cause]:
    """Whatever a hook does is beside the model's own work, operators too."""
    for owner in owners.owners(samples, lambda stack: code.hook_depth(stack) or 0):
        if is_large(sampled, lost_us := sampled.exposed_us(owner.samples)):
            yield cause(
                sampled,
                "hook",
                lost_us,
                owner,
                summary=f"A hook of the model spends its time in {owner.name}",
                evidence=f"{time_taken(sampled, owner.samples, lost_us)} goes to {owner.name}"
                f"{owner.inside}{sample_rule.doing(owner.samples)}",
                remedy="Run the hook only every so many steps or on fewer tensors, or remove it.",
            )


def _is_mostly_tiny(sampled: SampledSteps) -> bool:
    if not isinstance(sampled, SampledTrace):
        return False
    timeline, forward = sampled.timeline, sampled.host["forward"]
    calls = timeline.host.take(timeline.is_outer_call & timeline.on_training_track)
    return 3 * (calls.spans(calls.end - calls.start >= _TINY_NS) & forward).total < forward.total


def _tiny_calls(sampled: SampledSteps, phase: str) -> int:
    if not isinstance(sampled, SampledTrace):
        return 0
    timeline = sampled.timeline
    calls = timeline.host.take(timeline.is_outer_call & timeline.on_training_track)
    tiny = (calls.end - calls.start < _TINY_NS) & sampled.host[phase].holds(calls.start)
    return int(tiny.sum()) // len(timeline.steps)


def _swarm(
    sampled: SampledTrace, owner: Owner, forward: list[Sample], calls: int
) -> Iterator[Cause]:
    forward_us = sampled.exposed_us(forward)
    if not is_large(sampled, forward_us, 0.10):
        return
    timeline = sampled.timeline
    nodes = timeline.host.take(timeline.trace.named(timeline.host, vocabulary.AUTOGRAD))
    real_us = sampled.per_step_us(nodes.spans(nodes.end - nodes.start > 2 * _TINY_NS))
    backward_us = sampled.exposed_us(sampled.profile.doing(Activity.BACKWARD)) - real_us
    backward_us = min(max(backward_us, 0), 3 * forward_us)
    if is_large(sampled, lost_us := forward_us + backward_us, 0.20):
        yield cause(
            sampled,
            "small_operators",
            lost_us,
            owner,
            summary=f"A swarm of tiny operators comes from {owner.name}",
            evidence=f"{time_taken(sampled, forward, forward_us)} goes to it, and about "
            f"{duration_us(backward_us)} to the backward of tiny operators. The forward pass calls "
            f"{calls:,} of those a step",
            remedy="Replace the loop with operations on whole tensors, use a larger batch, or "
            "torch.compile that part.",
        )


def _python(sampled: SampledSteps, owner: Owner) -> Iterator[Cause]:
    wasted = [sample for sample in owner.samples if _is_not_arithmetic(sample)]
    lost_us = sampled.exposed_us(wasted)
    if lost_us >= _SMALLEST_PYTHON_US and is_large(sampled, lost_us):
        owner = owners.innermost_owners(wasted, sampled.profile.loop_depth)[0]
        yield cause(
            sampled,
            "python_in_model",
            lost_us,
            owner,
            summary=f"The model spends its time outside operators, in {owner.name}",
            evidence=f"{time_taken(sampled, wasted, lost_us)} goes to {owner.name}{owner.inside}"
            f"{sample_rule.doing(wasted)}",
            remedy="Take that wait out of the model's passes and hooks."
            if sample_rule.is_blocked(wasted)
            else "Compute it once and keep it in a buffer, or write it with tensor operations.",
        )


def _is_not_arithmetic(sample: Sample) -> bool:
    if not sample.stack or code.package(sample.stack[-1]) in ("torch", "torch_npu"):
        return False  # It may wait there for its own threads, for a device or for other ranks.
    leaf = sample.stack[-1]
    foreign = code.package(leaf) in code.NUMERIC_LIBRARIES or code.origin(leaf) is Origin.RUNTIME
    return sample.state in (State.PYTHON, State.BLOCKED) or (
        foreign and not code.is_generated(leaf)
    )


def _optimizer(sampled: SampledSteps) -> Iterator[Cause]:
    """On a CPU, updating large tensors one at a time costs no more than fusing them would."""
    samples, calls = sampled.profile.doing(Activity.OPTIMIZER), _tiny_calls(sampled, "optimizer")
    if sampled.on_a_device or calls < _SWARM or share_in(samples, State.PYTHON) < _GIL_SHARE:
        return
    if is_large(sampled, total_us(samples), 0.25):
        owner = sampled.owners(samples)[0]
        owner.is_users = True
        yield cause(
            sampled,
            UnfusedOptimizer.kind,
            (1 - _FUSED) * total_us(samples),
            owner,
            summary=UnfusedOptimizer.summary,
            evidence=f"its {calls:,} tiny operators a step take {duration_us(total_us(samples))}",
            remedy="Pass fused=True to the optimizer.",
        )
