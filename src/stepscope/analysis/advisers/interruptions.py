"""What stops the training thread wherever it is: the GIL, the garbage collector, the compiler."""

from stepscope.analysis.advisers.cost import NO_KNOWN_CAUSE, Advice, Cost
from stepscope.analysis.metrics import owners
from stepscope.analysis.model.profile import total_us
from stepscope.store.samples import State

# Each has a summary and a remedy.
COLLECTOR = (
    "Python's garbage collector pauses training",
    "Call gc.collect() less often if the loop does. Call gc.freeze() after set-up, or "
    "gc.disable() and collect at the same step on all ranks.",
)
COMPILER = (
    "torch.compile compiles during training",
    "Run with TORCH_LOGS=recompiles to see which guard fails. Mark changing sizes as dynamic, "
    "and pass changing numbers as tensors. If these were the first steps, capture later ones.",
)
_WORDS = {
    "garbage_collection": (*COLLECTOR, "collections"),
    "recompilation": (*COMPILER, "compiling"),
}


def collector_or_compiler(cost: Cost) -> Advice | None:
    if cost.kind not in _WORDS:
        return None
    (summary, remedy, what), owner = _WORDS[cost.kind], cost.owner
    is_named = bool(owner.where) and 2 * owner.us > total_us(cost.samples)
    summary += f", in {owner.name}" * is_named
    evidence = f"{cost.taken} goes to {what}"
    return Advice(cost.kind, summary, evidence, remedy, owner if is_named else None)


def gil(cost: Cost) -> Advice | None:
    if cost.kind != "gil_contention":
        return None
    profile, waits = cost.profile, f"{cost.taken} goes to waiting for the GIL"
    times = {wait.time_ns for wait in cost.samples}
    holders = [
        s for at in times for s in profile.others_by_time.get(at, ()) if s.state is State.PYTHON
    ]
    if not holders:
        return Advice(cost.kind, "Another thread holds the GIL", waits, NO_KNOWN_CAUSE)
    owner = owners.owners(holders, profile, owners.nothing_is_the_loop)[0]
    thread = next(name for name, its in profile.other_threads.items() if owner.samples[0] in its)
    return Advice(
        cost.kind,
        f"Another thread holds the GIL, in {owner.name}",
        f"{waits}. For {owner.us / total_us(holders):.0%} of that, the thread {thread} holds it "
        f"there{owner.inside}",
        "Move that work to another process, or let it sleep between rounds. Training asks for the "
        "GIL after every operator, and waits up to 5 ms each time.",
        owner,
    )
