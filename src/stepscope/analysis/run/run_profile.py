"""The ordinary steps of some periods, in the form in which the rules read a capture's samples."""

from collections.abc import Sequence
from dataclasses import fields, replace

from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.metrics.sampled import mark_compute_outside_modules
from stepscope.analysis.model.device_step import device_step
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.model.profile import Profile, Sample, total_us
from stepscope.analysis.model.run_parts import TRAINING
from stepscope.classify import Activity
from stepscope.store import samples as stored
from stepscope.store.run_log import Header, Kind, Period
from stepscope.store.samples import CpuUse, Loader, Process, Samples, Settings

_UNKNOWN_SETTINGS = Settings("CPU", 1, 1, None, 1, {}, [], [])


class RunProfile(Profile):
    """Each sample stands for all those with its stack and state."""

    basis = Basis.RUN_SAMPLES

    def __init__(self, timeline: RunTimeline, periods: Sequence[Period]) -> None:
        super().__init__(_facts(periods, timeline.header), timeline.loop)
        self.device = device_step(periods)
        everything = timeline.within(periods)
        self.steps = max(sum(period.steps - period.long_steps for period in periods), 1)
        self.samples = [
            replace(sample, us=sample.us / self.steps)
            for key, sample in everything.items()
            if timeline.part.get(key) == TRAINING and key[1] == Kind.ORDINARY_STEP
        ]
        self.step_us = total_us(self.samples)
        sampled_us = total_us(s for key, s in everything.items() if key[1] <= Kind.LONG_STEP)
        count = sum(period.sample_count for period in periods)
        self.count = round(count * self.step_us * self.steps / (sampled_us or 1))
        self.workers = [s for key, s in everything.items() if key[1] == Kind.WORKER]
        # The workers were sampled for only a part of the time, and stand for all of it.
        workers_us = (
            sum(each.num_workers for each in self.stored.loaders) * self.plain_period.end_ns / 1000
        )
        scale = workers_us / (total_us(self.workers) or 1)
        for sample in self.workers:
            sample.us *= scale
        self._pair_with([s for key, s in everything.items() if key[1] == Kind.GIL_HOLDER])
        self._mark_waits_for_requests()
        mark_compute_outside_modules(self)

    def _pair_with(self, holders: list[Sample]) -> None:
        """The rules join a wait for the GIL with its holder by their time."""
        waits = self.doing(Activity.WAITING_FOR_GIL)
        if waits and holders:
            self.samples = [s for s in self.samples if s.activity is not Activity.WAITING_FOR_GIL]
            for number, holder in enumerate(holders, 1):
                holder.time_ns, holder.us = number, holder.us / self.steps
                self.samples.append(replace(waits[0], time_ns=number, us=holder.us))
            self.other_threads = {"that holds it": holders}


def _facts(periods: Sequence[Period], header: Header) -> Samples:
    used = [period.cpu for period in periods if period.cpu]
    process, *rest = (
        None if None in (each := [getattr(cpu, name) for cpu in used]) else sum(each)
        for name in (field.name for field in fields(CpuUse))
    )
    length_ns = max(int(1e9 * sum(period.end - period.start for period in periods)), 1)
    workers = max((period.workers for period in periods), default=0)
    return Samples(
        version=stored.VERSION,
        job=Process(0),
        loop=header.loop,
        periods=[stored.Period(False, 0, length_ns, 0, None, CpuUse(process or 0, *rest))],
        collections_ns=[],
        workers=[],
        loaders=[Loader("", workers, None, True, False)] * bool(workers),
        settings=header.settings or _UNKNOWN_SETTINGS,
    )
