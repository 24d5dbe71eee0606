"""A training thread that is ready to run, and gets no core."""

from collections.abc import Iterator
from math import ceil

from stepscope import classify
from stepscope.analysis.metrics import cores, workers
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.rules.sample_rule import SampleRule, cause, is_large
from stepscope.base.units import counted, duration_us
from stepscope.store.samples import State

_SMALLEST_SHARE = 0.25
_SHORTEST_S = 0.5


class CpuContention(SampleRule):
    kinds = ("too_many_threads", "cpu_throttling", "cpu_contention")

    def on_a_rank(self, sampled: SampledSteps) -> Iterator[Finding]:
        profile = sampled.profile
        cpu, settings, seconds = profile.plain_period.cpu, profile.settings, cores.seconds(profile)
        if seconds < _SHORTEST_S:
            return
        usable = cores.usable(profile)
        # The kernel adds up the time for which each core was held back.
        held_back = (cpu.throttled or 0) / min(settings.torch_threads, settings.cores) / seconds
        waiting = min(max((cpu.waiting or 0) / seconds, held_back), 1)
        lost_us = waiting * profile.step_us
        wait = f"the training thread waits {duration_us(lost_us)} {profile.each} for a core"
        threads = settings.torch_threads * settings.local_ranks
        crowded = settings.torch_threads > 1 and threads > ceil(usable)
        if crowded and not sampled.on_a_device:
            # It also sleeps until the last of its helpers has had a core.
            asleep = [s for s in profile.doing(*classify.COMPUTE) if s.state is State.BLOCKED]
            lost_us += total_us(asleep) if settings.local_ranks == 1 else 0
        if sampled.sees_the_device:
            lost_us = min(lost_us, sampled.device_idle_us)
        if not is_large(sampled, lost_us, _SMALLEST_SHARE):
            return
        if crowded:
            each = max(int(usable / settings.local_ranks), 1)
            ranks = f" in each of {settings.local_ranks} ranks" * (settings.local_ranks > 1)
            yield cause(
                sampled,
                "too_many_threads",
                lost_us,
                None,
                summary=f"torch runs {settings.torch_threads} threads{ranks} on "
                f"{counted(usable, 'core')}",
                evidence=f"the training thread waits up to {duration_us(lost_us)} {profile.each} "
                "for a core, or for threads that have none",
                remedy=f"Set OMP_NUM_THREADS={each}, or call torch.set_num_threads({each}).",
            )
        elif held_back > waiting / 2:
            yield cause(
                sampled,
                "cpu_throttling",
                lost_us,
                None,
                summary=f"The container's CPU quota of {counted(usable, 'core')} throttles the job",
                evidence=f"{wait}; the kernel held the job back {held_back:.0%} of the time",
                remedy="Raise the container's CPU limit, or run fewer workers and threads in it.",
            )
        else:
            yield _shared(sampled, lost_us, wait)


def _shared(sampled: SampledSteps, lost_us: float, wait: str) -> Finding:
    profile = sampled.profile
    cpu, seconds, ranks = (
        profile.plain_period.cpu,
        cores.seconds(profile),
        profile.settings.local_ranks,
    )
    own_threads = (cpu.process - (cpu.running or 0)) / seconds
    elsewhere = max(cores.busy(profile) - cpu.process / seconds, 0)
    owner, usable = None, f"of the {counted(cores.usable(profile), 'usable core')}"
    if cores.of_the_workers(profile) > max(elsewhere, own_threads) * 0.7:
        owner = workers.largest_owner(profile)
        summary = "DataLoader workers take the cores" + (f", in {owner.name}" if owner else "")
        users = f"its workers could use {cores.of_the_workers(profile):.1f} {usable}"
        remedy = "Make the data cheaper to prepare, or give the job more cores."
    elif own_threads > elsewhere:
        summary = "The job's own threads take the cores"
        users = f"its other threads use {own_threads:.1f} {usable}"
        remedy = "Limit the thread pools of its libraries, such as with OMP_NUM_THREADS."
    else:
        summary = "Other processes take the job's cores"
        among = f", among them {counted(ranks - 1, 'more rank')} of this job," * (ranks > 1)
        users = f"other processes{among} use {elsewhere:.1f} {usable}"
        remedy = "Find them with top, and stop or move them, or give the job cores of its own."
    evidence = f"{wait}, while {users}"
    return cause(
        sampled, "cpu_contention", lost_us, owner, summary=summary, evidence=evidence, remedy=remedy
    )
