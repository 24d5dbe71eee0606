"""The job's own code, in the loop and in the model."""

from dataclasses import replace

from stepscope import classify
from stepscope.analysis.advisers.cost import (
    FOR_THE_OTHER,
    NO_KNOWN_CAUSE,
    Advice,
    Cost,
    doing,
    is_blocked,
    waits_for_another,
)
from stepscope.analysis.ledger.accounts import FOR_THE_DEVICE, SMALL_THINGS
from stepscope.analysis.ledger.table import RUN
from stepscope.analysis.metrics import owners
from stepscope.analysis.model.profile import may_be_in_an_operator, total_us
from stepscope.classify import Place
from stepscope.store.samples import ThreadState
from stepscope.util.wording import duration_us

_BY_ITS_CALLS = {
    "checkpoint": (
        "pauses to save in",
        "Save less often, or in the background (torch.distributed.checkpoint can).",
    ),
    "data_loading": (
        "waits for data from",
        "Prepare the data once beforehand, or ahead of time in a DataLoader's workers.",
    ),
    "logging": ("waits for logging in", "Log less often, or from a thread of its own."),
}
_SETTINGS = {
    ("checkpoint", "transformers"): "save_steps",
    ("evaluation", "transformers"): "eval_steps",
    ("logging", "transformers"): "logging_steps",
    ("checkpoint", "lightning"): "ModelCheckpoint's every_n_train_steps",
    ("evaluation", "lightning"): "val_check_interval",
    ("logging", "lightning"): "log_every_n_steps",
}
_FOR_A_WAIT = (
    "It waits and does not compute. Do it less often, or on a thread of its own, so that training "
    "need not wait."
)
_GROWS, _ENOUGH_FOR_A_TREND = 2, 15


def places(cost: Cost) -> list[Place]:
    """Lists the places to show for a cost.

    A call that is known as a whole comes before the function that has most of it.
    """
    if (call := cost.call) is None:
        return cost.owner.where
    own = classify.place(call.frame)
    busiest = [p for p in cost.owner.where if p.function == own.function and not call.is_inline]
    return list(dict.fromkeys([*(busiest or [own]), *cost.owner.where]))[:3]


def goes_to(cost: Cost) -> str:
    owner, where = cost.owner, places(cost)
    if where[:1] == owner.where[:1]:
        return f"{cost.taken} goes to {owner.name}{owner.inside}"
    most = f", most of it in {owner.name}" if 2 * owner.us > total_us(cost.samples) else ""
    return f"{cost.taken} goes to {where[0]}{most}"


def setting_for(cost: Cost) -> str:
    """Names a framework's setting, if the framework makes the call."""
    stack = cost.samples[0].stack
    packages = {classify.package(frame).removeprefix("pytorch_") for frame in stack}
    names = [name for (kind, of), name in _SETTINGS.items() if kind == cost.kind and of in packages]
    is_its = cost.kind == "evaluation" or not cost.owner.is_users
    return f" See {names[0]}." if names and is_its else ""


def place_and_figure(cost: Cost) -> Advice:
    samples, where = cost.samples, places(cost)
    name, remedy = where[0] if where else cost.owner.name, NO_KNOWN_CAUSE
    if waits_for_another(samples):
        remedy = FOR_THE_OTHER
    elif is_blocked(samples):
        remedy = _FOR_A_WAIT
    elif cost.profile.trace is None and 2 * total_us(
        filter(may_be_in_an_operator, samples)
    ) > total_us(samples):
        remedy += (
            " If it runs torch's operators, a capture tells whether they are part of the loss."
        )
    is_rare = cost.row.share_of != cost.ledger.each
    summary = f"Training pauses in {name}" if is_rare else f"The loop spends its time in {name}"
    return Advice("user_code", summary, goes_to(cost) + doing(samples), remedy, cost.owner, where)


def by_its_calls(cost: Cost) -> Advice | None:
    """Advises on the user's code by the libraries that it calls, which show what it is for."""
    if cost.kind not in _BY_ITS_CALLS:
        return None
    (does, remedy), where = _BY_ITS_CALLS[cost.kind], places(cost)
    summary = f"{cost.profile.subject} {does} {where[0] if where else cost.owner.name}"
    evidence = goes_to(cost) + doing(cost.samples)
    return Advice(cost.kind, summary, evidence, remedy + setting_for(cost), cost.owner, where)


def in_the_model(cost: Cost) -> Advice | None:
    if cost.kind not in ("hook", "python_in_model"):
        return None
    summary = f"A hook spends its time in {cost.owner.name}"
    remedy = "Run the hook only every so many steps or on fewer tensors, or remove it."
    if cost.kind == "python_in_model":
        summary = f"The model spends its time outside operators, in {cost.owner.name}"
        remedy = "Take that wait out of the model." if is_blocked(cost.samples) else NO_KNOWN_CAUSE
    return Advice(cost.kind, summary, goes_to(cost) + doing(cost.samples), remedy, cost.owner)


def small_things(cost: Cost) -> Advice | None:
    if cost.kind != SMALL_THINGS:
        return None
    found = [owner for owner in owners.owners(cost.samples, cost.accounts) if owner.where]
    return Advice(
        "user_code",
        "The loop spends its time in many small things beside training",
        f"{cost.taken} goes to {len(found)} places, led by {', '.join(o.name for o in found[:3])}",
        "No one of them is large. A larger batch leaves them less of a step.",
        where=[owner.where[0] for owner in found[:3]],
    )


def another_thread(cost: Cost) -> Advice | None:
    """Has advice if one function stands out among what the other threads did meanwhile."""
    waits = [
        s for s in cost.samples if s.state is ThreadState.BLOCKED and classify.is_a_wait(s.stack)
    ]
    if 2 * total_us(waits) <= total_us(cost.samples) or not waits[0].time_ns:
        return None
    meanwhile = [s for wait in waits for s in cost.profile.others_by_time.get(wait.time_ns, ())]
    working = [sample for sample in meanwhile if not classify.is_a_wait(sample.stack)]
    found = owners.owners(working, cost.profile, owners.nothing_is_the_loop)
    found = [other for other in found if other.where and 2 * len(other.samples) > len(waits)]
    found = [other for other in found if not is_blocked(other.samples)] or found
    if len(found) != 1:
        return None
    other = found[0]
    return Advice(
        "data_loading" if cost.kind == "data_loading" else "waiting_for_thread",
        f"{cost.profile.subject} waits for another thread, which is in {other.name}",
        f"{cost.taken} goes to the wait in {cost.owner.name}. Meanwhile that thread is the only "
        f"one at work{other.inside}{doing(other.samples)}",
        "Use more such threads, so that their waits overlap."
        if is_blocked(other.samples)
        else "Make that work faster, or move it to other processes.",
        other,
        [*other.where[:2], *cost.owner.where[:1]],
    )


def behind_the_device(cost: Cost) -> str:
    """Says that the host's work would cost nothing while it waits for the device, if it
    does wait.
    """
    profile, run = cost.profile, cost.evidence.run
    device = run.summary.device if run else None
    waits_us = (
        profile.trace.device_waits_us if profile.trace else device.awaited_us if device else 0
    )
    if cost.row.share_of != cost.ledger.each or cost.call or 2 * waits_us <= cost.row.us:
        return ""
    waits = [s for account in cost.accounts.of_kind(FOR_THE_DEVICE) for s in account.samples]
    sync = f"in {owners.outer_owners(waits, cost.accounts)[0].name}" if waits else "as in .item()"
    return (
        f" Or let it run behind the device's work: the host waits {duration_us(waits_us)} a step "
        f"for that, {sync}."
    )


def with_its_trend(cost: Cost, advice: Advice) -> Advice:
    """Adds that a pause grows, if it does from each third of the run to the next."""
    if cost.row.share_of != RUN or (cost.row.count or 0) < _ENOUGH_FOR_A_TREND:
        return advice
    blocks, costs = [n for n, block in enumerate(cost.profile.blocks) if block.steps], []
    for third in range(3):
        part = blocks[third * len(blocks) // 3 : (third + 1) * len(blocks) // 3]
        us = sum(sample.us * sample.share_within(part) for sample in cost.samples)
        costs.append(us / max(sum(cost.profile.blocks[n].steps for n in part), 1))
    if not 0 < 1.2 * costs[0] < costs[1] < costs[2] / 1.2 or costs[2] < _GROWS * costs[0]:
        return advice
    return replace(
        advice,
        evidence=f"{advice.evidence}. Its cost for a step grew {costs[2] / costs[0]:.1f} times, "
        "from the run's first third to its last",
        remedy="See whether it does something again for all earlier steps.",
    )
