"""A device that is throttled, has errors or is shared, and an allocator that has to retry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from msgspec.structs import replace

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import UNKNOWN
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.digest import device_step
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding, Urgency
from stepscope.analysis.rules.rule import Rule, of_all_ranks
from stepscope.store import run_log
from stepscope.store.run_log import DeviceHealth
from stepscope.util.wording import clock, counted

# Which rank's device runs at a lower clock than it should, since when, and why.


_RECENT, _FEWEST = 5, 2
_NPU_AT_REST_MHZ, _BUSY_PERCENT = 800, 50
_HOW = {
    run_log.THERMAL: "thermally throttled",
    run_log.POWER_BRAKE: "throttled by its power brake",
    run_log.HARDWARE_SLOWDOWN: "throttled by a hardware slowdown",
    run_log.POWER_CAP: "throttled by its power cap",
}
_FAULTS = run_log.THERMAL | run_log.POWER_BRAKE | run_log.HARDWARE_SLOWDOWN


@dataclass
class Throttling:
    timeline: RunTimeline
    # From the first one with a lowered clock on.
    readings: list[DeviceHealth]
    usual_mhz: float
    usual_is: str

    @property
    def clock_mhz(self) -> float:
        return _clock(self.readings[-_RECENT:])

    @property
    def reasons(self) -> int:
        return _reasons(self.readings[-_RECENT:])

    def was_higher_before(self, moment: float) -> bool:
        earlier = [each for each in _at_work(self.timeline) if each.time < moment][-_RECENT:]
        return bool(earlier) and self.clock_mhz < thresholds.LOWERED_CLOCK * _clock(earlier)

    @property
    def summary(self) -> str:
        how = next((words for bits, words in _HOW.items() if self.reasons & bits), "at a low clock")
        first = self.readings[0]
        return (
            f"{first.name} on {self.timeline.header.host} has been {how} since {clock(first.time)}"
        )

    @property
    def evidence(self) -> str:
        last = self.readings[-1]
        power = f"{last.watts} W" + (f" of {last.most_watts}" if last.most_watts else "")
        state = [f"{last.celsius} °C"] if last.celsius else []
        if last.watts:
            state.append(power)
        return (
            f"The device of rank {self.timeline.header.rank} runs at {self.clock_mhz:.0f} MHz, "
            f"against {self.usual_mhz:.0f} {self.usual_is}"
            + (f"; it is at {' and '.join(state)}" if state else "")
            + "."
        )


def readings_of(timeline: RunTimeline) -> list[DeviceHealth]:
    return [period.health for period in timeline.periods if period.health]


def find_throttling(timelines: Sequence[RunTimeline]) -> Iterator[Throttling]:
    """Finds the ranks whose device runs at a lower clock than it should.

    A power cap counts only if it is lower than the peers', since the busiest device meets it.
    """
    working = {timeline: _at_work(timeline) for timeline in timelines}
    for timeline, own in working.items():
        if len(recent := own[-_RECENT:]) < _FEWEST:
            continue
        peers = [_clock(its[-_RECENT:]) for t, its in working.items() if its and t is not timeline]
        usual, reasons = {"on its peers": median(peers)} if peers else {}, _reasons(recent)
        if reasons & _FAULTS or not reasons & run_log.POWER_CAP:
            usual["earlier"] = _clock(own[:_RECENT])
        elif not _has_a_lower_limit(recent[-1], [its[-1] for its in working.values() if its]):
            continue
        if reasons & _FAULTS:
            usual["at most"] = recent[-1].most_mhz or 0
        for what, mhz in usual.items():
            if _clock(recent) < thresholds.LOWERED_CLOCK * mhz:
                yield Throttling(timeline, _since(own, thresholds.LOWERED_CLOCK * mhz), mhz, what)
                break


def _at_work(timeline: RunTimeline) -> list[DeviceHealth]:
    # A device with nothing to do lowers its clock by itself.
    found = (period.health for period in timeline.periods if period.ordinary_steps)
    return [health for health in found if health and health.clock_mhz and not _idles(health)]


def _idles(health: DeviceHealth) -> bool:
    # An NPU gives no reason, but rests at a clock of its own.
    if health.reasons is not None:
        return bool(health.reasons & run_log.IDLE)
    return health.clock_mhz == _NPU_AT_REST_MHZ and (health.utilisation or 0) < _BUSY_PERCENT


def _has_a_lower_limit(own: DeviceHealth, of_all: list[DeviceHealth]) -> bool:
    highest = max(each.most_watts or 0 for each in of_all)
    return own.most_watts is not None and own.most_watts < highest


def _since(readings: list[DeviceHealth], below_mhz: float) -> list[DeviceHealth]:
    # A throttled clock swings, so two higher readings in a row are needed to end an episode.
    episode = list(
        takewhile(
            lambda n: (
                min(each.clock_mhz or 0 for each in readings[max(n - 2, 0) : n + 1]) < below_mhz
            ),
            reversed(range(len(readings))),
        )
    )
    return readings[min(episode, default=len(readings) - 1) :]


def _clock(readings: list[DeviceHealth]) -> float:
    return median(each.clock_mhz or 0 for each in readings)


def _reasons(readings: list[DeviceHealth]) -> int:
    """Gives those that at least half of the readings have."""
    return sum(
        bits
        for bits in _HOW
        if 2 * sum(bool((each.reasons or 0) & bits) for each in readings) >= len(readings)
    )


_ANOTHER_NODE = "Until that is mended, run the job without that node."
_MINOR, _MAJOR = 1, 2
_LAST_PERIODS, _RETRIES = 10, "allocator_retries"
# In a step: retries, and the share for which the device may idle.
_MANY_RETRIES, _MUCH_IDLING = 0.1, 0.1


class DeviceHealthRule(Rule):
    kinds = ("device_throttled", "device_error", _RETRIES)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        found = list(find_throttling(evidence.timelines))
        if worst := min(found, key=lambda each: each.clock_mhz / each.usual_mhz, default=None):
            yield from _by_its_clock(worst, [each.timeline.header.rank for each in found])
        for timeline in evidence.timelines:
            yield from _errors(timeline)
        yield from of_all_ranks((f for t in evidence.timelines for f in _retries(t)), evidence)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """Adds the device's health to a finding.

        A slow rank, or a slowdown, that no code of the job's explains may be the device's.
        """
        if finding.kind not in ("straggler", "slowdown") or finding.basis is Basis.PAST:
            return finding
        theirs = [each for each in evidence.timelines if each.header.rank in finding.ranks]
        for found in find_throttling(evidence.timelines):
            if finding.kind == "straggler" and found.timeline not in theirs:
                continue
            if finding.where or (finding.kind == "slowdown" and not _came_with_it(found, evidence)):
                return finding.with_more(f"Also, {found.summary}.")
            return replace(
                finding,
                kind="device_throttled",
                summary=found.summary,
                evidence=f"{found.evidence} {finding.summary}. {finding.evidence}",
                remedy=_remedy(found),
                ranks=[found.timeline.header.rank],
            )
        if (shared := next(filter(None, map(_tenants, theirs)), None)) and not finding.where:
            remedy = "Find them with nvidia-smi or npu-smi info, and give the job the device alone."
            return finding.with_more(shared, remedy, because="its device is shared")
        return finding

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        said = " ".join(f"{finding.summary} {finding.evidence}" for finding in findings)
        for found in find_throttling(evidence.timelines):
            if found.summary not in said:
                yield f"{found.summary}. {found.evidence}"
        yield from (s for s in map(_tenants, evidence.timelines) if s and s not in said)
        for timeline in evidence.timelines:
            if (codes := _new_codes(timeline)) and codes not in said:
                yield (
                    f"{readings_of(timeline)[-1].name} on {timeline.header.host} reports the error "
                    f"code {codes}. Its driver has raised no new major alarm."
                )
        retries = (sum(p.counts.get(_RETRIES, 0) for p in t.periods) for t in evidence.timelines)
        if (most := max(retries, default=0)) and all(f.kind != _RETRIES for f in findings):
            yield (
                f"The allocator has emptied its cache {counted(most, 'time')}: memory is "
                "nearly full."
            )
        for why in dict.fromkeys(filter(None, (t.header.no_health for t in evidence.timelines))):
            yield f"The device's clock and errors are not known: {why.rstrip('.')}."


def _came_with_it(found: Throttling, evidence: Evidence) -> bool:
    """Tells whether the clock was still high before the run's last change of pace."""
    assert evidence.run is not None
    change = evidence.run.summary.changes[-1]
    return change.work in (None, "same") and found.was_higher_before(change.time)


def _by_its_clock(found: Throttling, ranks: list[int]) -> Iterator[Finding]:
    # Only the time for which the device surely works can be gained.
    since = found.readings[0].time
    device = device_step(period for period in found.timeline.periods if period.end > since)
    if device is not None:
        lost_us = (device.step_us - device.most_idle_us()) * (1 - found.clock_mhz / found.usual_mhz)
        if lost_us > device.step_us / 20:
            yield Finding(
                kind="device_throttled",
                summary=found.summary,
                evidence=f"{found.evidence} The saving takes all its kernels to follow the clock.",
                remedy=_remedy(found),
                share=round(lost_us / device.step_us, 4),
                ranks=ranks,
                saving_us=round(lost_us, 1),
                basis=Basis.STEPS,
                part_of=("straggler", *COMPUTE),
            )


def _remedy(found: Throttling) -> str:
    if found.reasons & run_log.THERMAL:
        return f"Have its cooling checked. {_ANOTHER_NODE}"
    if found.reasons & run_log.POWER_CAP:
        return "Give it the power limit of its peers: see nvidia-smi -q -d POWER."
    return f"Have its power supply, its cooling and any set clocks checked. {_ANOTHER_NODE}"


def _errors(timeline: RunTimeline) -> Iterator[Finding]:
    """Errors from before the job are not its news, and most of Ascend's codes need no action."""
    if not (readings := readings_of(timeline)):
        return
    first, last = readings[0], readings[-1]
    known, tolerated = first.memory_errors or 0, max(first.alarm or 0, _MINOR)
    new = [r for r in readings if (r.memory_errors or 0) > known or (r.alarm or 0) > tolerated]
    count, alarm = max((last.memory_errors or 0) - known, 0), last.alarm or 0
    if count or alarm > tolerated:
        codes = _new_codes(timeline)
        what = f"a {'major' if alarm == _MAJOR else 'critical'} alarm"
        what += f", with the error code {codes}" if codes else ""
        weights = ", and distrust the weights since then" if count or alarm > _MAJOR else ""
        what = counted(count, "uncorrected memory error") if count else what
        yield Finding(
            kind="device_error",
            summary=f"{last.name} on {timeline.header.host} reports {what}",
            evidence=f"Rank {timeline.header.rank} uses it. That began at {clock(new[0].time)}.",
            remedy=f"Have the device checked{weights}. {_ANOTHER_NODE}",
            ranks=[timeline.header.rank],
            share_of=None,
            basis=Basis.MEMORY,
            urgency=Urgency.WILL_STOP_THE_JOB,
        )


def _new_codes(timeline: RunTimeline) -> str:
    if not (readings := readings_of(timeline)):
        return ""
    known = readings[0].error_codes
    return ", ".join(f"{code:#x}" for code in readings[-1].error_codes if code not in known)


def _tenants(timeline: RunTimeline) -> str | None:
    recent = readings_of(timeline)[-2:]
    if not recent or not all(each.tenants for each in recent):
        return None
    last = recent[-1]
    return (
        f"{last.name} on {timeline.header.host} is also used by "
        f"{counted(last.tenants or 0, 'other process')}."
    )


def _retries(timeline: RunTimeline) -> Iterator[Finding]:
    periods = timeline.periods[-_LAST_PERIODS:]
    count = sum(period.counts.get(_RETRIES, 0) for period in periods)
    each_step, device = count / max(sum(p.steps for p in periods), 1), device_step(periods)
    if device is None or each_step < _MANY_RETRIES:
        return
    if (idle_us := device.most_idle_us()) > _MUCH_IDLING * device.step_us:
        yield Finding(
            kind=_RETRIES,
            summary="The device's memory is so full that the allocator keeps emptying its cache",
            evidence=f"it does so {counted(each_step, 'time', '.2g')} a step, and each time "
            "waits for the "
            f"device, which idles for up to {ITS_TIME} a step",
            remedy="Launch with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (on Ascend, "
            "PYTORCH_NPU_ALLOC_CONF), or use a little less memory.",
            share=idle_us / device.step_us,
            ranks=[timeline.header.rank],
            basis=Basis.RUN_SAMPLES,
            part_of=(UNKNOWN, IDLE),
        )
