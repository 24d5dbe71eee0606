"""Swarms of tiny operators, in the model and in the update, by the samples and the trace."""

from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import IDLE, PASSES, Ledger
from stepscope.analysis.metrics import owners
from stepscope.analysis.model.digest import TraceAtSamples
from stepscope.analysis.model.finding import ITS_TIME, Finding
from stepscope.analysis.model.profile import Profile, Sample, share_in, total_us
from stepscope.analysis.rules.rule import Rule, split_off
from stepscope.analysis.rules.unfused_optimizer import FOR_OWN_OPTIMIZERS, FUSABLE, UnfusedOptimizer
from stepscope.classify import Activity
from stepscope.store.samples import State

_SWARM = 400
# Stacked layers also run each line several times, but seldom this often.
_CALLS_OF_A_LOOPED_LINE = 25
# A tiny operator spends about half of its time with the GIL, and a real one next to none.
_GIL_SHARE = 0.25
# What fusing leaves of an optimizer's time.
_FUSED = 0.25
_FUSABLE_MODULES = {f"torch.optim.{name.lower()}" for name in FUSABLE}


class TinyOperators(Rule):
    kinds = ("small_operators", "unfused_optimizer")
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        profiles = evidence.accounts.profiles if evidence.accounts else {}
        profile = next((profiles[rank] for rank in ledger.leads if rank in profiles), None)
        if profile and profile.trace and profile.count >= thresholds.FEWEST_SAMPLES:
            yield from _in_the_model(ledger, profile, profile.trace)
            yield from _in_the_update(ledger, profile, profile.trace)


def _in_the_model(ledger: Ledger, profile: Profile, trace: TraceAtSamples) -> Iterator[Finding]:
    model, calls = profile.doing(Activity.MODEL), trace.tiny_calls.get("forward", 0)
    # Where the trace shows little else, less is proof enough.
    least_gil = _GIL_SHARE / 2 if trace.forward_is_mostly_tiny else _GIL_SHARE
    each_us, pools = ledger.step_us / profile.us, PASSES
    if ledger.sees_the_device:
        each_us, pools = (
            each_us * trace.idle_shares.get("forward", (1, 1))[0],
            ("launch_bound", IDLE),
        )
    for owner in owners.innermost_owners(model, profile):
        its = owner.samples
        may_be_one = share_in(its, State.NATIVE) > _GIL_SHARE / 2
        if not may_be_one or share_in(its, State.PYTHON) <= least_gil:
            continue
        forward_us, floor = each_us * owner.us, thresholds.FROM_A_TRACE["small_operators"]
        backward_us = each_us * total_us(profile.doing(Activity.BACKWARD)) - trace.large_backward_us
        us = forward_us + min(max(backward_us, 0), 3 * forward_us)
        is_large = min(us, 2 * forward_us) >= floor * ledger.step_us
        if is_large and _repeats(its, calls, calls * owner.us / total_us(model)):
            found = split_off(
                ledger,
                "small_operators",
                us,
                pools,
                f"A swarm of tiny operators comes from {owner.name}",
                f"It and the backward of tiny operators take {ITS_TIME} a step. The forward pass "
                f"calls {calls:,} of those.",
                "Use a larger batch, or torch.compile that part. If it loops over items, work on "
                "whole tensors.",
                where=owner.where,
            )
            yield replace(found, call_path=owner.call_path)
            return


def _repeats(samples: list[Sample], calls: int, own_calls: float) -> bool:
    """A loop calls many from each of a few lines, however small the model is in all."""
    by_line = owners.grouped(samples, lambda sample: sample.stack[-1:]).values()
    sums = accumulate(sorted(map(total_us, by_line), reverse=True), initial=0)
    lines = sum(us < 0.8 * total_us(samples) for us in sums)
    return calls >= _SWARM or own_calls >= _CALLS_OF_A_LOOPED_LINE * lines


def _in_the_update(ledger: Ledger, profile: Profile, trace: TraceAtSamples) -> Iterator[Finding]:
    """On a CPU, updating large tensors one at a time costs no more than fusing them would."""
    samples, calls = profile.doing(Activity.OPTIMIZER), trace.tiny_calls.get("optimizer", 0)
    us = (1 - _FUSED) * ledger.us("optimizer")
    if profile.on_a_device or calls < _SWARM or share_in(samples, State.PYTHON) < _GIL_SHARE:
        return
    if us >= thresholds.FROM_A_TRACE["small_operators"] * ledger.step_us:
        owner = owners.outer_owners(samples, profile)[0]
        owner.is_users = True
        is_fusable = any(
            frame.module in _FUSABLE_MODULES for each in samples for frame in each.stack
        )
        yield split_off(
            ledger,
            UnfusedOptimizer.kind,
            us,
            ("optimizer",),
            UnfusedOptimizer.summary,
            f"It calls {calls:,} tiny operators a step, and fusing them would save {ITS_TIME}.",
            "Pass fused=True to the optimizer." if is_fusable else FOR_OWN_OPTIMIZERS,
            where=owner.where,
        )
