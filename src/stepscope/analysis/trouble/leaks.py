"""Memory that keeps growing: how fast, how long until the limit, and which line keeps it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.model import code
from stepscope.analysis.model.spans import Array
from stepscope.analysis.run.record import Record
from stepscope.analysis.trouble import places
from stepscope.base.units import duration, size
from stepscope.errors import StepscopeError
from stepscope.store import trouble
from stepscope.store.files import read_document
from stepscope.store.trouble import Holder, Holders

_NAMES = {"host": "Host memory", "device": "Device memory", "workers": "The workers' memory"}
_FEWEST_READINGS = 4
# With few readings, only much growth counts.
_LEAST_BYTES, _LEAST_WHEN_BRIEF, _BRIEF = 12 << 20, 40 << 20, 8
# With no trend on record, a container counts from this size on, or if it keeps this many graphs.
_LARGE_BYTES, _MANY = 40 << 20, 50
_REMEDIES = {
    "graphs": "Keep .item() or .detach() of it: each tensor keeps its whole graph alive.",
    "tensors": "Keep a number or a running sum instead, or bound the container.",
    "objects": "Bound the container, or clear it now and then.",
}


@dataclass
class Series:
    rank: int
    holder: str
    step: Array
    time: Array
    used: Array
    free: int | None


@dataclass
class Leak:
    series: Series
    since: int
    bytes_per_step: float
    bytes_per_s: float

    @property
    def left_s(self) -> float | None:
        return None if self.series.free is None else self.series.free / self.bytes_per_s


def series_of(record: Record) -> Iterator[Series]:
    for timeline in record.timelines:
        for holder in _NAMES:
            periods = [p for p in timeline.periods if p.steps and p.memory.get(holder)]
            if periods:
                rows = [
                    (p.first_step + p.steps / 2, (p.start + p.end) / 2, p.memory[holder])
                    for p in periods
                ]
                free = periods[-1].memory.get("device_free" if holder == "device" else "host_free")
                step, time, used = np.array(rows).T
                yield Series(timeline.header.rank, holder, step, time, used, free)
    sampled = {timeline.header.rank for timeline in record.timelines}
    for rank in record.history.ranks if record.history else ():
        for column, holder in enumerate(("host", "device"), 1):
            readings = [(each[0], each[column]) for each in rank.memory if each[column]]
            if readings and rank.rank not in sampled:
                (step, used), table = np.array(readings, float).T, record.tables[rank.rank]
                time = np.asarray(np.interp(step, table.step, table.ended))
                yield Series(rank.rank, holder, step, time, used, None)


def leak_in(series: Series) -> Leak | None:
    """It rises all through the run since its warm-up, or through its last half, up to the end."""
    for share in (0.15, 0.5):
        first = int(np.searchsorted(series.step, series.step[0] + share * np.ptp(series.step)))
        first = max(first, 1)
        if (count := len(series.step) - first) < _FEWEST_READINGS:
            continue
        # The floor from each moment on, which a saw tooth and a passing peak do not raise.
        floor = np.minimum.accumulate(series.used[first:][::-1])[::-1]
        step, time = series.step[first:], series.time[first:]
        rise = floor[-1] - floor[0]
        parts = np.diff(np.interp(np.linspace(step[0], step[-1], 5), step, floor)) / (rise or 1)
        tail = floor[-1] - np.interp(step[-1] - np.ptp(step) / 6, step, floor)
        is_steady = parts.min() > 0.1 and parts[-1] > parts[0] / 2 and tail > rise / 20
        if is_steady and rise >= (_LEAST_WHEN_BRIEF if count < _BRIEF else _LEAST_BYTES):
            return Leak(
                series, first, float(rise / np.ptp(step)), float(rise / max(np.ptp(time), 1e-3))
            )
    return None


def trend(series: Series) -> str:
    used = series.used
    left = "" if series.free is None else f", with {size(series.free)} left"
    return f"{_NAMES[series.holder]} went from {size(used[0])} to {size(used[-1])}{left}."


def holders_in(captures: Sequence[Path], rank: int) -> Holders | None:
    """From the last capture that has looked."""
    for folder in reversed(captures):
        with suppress(OSError, StepscopeError):
            path = folder / f"rank{rank}{trouble.HOLDERS_SUFFIX}"
            return read_document(path, trouble.VERSION, Holders)
    return None


def about_leaks(
    record: Record | None, captures: Sequence[Path], ranks: Sequence[int]
) -> list[tuple[Finding, bool]]:
    """Each with whether it may soon end the job."""
    everything = [] if record is None else list(series_of(record))
    leaks = list(filter(None, map(leak_in, everything)))
    found = []
    for holder in _NAMES:
        if same := [leak for leak in leaks if leak.series.holder == holder]:
            worst = max(same, key=lambda leak: leak.bytes_per_step)
            finding = _about_leak(worst, holders_in(captures, worst.series.rank))
            finding.ranks = [leak.series.rank for leak in same]
            run_s = float(np.ptp(worst.series.time))
            found.append((finding, (worst.left_s or 0) < max(7 * 86_400, 3 * run_s)))
    if not found and all(len(series.step) <= 2 * _FEWEST_READINGS for series in everything):
        found = [(f, True) for rank in ranks for f in _by_a_capture_alone(captures, rank)][:1]
    return found


def _likeliest(holders: Holders | None, leak: Leak) -> Holder | None:
    """One that keeps graphs, or whose growth is a fair part of what is seen."""
    in_worker = leak.series.holder == "workers"
    for each in holders.holders if holders else ():
        per_step = each.added * each.bytes_each / (holders.steps if holders else 1)
        explains = each.holds == "graphs" or per_step > leak.bytes_per_step / 200
        if each.in_worker == in_worker and (explains or (not each.bytes_each and each.added)):
            return each
    return None


def _about_leak(leak: Leak, holders: Holders | None) -> Finding:
    series, holder = leak.series, _likeliest(holders, leak)
    evidence = (
        f"On rank {series.rank}, it went from {size(series.used[leak.since])} at step "
        f"{series.step[leak.since]:.0f} to {size(series.used[-1])} at step {series.step[-1]:.0f}, "
        "and has not levelled off."
    )
    if leak.left_s is not None:
        evidence += (
            f" At that rate, the {size(series.free)} that are left last {duration(leak.left_s)}."
        )
    remedy = "A capture finds the line that keeps it: stepscope capture DIR --steps 10."
    if holders is not None:
        remedy = (
            "A capture found no container of yours that grows. Suspect a library's cache, native "
            "code, or fragments of the heap."
        )
    return _finding(
        f"{_NAMES[series.holder]} grows by {size(leak.bytes_per_step)} a step",
        evidence,
        remedy,
        holder,
    )


def _by_a_capture_alone(captures: Sequence[Path], rank: int) -> Iterator[Finding]:
    holders = holders_in(captures, rank)
    for each in holders.holders if holders else ():
        if each.count * each.bytes_each > _LARGE_BYTES or (
            each.holds == "graphs" and each.count > _MANY
        ):
            evidence = "The run is too short to show whether that levels off."
            finding = _finding("Memory piles up", evidence, "", each)
            finding.ranks = [rank]
            yield finding


def _finding(summary: str, evidence: str, remedy: str, holder: Holder | None) -> Finding:
    where = [] if holder is None else list(map(code.place, places.with_modules(holder.lines)))
    if holder is not None:
        summary += f", kept in {holder.name}" + (f" by {where[0]}" if where else "")
        what = {"graphs": "tensors with their graphs"}.get(holder.holds, holder.holds)
        evidence += (
            f" During a capture, {holder.name} grew to {holder.count:,} entries; it holds {what}."
        )
        remedy = _REMEDIES[holder.holds]
    return Finding("memory_leak", summary, evidence, remedy, 1, [], where, share_of=None)
