"""Whether the memory in use keeps growing through a run, and how fast."""

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.model.spans import Array
from stepscope.util.wording import size

COPIED = "copied_pages"
NAMES = {
    "host": "Host memory",
    "device": "Device memory",
    "workers": "The workers' memory",
    COPIED: "The workers' private memory",
}
FEWEST_READINGS = 4
# With few readings, only much growth counts.
_LEAST_BYTES, _LEAST_WHEN_BRIEF, _BRIEF = 12 << 20, 40 << 20, 8


@dataclass
class Series:
    rank: int
    holder: str
    step: Array
    time: Array
    used: Array
    free: int | None
    # The most that it can yet grow, where that is bounded.
    to_come: int | None = None

    @property
    def trend(self) -> str:
        left = "" if self.free is None else f", with {size(self.free)} left"
        return (
            f"{NAMES[self.holder]} went from {size(self.used[0])} to {size(self.used[-1])}{left}."
        )


@dataclass
class Leak:
    series: Series
    since: int
    rise: float
    per_step: float
    per_s: float
    has_levelled_off: bool = False

    @property
    def left_s(self) -> float | None:
        return None if self.series.free is None else self.series.free / self.per_s


def leak_in(series: Series, least: int | None = None, fewest: int = FEWEST_READINGS) -> Leak | None:
    """Finds memory that rises up to the end, since the warm-up or through the run's last half.

    What is counted exactly has a `least` rise of its own, and in a short run needs no warm-up.
    """
    changes = np.diff(series.used)
    falls = -changes[changes < 0]
    # Memory that often falls is noisy, and its floor then rises by chance.
    noise = 3 * np.median(falls) if 3 * len(falls) > len(changes) else 0
    for share in (0.15, 0.5):
        first = int(np.searchsorted(series.step, series.step[0] + share * np.ptp(series.step)))
        first = 0 if least and len(series.step) == fewest else max(first, 1)
        if (count := len(series.step) - first) < fewest:
            continue
        # The floor from each moment on, which a saw tooth and a passing peak do not raise.
        floor = np.minimum.accumulate(series.used[first:][::-1])[::-1]
        step, time = series.step[first:], series.time[first:]
        rise = floor[-1] - floor[0]
        parts = np.diff(np.interp(np.linspace(step[0], step[-1], 5), step, floor)) / (rise or 1)
        tail = floor[-1] - np.interp(step[-1] - np.ptp(step) / 6, step, floor)
        is_steady = parts.min() > 0.1 and parts[-1] > parts[0] / 2 and tail > rise / 20
        enough = least or (_LEAST_WHEN_BRIEF if count < _BRIEF else _LEAST_BYTES)
        if is_steady and rise >= max(enough, noise):
            per_step, per_s = rise / np.ptp(step), rise / max(np.ptp(time), 1e-3)
            return Leak(series, first, float(rise), float(per_step), float(per_s))
    return None
