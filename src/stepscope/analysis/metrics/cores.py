"""How many cores the job may use, and how many of them are taken."""

from stepscope.analysis.model.profile import Profile, no_core_share, share_in
from stepscope.base.units import counted
from stepscope.store.samples import State


def seconds(profile: Profile) -> float:
    return (profile.plain_period.end_ns - profile.plain_period.start_ns) / 1e9


def busy(profile: Profile) -> float:
    """Counts the cores that anyone uses. Under a quota, the host's other cores do not count."""
    cpu = profile.plain_period.cpu
    ours = cpu.process / seconds(profile) + of_the_workers(profile)
    everyone = ours if cpu.cores_busy is None else cpu.cores_busy / seconds(profile)
    return min(
        max(ours, everyone - (profile.settings.cores - profile.usable_cores)), profile.usable_cores
    )


def of_the_workers(profile: Profile) -> float:
    """Counts the cores that the workers use or wait for."""
    period = profile.plain_period
    at_work = (
        s for s in profile.workers if s.runs and period.start_ns <= s.time_ns < period.end_ns
    )
    return sum(sample.us for sample in at_work) / 1e6 / seconds(profile)


def free(profile: Profile) -> float:
    """Counts the cores that are free for this rank, once its training thread no longer waits."""
    running = profile.plain_period.cpu.running
    to_come = 0 if running is None else max(1 - running / seconds(profile), 0)
    return max((profile.usable_cores - busy(profile)) / profile.settings.local_ranks - to_come, 0)


def states_us(profile: Profile) -> dict[str, float]:
    waiting = no_core_share(profile.plain_period.cpu)
    ready = share_in(profile.samples, State.PYTHON, State.NATIVE)
    shares = {
        "running": ready * (1 - waiting),
        "waiting_for_a_core": ready * waiting,
        "waiting_for_the_gil": share_in(profile.samples, State.WAITING_FOR_GIL),
        "blocked": share_in(profile.samples, State.BLOCKED),
        "unknown": share_in(profile.samples, State.UNKNOWN),
    }
    return {name: round(share * profile.us / profile.steps, 1) for name, share in shares.items()}


def told(profile: Profile) -> str:
    return (
        f"the load is {busy(profile):.1f} on {counted(profile.usable_cores, 'core')}, and "
        "training needs one"
    )
