"""Waits for a DataLoader: which code makes the batches slowly, or which setting is wrong."""

import re
from collections.abc import Iterator
from math import ceil

from stepscope.analysis.metrics import cores, owners, workers
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.model.profile import Sample, share_in, total_us
from stepscope.analysis.rules import sample_rule
from stepscope.analysis.rules.sample_rule import SampleRule, cause, is_large, time_taken
from stepscope.base.units import counted, duration_us
from stepscope.classify import Activity
from stepscope.store.samples import Loader, State

_BUSY = 0.6
# Every DataLoader takes a few milliseconds to hand a batch over.
_HANDING_OVER = 0.3
_PREPARE_ONCE = "Make it cheaper, or do that work once beforehand and store the result"
_BY_MODULE = {
    r"torch\.utils\.data\.(dataset|sampler|_utils\.(fetch|collate))": "The DataLoader fetches and "
    "joins the items one by one: give the dataset a __getitems__ that takes a whole batch.",
    "zipfile|gzip|bz2|lzma": "Each item is decompressed anew: store the data uncompressed, or "
    "keep it in memory.",
}


class InputPipeline(SampleRule):
    kinds = ("data_loading", "worker_startup")

    def on_a_rank(self, sampled: SampledSteps) -> Iterator[Finding]:
        profile = sampled.profile
        starting, waiting, in_process = workers.split(profile, profile.doing(Activity.LOADER))
        loaders = [loader for loader in profile.stored.loaders if loader.num_workers]
        loader = max(loaders, key=lambda loader: loader.batches, default=None)
        if is_large(sampled, lost_us := sampled.exposed_us(starting)):
            yield _start_up(sampled, starting, lost_us, loader)
        idle = bool(profile.workers) and workers.busy_share(profile) < _BUSY / 2
        least = _HANDING_OVER if idle else sample_rule.SMALLEST_SHARE
        if is_large(sampled, lost_us := sampled.exposed_us(waiting), least):
            yield _slow_workers(sampled, waiting, lost_us, loader)
        if is_large(sampled, lost_us := sampled.exposed_us(in_process)):
            yield _no_workers(sampled, in_process, lost_us)


def _no_workers(sampled: SampledSteps, samples: list[Sample], lost_us: float) -> Finding:
    owner = owners.outer_owners(samples, sampled.profile)[0]
    if workers.draws_indices(owner.samples[0].stack):
        remedy = f"{_PREPARE_ONCE}. Workers would not help: a sampler runs on the training thread."
    elif sample_rule.is_blocked(samples):
        remedy = "Give the DataLoader workers (num_workers is 0), so that these waits overlap."
    elif cores.free(sampled.profile) >= 0.8:
        remedy = f"{_PREPARE_ONCE}. Or set num_workers, which is 0: {cores.told(sampled.profile)}."
    else:
        remedy = f"{_PREPARE_ONCE}. Workers would not help: {cores.told(sampled.profile)}."
    return cause(
        sampled,
        "data_loading",
        lost_us,
        owner,
        summary=f"{sampled.profile.subject} waits for data from {owner.name}",
        evidence=f"{time_taken(sampled, samples, lost_us)} goes to making batches on the training "
        f"thread, {_part_of(owner, samples)}",
        remedy=_by_the_innermost_calls(samples) + remedy,
    )


def _slow_workers(
    sampled: SampledSteps, samples: list[Sample], lost_us: float, loader: Loader | None
) -> Finding:
    profile, count = sampled.profile, loader.num_workers if loader else 1
    fetching, owner = workers.fetching(profile), workers.largest_owner(profile)
    busy = workers.busy_share(profile)
    wait = f"{time_taken(sampled, samples, lost_us)} goes to waiting for {counted(count, 'worker')}"
    if owner is None or busy < _BUSY / 2:
        seen = (
            f"They fetch only {busy:.0%} of the time" if profile.workers else "They gave no samples"
        )
        return cause(
            sampled,
            "data_loading",
            lost_us,
            owners.outer_owners(samples, sampled.profile)[0],
            summary=f"{profile.subject} waits for its DataLoader",
            evidence=f"{wait}. {seen}, so no function of theirs is named",
            remedy="Look at what it costs to hand a batch over: return a few large tensors, not "
            "many small ones or Python objects."
            if profile.workers
            else "Capture again with a larger sample_s. A worker that holds the GIL cannot answer.",
        )
    return cause(
        sampled,
        "data_loading",
        lost_us,
        owner,
        summary=f"{sampled.profile.subject} waits for data from {owner.name}",
        evidence=f"{wait}. They are busy {busy:.0%} of the time, {_part_of(owner, fetching)}",
        remedy=_by_the_innermost_calls(fetching)
        + _for_workers(sampled, fetching, busy, count, lost_us),
    )


def _for_workers(
    sampled: SampledSteps, fetching: list[Sample], busy: float, count: int, lost_us: float
) -> str:
    profile = sampled.profile
    if busy < _BUSY:
        return (
            "Some batches take far longer than others, or each epoch begins with an empty queue. "
            "Raise prefetch_factor, or even out the slow items."
        )
    needed = min(ceil(count * profile.step_us / max(profile.step_us - lost_us, 1)), 8 * count)
    more = f"Raise num_workers from {count} to about {needed}"
    if sample_rule.is_blocked(fetching):
        return f"{more}: they mostly wait, which takes no core. Or move the data to faster storage."
    free = cores.free(profile)
    if free < 0.8 * (1 - share_in(fetching, State.BLOCKED)):
        return f"{_PREPARE_ONCE}. More workers would not help: {cores.told(profile)}."
    possible = min(needed, count + max(round(free), 1))
    return (
        f"{_PREPARE_ONCE}. Or raise num_workers from {count} to {possible}: {cores.told(profile)}."
    )


def _by_the_innermost_calls(samples: list[Sample]) -> str:
    for modules, remedy in _BY_MODULE.items():
        own = [s for s in samples if s.stack and re.fullmatch(modules, s.stack[-1].module)]
        if 2 * total_us(own) > total_us(samples) and not sample_rule.is_blocked(own):
            return f"{remedy} "
    return ""


def _part_of(owner: Owner, samples: list[Sample]) -> str:
    share = owner.us / total_us(samples)
    return f"{share:.0%} of it in {owner.name}{owner.inside}{sample_rule.doing(owner.samples)}"


def _start_up(
    sampled: SampledSteps, samples: list[Sample], lost_us: float, loader: Loader | None
) -> Finding:
    profile = sampled.profile
    starts = max(len(loader.first_waits_ns) if loader else 0, 1)
    each = duration_us(lost_us * profile.steps / starts)
    owner = owners.outer_owners(samples, sampled.profile)[0]
    setup = workers.largest_owner_at_start(profile)
    evidence = (
        f"workers started {counted(starts, 'time')} in {profile.steps} sampled steps, and "
        "training waited "
        f"about {each} each time, or {duration_us(lost_us)} a step"
    )
    if profile.stored.without_steps:
        evidence = f"{time_taken(sampled, samples, lost_us)} goes to starting and stopping them"
    return cause(
        sampled,
        "worker_startup",
        lost_us,
        owner,
        summary="DataLoader workers are started again and again"
        if starts > 1
        else f"{profile.subject} waits for DataLoader workers to start",
        evidence=evidence + (f". They spent most of that in {setup.name}" if setup else ""),
        remedy="Make the DataLoader once, with persistent_workers=True, and keep it across epochs.",
        where=[*owner.where[:1], *(setup.where[:2] if setup else ())],
    )
