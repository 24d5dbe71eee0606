"""Memory and other resources that keep growing: how fast, until when, and who holds them."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.metrics.memory_growth import COPIED, NAMES, Leak, Series, leak_in
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.rules.rule import Rule
from stepscope.store.run_log import Gauge
from stepscope.store.trouble import BYTES, ITS_PAST, NO_DESCRIPTORS, Holder, Holders
from stepscope.util.wording import duration, shortened, size

# Memory that keeps growing: how fast, how long until the limit, and which line keeps it.


_WEEK_S = 7 * 86_400
_COPIED_BYTES = 256 << 20
_WARM_UP_BYTES, _WARM_UP_S = 48 << 20, 600
# With no trend on record, a container counts from this size on, or if it keeps this many graphs.
_LARGE_BYTES, _MANY = 40 << 20, 50
# With no more readings than this, a run shows no trend.
_BRIEF = 8
_COPY_ON_WRITE = (
    "To read a Python object writes to its page. Keep the dataset's lists and dictionaries in "
    "NumPy or Arrow arrays, or in tensors."
)
_WITH_GRAPHS = ("graphs", ITS_PAST)
# Of the growth. Small tensors pin far more of the heap than they have themselves.
_LEAST_PART = {"tensors": 0.005, "objects": 0.05, BYTES: 0.05}
_ITS_ITEMS = (
    "{} keeps every item that has passed through it. Use a generator that loops over the source "
    "anew instead."
)
_REMEDIES = {
    BYTES: "Keep only its newest part, or write it out now and then.",
    ITS_PAST: "Call .detach() on it before the next step uses it, or .item() if it is a sum.",
    "graphs": "Keep .item() or .detach() of it: each tensor keeps its whole graph alive.",
    "tensors": "Keep a number or a running sum instead, or bound the container.",
    "objects": "Bound the container, or clear it now and then.",
}


class MemoryLeak(Rule):
    kinds = ("memory_leak",)
    needs = ("memory", "holders")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        leaks = [leak for leak in map(leak_in, evidence.memory) if leak and _counts(leak, evidence)]
        leaks += (leak for leak in map(_copied_by_now, evidence.memory) if leak)
        if any(leak.series.holder == "workers" for leak in leaks):
            leaks = [leak for leak in leaks if leak.series.holder != COPIED]
        for holder in NAMES:
            if same := [leak for leak in leaks if leak.series.holder == holder]:
                worst = max(same, key=lambda leak: leak.per_step)
                ranks = [leak.series.rank for leak in same]
                yield _about_leak(worst, evidence.holders.get(worst.series.rank), ranks)
        if not leaks:
            yield from islice(_by_a_capture_alone(evidence), 1)


def _copied_by_now(series: Series) -> Leak | None:
    # Copying comes to an end, but what it has taken stays taken.
    rise, steps = float(series.used[-1] - series.used[0]), np.ptp(series.step)
    if series.holder != COPIED or rise < _COPIED_BYTES or not steps or leak_in(series):
        return None
    return Leak(series, 0, rise, rise / steps, rise / np.ptp(series.time), has_levelled_off=True)


def can_wait(leak: Leak) -> bool:
    series = leak.series
    if leak.has_levelled_off:
        return True
    if series.to_come is not None and series.to_come < (series.free or 0):
        return True
    return (leak.left_s or 0) >= max(_WEEK_S, 3 * float(np.ptp(series.time)))


def places_of(holder: Holder | None) -> list[classify.Place]:
    return [] if holder is None else list(map(classify.place, classify.with_modules(holder.lines)))


def _counts(leak: Leak, evidence: Evidence) -> bool:
    # In its first minutes any job's heap and caches grow a little, so a holder must be known.
    is_warming_up = leak.rise < _WARM_UP_BYTES and np.ptp(leak.series.time) < _WARM_UP_S
    holder = _likeliest(evidence.holders.get(leak.series.rank), leak)
    return not is_warming_up or (holder is not None and holder.holds != "objects")


def _likeliest(holders: Holders | None, leak: Leak) -> Holder | None:
    """Picks a holder that keeps graphs, or whose growth is a fair part of what is seen."""
    in_worker = leak.series.holder == "workers"
    for each in holders.holders if holders else ():
        per_step = each.added * each.bytes_each / (holders.steps if holders else 1)
        explains = each.holds in _WITH_GRAPHS or per_step > leak.per_step * _LEAST_PART[each.holds]
        # A batch may be larger than the last, but it does not have most of all the growth.
        explains &= each.holds != BYTES or 2 * each.count > leak.rise
        if each.in_worker == in_worker and (explains or (not each.bytes_each and each.added)):
            return each
    return None


def _about_leak(leak: Leak, holders: Holders | None, ranks: list[int]) -> Finding:
    series, holder = leak.series, _likeliest(holders, leak)
    evidence = (
        f"On rank {series.rank}, it went from {size(series.used[leak.since])} at step "
        f"{series.step[leak.since]:.0f} to {size(series.used[-1])} at step {series.step[-1]:.0f}"
        f"{'' if leak.has_levelled_off else ', and has not levelled off'}."
    )
    if leak.left_s is not None and not leak.has_levelled_off:
        evidence += (
            f" At that rate, the {size(series.free)} still free will be used up in "
            f"{duration(leak.left_s)}."
        )
    remedy = "A capture finds the line that keeps it: `stepscope capture DIR --steps 10`."
    if holders is not None:
        remedy = (
            "A capture followed your variables, and found nothing that grows by as much. So its "
            "holder is not known. If it grows only now and then, capture more --steps. What a "
            "library or native code holds takes a heap profiler, such as memray."
        )
    summary = f"{NAMES[series.holder]} grows by {size(leak.per_step)} a step"
    if leak.has_levelled_off:
        summary = f"{NAMES[series.holder]} has grown by {size(leak.rise)}"
    if series.holder == COPIED:
        summary += ", as they copy the pages that a fork has shared with them"
        evidence += f" They still share {size(series.to_come)}, so it can grow by that much."
        holder, remedy = None, _COPY_ON_WRITE
    finding = _finding(summary, evidence, remedy, holder, ranks, can_wait=can_wait(leak))
    return replace(finding, left_s=None if leak.has_levelled_off else leak.left_s)


def _by_a_capture_alone(evidence: Evidence) -> Iterator[Finding]:
    # A container counts unless the run shows that memory has fallen, or has stayed, as it grew.
    for rank, holders in evidence.holders.items():
        used = [s.used for s in evidence.memory if s.rank == rank and len(s.used) > _BRIEF]
        for each in holders.holders:
            held = each.count * each.bytes_each
            is_large = held > _LARGE_BYTES or (each.holds == "graphs" and each.count > _MANY)
            is_large |= each.holds == ITS_PAST and bool(used)
            has_risen = any(u[-1] - u[0] > max(held / 2, _LARGE_BYTES, np.ptp(u) / 2) for u in used)
            if is_large and each.holds != BYTES and (has_risen or not used):
                said = f"It holds {size(held)}. " if each.holds not in _WITH_GRAPHS else ""
                said += "The run does not yet show whether that levels off."
                yield _finding("Memory piles up", said, "", each, [rank], can_wait=False)


def _finding(
    summary: str,
    evidence: str,
    remedy: str,
    holder: Holder | None,
    ranks: list[int],
    *,
    can_wait: bool,
) -> Finding:
    where = places_of(holder)
    if holder is not None:
        inside = f"the {holder.through} in " if holder.through else ""
        summary += f", kept in {inside}{holder.name}" + (f" by {where[0]}" if where else "")
        what = {"graphs": "tensors with their graphs"}.get(holder.holds, holder.holds)
        seen = f"grew to {holder.count:,} entries; it holds {what}"
        if holder.holds == BYTES:
            seen = f"grew to {size(holder.count)}"
        elif holder.holds == ITS_PAST:
            seen = "was computed from its own earlier value, and so keeps every step's graph"
        evidence += f" During a capture, {holder.name} {seen}."
        is_an_iterator = holder.through.startswith("itertools.")
        remedy = _ITS_ITEMS.format(holder.through) if is_an_iterator else _REMEDIES[holder.holds]
    return Finding(
        kind="memory_leak",
        summary=summary,
        evidence=evidence,
        remedy=remedy,
        ranks=ranks,
        where=where,
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.CAN_WAIT if can_wait else Urgency.WILL_STOP_THE_JOB,
    )


_FEWEST_READINGS = 3
# Checkpoints are meant to pile up, so a disk counts only if it is full within this many times the
# span that was watched.
_DISK_HORIZON = 20
_NO_TASKS = r"can't start new thread|Resource temporarily unavailable|[Tt]hread creation failed"
_CLONE = (
    "A tensor from a DataLoader's worker keeps its shared memory and a descriptor. Keep a .clone() "
    "of it, or plain numbers."
)


def _count(amount: float | None) -> str:
    return f"{amount or 0:,.0f}" if (amount or 0) >= 10 else f"{amount or 0:.2g}"


class Resource(NamedTuple):
    words: str
    shown: Callable[[float | None], str]
    least: int
    # What an error says when there is no more of it.
    error: str
    remedy: str


_RESOURCES = {
    "descriptors": Resource(
        "file descriptors", _count, 100, NO_DESCRIPTORS.pattern, "Close each one, as a `with` does."
    ),
    "threads": Resource(
        "threads", _count, 50, _NO_TASKS, "Let each end, or keep one pool of them."
    ),
    "processes": Resource(
        "child processes", _count, 30, _NO_TASKS, "End each and wait for it, or keep one pool."
    ),
    "shared_memory": Resource(
        "shared memory", size, 64 << 20, r"shared memory|Bus error|/torch_\d+|\bshm\b", _CLONE
    ),
    "disk": Resource(
        "disk space",
        size,
        64 << 20,
        r"No space left on device|Disk quota exceeded|file write failed|unexpected pos \d+",
        "Delete older checkpoints as new ones are written, or save to a larger disk.",
    ),
}


class ResourceLeak(Rule):
    """What grows beside memory until it ends the job: how fast, how long it lasts, and who holds
    it.
    """

    kinds = ("resource_leak",)
    needs = ("run", "endings")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        told = set()
        for name in _RESOURCES:
            found = {each: leak for each in evidence.timelines if (leak := _leak(each, name))}
            if worst := max(found, key=lambda each: found[each].per_s, default=None):
                ranks = [each.header.rank for each in found]
                finding = _about(name, found[worst], _last(worst, name), ranks, evidence)
                if finding.remedy not in told:  # Kept batches take descriptors and memory alike.
                    told.add(finding.remedy)
                    yield finding

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        failed = evidence.endings.failed if evidence.endings and finding.kind == "crash" else []
        crash = next((e.status.crash for e in failed if e.status.rank in finding.ranks), None)
        names = [n for n, r in _RESOURCES.items() if crash and re.search(r.error, crash.message)]
        if crash is None or not names:
            return finding
        theirs = [each for each in evidence.timelines if each.header.rank in finding.ranks]
        leaks = [(n, t, leak) for n in names for t in theirs if (leak := _leak(t, n))]
        resource = _RESOURCES[name := leaks[0][0] if leaks else names[0]]
        if not leaks and "Resource temporarily unavailable" in crash.message:
            return finding  # A socket that would block says so too.
        holder, said, remedy = crash.holder, "", _without_a_leak(name)
        if leaks:
            about = _about(name, leaks[0][2], _last(leaks[0][1], name), [], evidence)
            said, remedy = f"{about.summary}.", about.remedy
        if holder is not None:
            said += f" At the end, {holder.name} had {holder.count:,} entries."
            remedy = _CLONE if holder.holds != "objects" else resource.remedy
        because = f"it ran out of {resource.words}" + _kept_in(holder)
        error = shortened(finding.summary.partition(", with ")[2], 120).rstrip(".")
        return replace(
            finding,
            summary=f"{finding.summary.partition(', with ')[0]}: {because}",
            evidence=f"{finding.evidence} {error}. {said.strip()}".strip(),
            remedy=remedy,
            where=[*places_of(holder), *finding.where][:3],
        )


def _without_a_leak(name: str) -> str:
    return {
        "descriptors": "Raise the limit with ulimit -n, or look for kept batches and files.",
        "shared_memory": "Enlarge /dev/shm (Docker's --shm-size), or use fewer workers.",
        "disk": _RESOURCES["disk"].remedy,
    }.get(name, "Raise the limit on tasks (ulimit -u, or the container's), or start fewer.")


def _last(timeline: RunTimeline, name: str) -> Gauge:
    # A holder is looked up only now and then, so the last known one stands.
    gauges = [period.gauges[name] for period in timeline.periods if name in period.gauges]
    holder = next((each.holder for each in reversed(gauges) if each.holder), "")
    frames = next((each.frames for each in reversed(gauges) if each.frames), [])
    return replace(gauges[-1], holder=holder, frames=frames)


def _leak(timeline: RunTimeline, name: str) -> Leak | None:
    periods = [period for period in timeline.periods if period.steps and name in period.gauges]
    if name == "disk" and periods:
        periods = [p for p in periods if p.gauges[name].holder == periods[-1].gauges[name].holder]
    if len(periods) < _FEWEST_READINGS:
        return None
    step, time, used = np.array(
        [(p.first_step + p.steps, p.end, p.gauges[name].used) for p in periods]
    ).T
    series = Series(timeline.header.rank, name, step, time, used, periods[-1].gauges[name].free)
    leak = leak_in(series, _RESOURCES[name].least, _FEWEST_READINGS)
    if leak is None or name != "disk":
        return leak
    # Others write to that disk too. If it is their doing, it counts only once it is nearly full.
    written = timeline.header.world_size * sum(p.counts.get("written_bytes", 0) for p in periods)
    horizon = _DISK_HORIZON if written > leak.rise / 2 else 1
    return leak if (leak.left_s or 0) < horizon * np.ptp(time) else None


def _kept_in(holder: Holder | None) -> str:
    if holder is None:
        return ""
    return f", kept in {holder.name}" + "".join(f" by {place}" for place in places_of(holder)[:1])


def _about(name: str, leak: Leak, last: Gauge, ranks: list[int], evidence: Evidence) -> Finding:
    resource, series, holder = _RESOURCES[name], leak.series, _container(name, leak, evidence)
    shown, where = resource.shown, places_of(holder) or classify.where(last.frames)
    summary = f"The job's use of {resource.words} grows by {shown(leak.per_step)} a step"
    summary += _kept_in(holder)
    said = (
        f"On rank {series.rank}, it went from {shown(series.used[leak.since])} at step "
        f"{series.step[leak.since]:.0f} to {shown(series.used[-1])} at step {series.step[-1]:.0f}."
    )
    if leak.left_s is not None:
        said += (
            f" At that rate, the {shown(series.free)} still free will be used up in "
            f"{duration(leak.left_s)}."
        )
    remedy = _CLONE if last.holder.startswith("/dev/shm/torch_") else resource.remedy
    if name == "disk":
        summary = f"The disk of {last.holder} fills up, by {shown(leak.per_step)} a step"
    elif last.holder:
        said += f" The newest are mostly {last.holder}."
    elif last.frames:
        place = classify.at(last.frames) or f" in {last.frames[-1].function}"
        summary += f", which stand{place}"
    if not where and name != "disk" and series.rank not in evidence.holders:
        said += " A capture finds the container that keeps them, if one does."
    return Finding(
        kind="resource_leak",
        summary=summary,
        evidence=said,
        remedy=remedy,
        ranks=ranks,
        where=where,
        left_s=leak.left_s,
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.CAN_WAIT if can_wait(leak) else Urgency.WILL_STOP_THE_JOB,
    )


def _container(name: str, leak: Leak, evidence: Evidence) -> Holder | None:
    """Picks the container whose growth is most like that of the resource."""
    if name == "disk" or (found := evidence.holders.get(leak.series.rank)) is None:
        return None

    def ratio(holder: Holder) -> float:
        each = holder.bytes_each if name == "shared_memory" else 1
        own = max(holder.added * each / found.steps, 1e-9)
        return max(own / leak.per_step, leak.per_step / own)

    kept = (h for h in found.holders if h.has_objects and not h.in_worker and ratio(h) < 4)
    return min(kept, key=ratio, default=None)
