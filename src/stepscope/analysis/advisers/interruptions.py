"""What stops the training thread wherever it is: the GIL, the collector, the compiler, no core."""

from collections import Counter

from stepscope.analysis.advisers.cost import NO_KNOWN_CAUSE, Advice, Cost
from stepscope.analysis.ledger.accounts import NO_CORE
from stepscope.analysis.metrics import owners, workers
from stepscope.analysis.model.profile import total_us
from stepscope.store.samples import ThreadState
from stepscope.util.wording import counted, duration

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
    if is_named:
        summary += f", in {owner.name}"
    evidence = f"{cost.taken} goes to {what}"
    return Advice(cost.kind, summary, evidence, remedy, owner if is_named else None)


def gil(cost: Cost) -> Advice | None:
    if cost.kind != "gil_contention":
        return None
    profile, waits = cost.profile, f"{cost.taken} goes to waiting for the GIL"
    times = {wait.time_ns for wait in cost.samples}
    holders = [
        s
        for at in times
        for s in profile.others_by_time.get(at, ())
        if s.state is ThreadState.PYTHON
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


_MOST_NAMED = 3


def too_few_cores(cost: Cost) -> Advice | None:
    """Advises on a training thread that is ready to run, and gets no core."""
    if cost.kind != NO_CORE:
        return None
    profile, wait = cost.profile, f"{cost.taken} goes to waiting for a core"
    cpu, settings, usable = profile.plain_period.cpu, profile.settings, profile.usable_cores
    if profile.has_too_many_threads:
        each = max(int(usable / settings.local_ranks), 1)
        ranks = f" in each of {settings.local_ranks} ranks" if settings.local_ranks > 1 else ""
        return Advice(
            "too_many_threads",
            f"torch runs {settings.torch_threads} threads{ranks} on {counted(usable, 'core')}",
            wait,
            f"Set OMP_NUM_THREADS={each}, or call torch.set_num_threads({each}).",
        )
    # The kernel adds up the time for which each core was held back.
    held_back_s = (cpu.throttled or 0) / min(settings.torch_threads, settings.cores)
    if held_back_s > (cpu.waiting or 0) / 2:
        return Advice(
            "cpu_throttling",
            f"The container's CPU quota of {counted(usable, 'core')} throttles the job",
            f"{wait}; the kernel held the job back for {duration(held_back_s)} in all",
            "Raise the container's CPU limit, or run fewer workers and threads in it.",
        )
    return _shared(cost, wait)


def _shared(cost: Cost, wait: str) -> Advice:
    profile = cost.profile
    cpu, seconds, ranks = (
        profile.plain_period.cpu,
        workers.sampled_seconds(profile),
        profile.settings.local_ranks,
    )
    own_threads = (cpu.process - (cpu.running or 0)) / seconds
    elsewhere = max(workers.busy_cores(profile) - cpu.process / seconds, 0)
    owner, usable = None, f"of the {counted(profile.usable_cores, 'usable core')}"
    if workers.cores_of_the_workers(profile) > max(elsewhere, own_threads) * 0.7:
        owner = workers.largest_owner(profile)
        summary = "DataLoader workers take the cores" + (f", in {owner.name}" if owner else "")
        users = f"its workers could use {workers.cores_of_the_workers(profile):.1f} {usable}"
        remedy = "Make the data cheaper to prepare, or give the job more cores."
    elif own_threads > elsewhere:
        summary = "The job's own threads take the cores"
        users = f"its other threads use {own_threads:.1f} {usable}"
        remedy = "Limit the thread pools of its libraries, such as with OMP_NUM_THREADS."
    else:
        summary, named = "Other processes take the job's cores", _neighbours(cost)
        among = f", among them {counted(ranks - 1, 'more rank')} of this job," if ranks > 1 else ""
        users = f"other processes{among} use {elsewhere:.1f} {usable}"
        if named:
            users += f". The busiest are {', '.join(named)}"
        find = "Stop" if named else "Find them with top, and stop"
        remedy = f"{find} or move them, or give the job cores of its own."
    return Advice("cpu_contention", summary, f"{wait}, while {users}", remedy, owner)


def _neighbours(cost: Cost) -> list[str]:
    # The run's monitor has listed them whenever the rank waited.
    seconds, since = Counter[str](), cost.evidence.run.present_since if cost.evidence.run else 0
    for timeline in cost.evidence.timelines:
        if timeline.header.rank == cost.profile.rank:
            for period in timeline.periods_of(since, float("inf")):
                seconds.update(period.neighbours)
    return [name for name, _ in seconds.most_common(_MOST_NAMED)]
