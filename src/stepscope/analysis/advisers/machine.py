"""A training thread that is ready to run, and gets no core."""

from collections import Counter

from stepscope.analysis.advisers.cost import Advice, Cost
from stepscope.analysis.ledger.accounts import NO_CORE
from stepscope.analysis.metrics import cores as usage
from stepscope.analysis.metrics import workers
from stepscope.base.units import counted, duration

_MOST_NAMED = 3


def cores(cost: Cost) -> Advice | None:
    if cost.kind != NO_CORE:
        return None
    profile, wait = cost.profile, f"{cost.taken} goes to waiting for a core"
    cpu, settings, usable = profile.plain_period.cpu, profile.settings, profile.usable_cores
    if profile.has_too_many_threads:
        each = max(int(usable / settings.local_ranks), 1)
        ranks = f" in each of {settings.local_ranks} ranks" * (settings.local_ranks > 1)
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
        usage.seconds(profile),
        profile.settings.local_ranks,
    )
    own_threads = (cpu.process - (cpu.running or 0)) / seconds
    elsewhere = max(usage.busy(profile) - cpu.process / seconds, 0)
    owner, usable = None, f"of the {counted(profile.usable_cores, 'usable core')}"
    if usage.of_the_workers(profile) > max(elsewhere, own_threads) * 0.7:
        owner = workers.largest_owner(profile)
        summary = "DataLoader workers take the cores" + (f", in {owner.name}" if owner else "")
        users = f"its workers could use {usage.of_the_workers(profile):.1f} {usable}"
        remedy = "Make the data cheaper to prepare, or give the job more cores."
    elif own_threads > elsewhere:
        summary = "The job's own threads take the cores"
        users = f"its other threads use {own_threads:.1f} {usable}"
        remedy = "Limit the thread pools of its libraries, such as with OMP_NUM_THREADS."
    else:
        summary, named = "Other processes take the job's cores", _neighbours(cost)
        among = f", among them {counted(ranks - 1, 'more rank')} of this job," * (ranks > 1)
        users = f"other processes{among} use {elsewhere:.1f} {usable}"
        users += f". The busiest are {', '.join(named)}" * bool(named)
        find = "Stop" if named else "Find them with top, and stop"
        remedy = f"{find} or move them, or give the job cores of its own."
    return Advice("cpu_contention", summary, f"{wait}, while {users}", remedy, owner)


def _neighbours(cost: Cost) -> list[str]:
    """The run's monitor has listed them whenever the rank waited."""
    seconds, since = Counter[str](), cost.evidence.run.present_since if cost.evidence.run else 0
    for timeline in cost.evidence.timelines:
        if timeline.header.rank == cost.profile.rank:
            for period in timeline.periods_of(since, float("inf")):
                seconds.update(period.neighbours)
    return [name for name, _ in seconds.most_common(_MOST_NAMED)]
