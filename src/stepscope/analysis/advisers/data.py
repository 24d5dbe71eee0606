"""Waits for a DataLoader: which code makes the batches slowly, or which setting is wrong."""

import re
from math import ceil

from stepscope.analysis.advisers.cost import Advice, Cost, doing, is_blocked
from stepscope.analysis.metrics import owners, workers
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.model.profile import Sample, share_in, total_us
from stepscope.classify import Activity
from stepscope.store.samples import Loader, ThreadState
from stepscope.util.wording import counted

_BUSY = 0.6
_PREPARE_ONCE = "Make it cheaper, or do what never changes once beforehand"
_BY_MODULE = {
    r"torch\.utils\.data\.(dataset|sampler|_utils\.(fetch|collate))": "The DataLoader fetches and "
    "joins the items one by one: give the dataset a __getitems__ that takes a whole batch.",
    "zipfile|gzip|bz2|lzma": "Each item is decompressed anew: store the data uncompressed, or "
    "keep it in memory.",
}


def loader(cost: Cost) -> Advice | None:
    samples = [sample for sample in cost.samples if sample.activity is Activity.LOADER]
    if cost.kind != "data_loading" or 2 * total_us(samples) <= total_us(cost.samples):
        return None
    starting, waiting, in_process = workers.split(cost.profile, samples)
    if total_us(starting) > max(total_us(waiting), total_us(in_process)):
        return _start_up(cost)
    if total_us(waiting) > total_us(in_process):
        return _slow_workers(cost, waiting)
    return _no_workers(cost, in_process)


def worker_start_up(cost: Cost) -> Advice | None:
    return _start_up(cost) if cost.kind == "worker_startup" else None


def _who(cost: Cost) -> str:
    return f"Between steps, {cost.call.name}" if cost.call else cost.profile.subject


def _busiest_loader(cost: Cost) -> Loader | None:
    loaders = (each for each in cost.profile.stored.loaders if each.num_workers)
    return max(loaders, key=lambda each: each.batches, default=None)


def _no_workers(cost: Cost, samples: list[Sample]) -> Advice:
    profile = cost.profile
    owner = owners.outer_owners(samples, profile)[0]
    if workers.draws_indices(owner.samples[0].stack):
        remedy = f"{_PREPARE_ONCE}. Workers would not help: a sampler runs on the training thread."
    elif is_blocked(samples):
        remedy = "Give the DataLoader workers (num_workers is 0), so that these waits overlap."
    elif workers.free_cores(profile) >= 0.8:
        remedy = (
            f"{_PREPARE_ONCE}. Or set num_workers, which is 0: {workers.describe_cores(profile)}."
        )
    else:
        remedy = f"{_PREPARE_ONCE}. Workers would not help: {workers.describe_cores(profile)}."
    return Advice(
        "data_loading",
        f"{_who(cost)} waits for data from {owner.name}",
        f"{cost.taken} goes to making batches on the training thread, {_part_of(owner, samples)}",
        _by_the_innermost_calls(samples) + remedy,
        owner,
    )


def _slow_workers(cost: Cost, samples: list[Sample]) -> Advice:
    profile, loader = cost.profile, _busiest_loader(cost)
    fetching, owner = workers.fetching(profile), workers.largest_owner(profile)
    busy, count = workers.busy_share(profile), loader.num_workers if loader else 1
    wait = f"{cost.taken} goes to waiting for {counted(count, 'worker') if loader else 'workers'}"
    if owner is not None and busy >= _BUSY / 2:
        return Advice(
            "data_loading",
            f"{_who(cost)} waits for data from {owner.name}",
            f"{wait}. They are busy {busy:.0%} of the time, {_part_of(owner, fetching)}",
            _by_the_innermost_calls(fetching) + _for_workers(cost, fetching, busy, count),
            owner,
        )
    seen, remedy = "They gave no samples", "A capture samples the workers, and names what they do."
    if profile.workers:
        seen = f"They fetch only {busy:.0%} of the time"
        remedy = "The time goes to handing batches over. A few large tensors cost least for that."
    return Advice(
        "data_loading",
        f"{_who(cost)} waits for its DataLoader",
        f"{wait}. {seen}, so no function of theirs is named",
        remedy,
        owners.outer_owners(samples, profile)[0],
    )


def _for_workers(cost: Cost, fetching: list[Sample], busy: float, count: int) -> str:
    profile = cost.profile
    if busy < _BUSY:
        return (
            "Some batches take far longer than others, or each epoch begins with an empty queue. "
            "Raise prefetch_factor, or even out the slow items."
        )
    needed = min(ceil(count / max(1 - cost.ledger.shares(cost.row)[0], 1e-6)), 8 * count)
    if is_blocked(fetching):
        more = f"Raise num_workers from {count} to about {needed}"
        return f"{more}: they mostly wait, which takes no core."
    free = workers.free_cores(profile)
    if free < 0.8 * (1 - share_in(fetching, ThreadState.BLOCKED)):
        return f"{_PREPARE_ONCE}. More workers would not help: {workers.describe_cores(profile)}."
    possible = min(needed, count + max(round(free), 1))
    cores = workers.describe_cores(profile)
    return f"{_PREPARE_ONCE}. Or raise num_workers from {count} to {possible}: {cores}."


def _by_the_innermost_calls(samples: list[Sample]) -> str:
    for modules, remedy in _BY_MODULE.items():
        own = [s for s in samples if s.stack and re.fullmatch(modules, s.stack[-1].module)]
        if 2 * total_us(own) > total_us(samples) and not is_blocked(own):
            return f"{remedy} "
    return ""


def _part_of(owner: Owner, samples: list[Sample]) -> str:
    share = owner.us / total_us(samples)
    return f"{share:.0%} of it in {owner.name}{owner.inside}{doing(owner.samples)}"


def _start_up(cost: Cost) -> Advice:
    profile, loader = cost.profile, _busiest_loader(cost)
    setup, starts = (
        workers.largest_owner_at_start(profile),
        len(loader.first_waits_ns if loader else ()),
    )
    evidence = f"{cost.taken} goes to starting and stopping them"
    if starts > 1:
        evidence += f". They started {starts} times in {profile.steps:.0f} sampled steps"
    if starts < 2 and (cost.row.count or 0) > 1:
        evidence += f". That is once in {profile.steps / (cost.row.count or 1):,.0f} steps"
    is_once = cost.row.count == 1
    return Advice(
        "worker_startup",
        f"{profile.subject} waits for DataLoader workers to start"
        if is_once
        else "DataLoader workers are started again and again",
        evidence + (f", and spent most of that in {setup.name}" if setup else ""),
        "Make the DataLoader once, with persistent_workers=True, and keep it across epochs.",
        cost.owner,
        [*cost.owner.where[:1], *(setup.where[:2] if setup else ())],
    )
