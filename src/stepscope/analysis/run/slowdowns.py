"""Traces each change of the step time to the row and the rank whose time changed with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal, NamedTuple

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.ledger.accounts import Account, Accounts
from stepscope.analysis.ledger.shares import HostStep
from stepscope.analysis.ledger.step import only_waits
from stepscope.analysis.metrics import owners, workers
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.digest import DeviceStep, device_step
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.run.changes import StepTimeChange, WorkChange, counted_work, stands_out
from stepscope.classify import Activity
from stepscope.store.step_sources import DEVICE_PHASES

# What a change of the step time did on the device: more work, or the same work taking longer.


Cause = Literal["host", "device_work", "device_speed", "communication"]
_BEFORE_BACKWARD = ("other", "data", "forward")
_MOSTLY_BUSY = 0.7


class DeviceChange(NamedTuple):
    rank: int
    quick: DeviceStep
    slow: DeviceStep
    # The ranks whose own phases grew. The others only wait for them, in backward.
    ranks: list[int]

    def more_us(self, *phases: str) -> float:
        return self.slow.us(*phases) - self.quick.us(*phases)

    @property
    def more_idle_us(self) -> float:
        return self.slow.most_idle_us() - self.quick.most_idle_us()

    @property
    def phase(self) -> str:
        return max(DEVICE_PHASES, key=self.more_us)

    def grew_with_the_step(self, *phases: str) -> bool:
        """Tells whether they grew by at least half as large a share as the whole step did."""
        whole = self.more_us(*DEVICE_PHASES) / self.quick.step_us
        return self.more_us(*phases) > whole / 2 * self.quick.us(*phases) > 0

    @property
    def both_passes_grew(self) -> bool:
        """Tells whether forward and backward both take longer on the device.

        A backward pass that the host holds back says nothing of the device.
        """
        is_busy = self.slow.busy_us["backward"] > _MOSTLY_BUSY * self.slow.us("backward")
        grew = self.grew_with_the_step("backward") and self.grew_with_the_step(*_BEFORE_BACKWARD)
        return is_busy and grew

    def cause(self, *, has_several_ranks: bool) -> Cause | None:
        """Gives None where the device may also have idled for that time."""
        if self.both_passes_grew:
            # The update's work does not depend on the batch.
            return "device_speed" if self.grew_with_the_step("optimizer") else "device_work"
        if self.more_idle_us > self.more_us(*DEVICE_PHASES) / 2:
            return None
        return "communication" if self.phase == "backward" and has_several_ranks else "device_work"


def device_changes(steps: Mapping[int, Sequence[DeviceStep | None]]) -> DeviceChange | None:
    """Takes each rank's quick and slow steps, and picks the rank whose own phases grew most."""
    changes = [
        DeviceChange(rank, quick, slow, [])
        for rank, (quick, slow) in steps.items()
        if quick and slow
    ]
    own_us = {each.rank: each.more_us(*_BEFORE_BACKWARD, "optimizer") for each in changes}
    if (most := max(changes, key=lambda each: own_us[each.rank], default=None)) is None:
        return None
    stands_out = own_us[most.rank] > most.more_us(*DEVICE_PHASES) / 8
    ranks = [rank for rank, us in own_us.items() if not stands_out or us > own_us[most.rank] / 2]
    return most._replace(ranks=ranks)


Steps = tuple[float, float]


@dataclass
class Growth:
    """One account on one rank, in the quick steps and in the slow ones."""

    account: Account
    rank: int
    owner: Owner
    before_us: float
    after_us: float
    # Its share of a step rose by more than a slower machine, or chance, could have made it.
    stands_out: bool

    @property
    def us(self) -> float:
        return self.after_us - self.before_us

    @property
    def activity(self) -> Activity:
        return self.owner.samples[0].activity

    @property
    def name(self) -> str:
        is_placed = self.account.is_a_cost or self.activity is Activity.MODEL
        return self.owner.name if is_placed else self.account.name


@dataclass
class TracedChange:
    change: StepTimeChange
    ranks: list[int]
    grown: Growth | None = None
    # The training thread waits for a core for most of the difference.
    lost_its_core: bool = False
    # It waits for one for longer than before, so all that it waits for is slowed as well.
    has_new_load: bool = False
    on_the_device: DeviceChange | None = None
    # Where the host's added time lies, if it may only wait for a device there.
    waits_in: Growth | None = None
    work: WorkChange | None = None

    @property
    def is_the_machines(self) -> bool:
        """Tells whether the same job on a slower or busier machine could have done this."""
        change, grown = self.change, self.grown
        factor = max(change.after_us, change.before_us) / min(change.after_us, change.before_us)
        # Load slows what the thread waits for too, but not without bound.
        is_the_loads = self.has_new_load and factor < thresholds.LARGEST_SWING**2
        if grown and grown.stands_out and (grown.account.owner or not is_the_loads):
            return False
        if change.cause not in (None, "host") or change.work not in (None, "same"):
            return False
        if self.lost_its_core or is_the_loads:
            return True
        return change.in_every_phase and factor < thresholds.LARGEST_SWING


def trace(
    changes: Sequence[StepTimeChange],
    timelines: Sequence[RunTimeline],
    accounts: Accounts | None,
    ranks: list[int],
) -> Iterator[TracedChange]:
    """Traces each change of the step time to its row and rank, and fills in its place."""
    hosts = (
        {rank: HostStep(accounts, rank) for rank in accounts.profiles}
        if accounts and changes
        else {}
    )
    starts = [0, *(change.gradual_until_step or change.step for change in changes)]
    for change, start, middle in zip(changes, starts, starts[1:], strict=False):
        order = 1 if change.after_us > change.before_us else -1
        paces: list[Steps] = [(start, change.step), (middle, change.until_step or inf)]
        traced = TracedChange(change, ranks)
        if accounts is not None:
            _judge(traced, timelines, hosts, paces[::order])
        for each in [t for t in timelines if change.rank in (t.header.rank, None)][:1]:
            earlier, end = counted_work(each.log, start, change.step), change.until_step or inf
            # Within a drift, any later count will do.
            later = counted_work(each.log, middle, end) or counted_work(each.log, change.step, end)
            if earlier and later:
                _add_the_work(traced, WorkChange(*[earlier, later][::order]))
        yield traced


def _judge(
    traced: TracedChange,
    timelines: Sequence[RunTimeline],
    hosts: dict[int, HostStep],
    paces: list[Steps],
) -> None:
    change, grown, lost_us = traced.change, list[Growth](), {}
    quick_us, slow_us = sorted((change.before_us, change.after_us))
    tries = sum(len(host.accounts) for host in hosts.values())
    for timeline in timelines:
        host, (quick, slow) = hosts[timeline.header.rank], (timeline.within(*p) for p in paces)
        grown += _growth(host, quick, slow, (quick_us, slow_us), tries)
        # On a busy machine more work brings more waiting with it, and that part is the work's.
        before, after = host.no_core(quick), host.no_core(slow)
        lost_us[host.profile.rank] = (
            slow_us * host.ready(slow) * (1 - (1 - after) / (1 - before or 1))
        )
        traced.has_new_load |= after - before > thresholds.NEW_LOAD
    grown = [each for each in grown if each.us > thresholds.CAUSE * (slow_us - quick_us)]
    if any(each.on_a_device for each in timelines):
        grown = _on_a_device(traced, grown, timelines, paces)
    if traced.on_the_device is None or change.cause is None:
        traced.lost_its_core = max(lost_us.values()) > (slow_us - quick_us) / 2
    if traced.lost_its_core and not any(each.stands_out and each.account.owner for each in grown):
        change.cause = "host" if traced.on_the_device else change.cause
    elif grown:
        # The other ranks grow in their wait for the one that is at fault.
        working = [each for each in grown if each.account.kind != "communication"]
        traced.grown = largest = max(working or grown, key=lambda each: (each.stands_out, each.us))
        change.rank, change.phase, change.where = (
            largest.rank,
            largest.account.phase,
            largest.owner.where,
        )
        alike = [each.rank for each in working if each.account is largest.account]
        traced.ranks, traced.lost_its_core = (
            alike if 0 < len(alike) < len(hosts) else traced.ranks,
            False,
        )


def _growth(
    host: HostStep, quick: list[int], slow: list[int], steps_us: tuple[float, float], tries: int
) -> Iterator[Growth]:
    for account in host.accounts if host.count(quick) and host.count(slow) else ():
        shift = host.shift(account, quick, slow, tries)
        before_us, after_us = shift.before * steps_us[0], shift.after * steps_us[1]
        if after_us > before_us:
            owner = _owner_of_the_growth(account, host.profile, quick, slow)
            is_apart = shift.is_real and stands_out(shift.before, shift.after)
            yield Growth(account, host.profile.rank, owner, before_us, after_us, is_apart)


def _owner_of_the_growth(
    account: Account, profile: Profile, quick: list[int], slow: list[int]
) -> Owner:
    if account.owner is not None:
        return account.owner
    steps = [max(sum(profile.blocks[n].steps for n in blocks), 1) for blocks in (quick, slow)]
    samples = []
    for sample in account.by_rank[profile.rank]:
        old, new = sample.share_within(quick), sample.share_within(slow)
        if (more := new / steps[1] - old / steps[0]) > 0:
            samples.append(replace(sample, us=more * sample.us))
    samples = samples or account.by_rank[profile.rank]
    if samples[0].activity is Activity.LOADER:
        return workers.maker_of_batches(samples, profile)
    find = owners.innermost_owners if samples[0].activity in classify.COMPUTE else owners.owners
    return find(samples, profile)[0]


def _on_a_device(
    traced: TracedChange, grown: list[Growth], timelines: Sequence[RunTimeline], paces: list[Steps]
) -> list[Growth]:
    # A line is at fault only if it does more than wait, and the device may idle for longer.
    change = traced.change
    steps = {t.header.rank: [device_step(t.periods_of(*pace)) for pace in paces] for t in timelines}
    device, by_us = device_changes(steps), abs(change.after_us - change.before_us)
    grown = [each for each in grown if device is None or each.rank in device.ranks]
    working = [each for each in grown if not only_waits(each.owner.samples)]
    if working and (device is None or device.more_idle_us > by_us / 2):
        change.cause = None if device is None else "host"
        return working
    traced.on_the_device = device
    traced.waits_in = next((each for each in grown if each not in working), None)
    if device is not None:
        change.rank, change.phase = device.rank, device.phase.replace("data", "data_loading")
        traced.ranks = device.ranks if len(device.ranks) < len(timelines) else traced.ranks
        change.cause = device.cause(has_several_ranks=len(timelines) > 1)
    return []


def _add_the_work(traced: TracedChange, found: WorkChange) -> None:
    # On a device, the graph settles what its phases alone leave in doubt.
    change, device = traced.change, traced.on_the_device
    traced.work, change.work = found, found.verdict
    if device is not None and device.both_passes_grew and change.work is not None:
        change.cause = "device_speed" if change.work == "same" else "device_work"
