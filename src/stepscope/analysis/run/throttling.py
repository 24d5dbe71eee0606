"""Which rank's device runs at a lower clock than it should, since when, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from stepscope.analysis import thresholds
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.base.units import clock
from stepscope.store import conditions
from stepscope.store.conditions import DeviceHealth

_RECENT, _FEWEST = 5, 2
_NPU_AT_REST_MHZ, _BUSY_PERCENT = 800, 50
_HOW = {
    conditions.THERMAL: "thermally throttled",
    conditions.POWER_BRAKE: "throttled by its power brake",
    conditions.HARDWARE_SLOWDOWN: "throttled by a hardware slowdown",
    conditions.POWER_CAP: "throttled by its power cap",
}
_FAULTS = conditions.THERMAL | conditions.POWER_BRAKE | conditions.HARDWARE_SLOWDOWN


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
        power = f"{last.watts} W" + f" of {last.most_watts}" * bool(last.most_watts)
        state = [f"{last.celsius} °C"] * bool(last.celsius) + [power] * bool(last.watts)
        return (
            f"The device of rank {self.timeline.header.rank} runs at {self.clock_mhz:.0f} MHz, "
            f"against {self.usual_mhz:.0f} {self.usual_is}"
            + f"; it is at {' and '.join(state)}" * bool(state)
            + "."
        )


def readings_of(timeline: RunTimeline) -> list[DeviceHealth]:
    return [period.health for period in timeline.periods if period.health]


def of_ranks(timelines: Sequence[RunTimeline]) -> Iterator[Throttling]:
    """A power cap counts only if it is lower than the peers', since the busiest device meets it."""
    working = {timeline: _at_work(timeline) for timeline in timelines}
    for timeline, own in working.items():
        if len(recent := own[-_RECENT:]) < _FEWEST:
            continue
        peers = [_clock(its[-_RECENT:]) for t, its in working.items() if its and t is not timeline]
        usual, reasons = {"on its peers": median(peers)} if peers else {}, _reasons(recent)
        if reasons & _FAULTS or not reasons & conditions.POWER_CAP:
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
    """A device with nothing to do lowers its clock by itself."""
    found = (period.health for period in timeline.periods if period.ordinary_steps)
    return [health for health in found if health and health.clock_mhz and not _idles(health)]


def _idles(health: DeviceHealth) -> bool:
    """An NPU gives no reason, but rests at a clock of its own."""
    if health.reasons is not None:
        return bool(health.reasons & conditions.IDLE)
    return health.clock_mhz == _NPU_AT_REST_MHZ and (health.utilisation or 0) < _BUSY_PERCENT


def _has_a_lower_limit(own: DeviceHealth, of_all: list[DeviceHealth]) -> bool:
    highest = max(each.most_watts or 0 for each in of_all)
    return own.most_watts is not None and own.most_watts < highest


def _since(readings: list[DeviceHealth], below_mhz: float) -> list[DeviceHealth]:
    """A throttled clock swings, so two higher readings in a row are needed to end a spell."""
    spell = list(
        takewhile(
            lambda n: (
                min(each.clock_mhz or 0 for each in readings[max(n - 2, 0) : n + 1]) < below_mhz
            ),
            reversed(range(len(readings))),
        )
    )
    return readings[min(spell, default=len(readings) - 1) :]


def _clock(readings: list[DeviceHealth]) -> float:
    return median(each.clock_mhz or 0 for each in readings)


def _reasons(readings: list[DeviceHealth]) -> int:
    """Gives those that at least half of the readings have."""
    return sum(
        bits
        for bits in _HOW
        if 2 * sum(bool((each.reasons or 0) & bits) for each in readings) >= len(readings)
    )
