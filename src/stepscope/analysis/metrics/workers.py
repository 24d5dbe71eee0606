"""What DataLoader workers were doing, and which of the training thread's waits are for them."""

from dataclasses import replace
from itertools import dropwhile

from stepscope import classify
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    no_core_share,
    share_in,
    threads_of,
    total_us,
)
from stepscope.classify import Origin, Stack
from stepscope.store.samples import ThreadState
from stepscope.util.wording import counted

_TORCHS = "torch.utils.data.dataloader"
_STARTS_OR_STOPS = ("_get_iterator", "_shutdown_workers")
_WAITS_FOR_WORKERS = ("_get_data", "_try_get_data", "_process_data", "_try_put_index")


def fetching(profile: Profile) -> list[Sample]:
    return [sample for sample in profile.workers if classify.fetches(sample.stack)]


def busy_share(profile: Profile) -> float:
    return total_us(fetching(profile)) / (total_us(profile.workers) or 1)


def largest_owner(profile: Profile) -> Owner | None:
    found = owners.owners(fetching(profile), profile, classify.worker_depth)
    return next(
        (_as_the_workers(owner) for owner in found[:1] if owner.where or owner.callee), None
    )


def maker_of_batches(samples: list[Sample], profile: Profile) -> Owner:
    """Gives the workers' function for samples that mostly wait for them, and else their own."""
    in_workers = largest_owner(profile)
    if in_workers is not None and 2 * total_us(split(profile, samples)[1]) > total_us(samples):
        return replace(in_workers, samples=samples)
    return owners.owners(samples, profile)[0]


def draws_indices(stack: Stack) -> bool:
    """Tells whether a stack is in the DataLoader's sampler.

    The sampler runs in the training process, however many workers there are.
    """
    return any(f.module == _TORCHS and f.function.endswith("_next_index") for f in stack)


def called_by_the_loader(sample: Sample) -> classify.Function | None:
    """Gives the outermost function below the DataLoader that is not torch's."""
    below = dropwhile(lambda frame: frame.module != _TORCHS, sample.stack)
    theirs = (f for f in below if classify.origin(f) is not Origin.RUNTIME)
    return next(map(classify.function_of, theirs), None)


def largest_owner_at_start(profile: Profile) -> Owner | None:
    """Finds what holds up a worker's start most, such as a `worker_init_fn`."""
    setting_up = [s for s in profile.workers if not _is_ready(s.stack)]
    found = owners.owners(setting_up, profile, classify.worker_depth)
    large = [o for o in found[:1] if o.is_users and 2 * o.us > total_us(setting_up) > 0]
    return _as_the_workers(large[0]) if large and len(large[0].samples) > 3 else None


def split(profile: Profile, samples: list[Sample]) -> tuple[list[Sample], ...]:
    """Splits them into starting or stopping workers, waiting for them, and making batches here."""
    waits = _waits_for_start(profile)
    has_workers = any(loader.num_workers for loader in profile.stored.loaders)
    calls_of = {
        s.stack: {f.function.rpartition(".")[2] for f in s.stack if f.module == _TORCHS}
        for s in samples
    }
    hands_over = any(calls.intersection(_WAITS_FOR_WORKERS) for calls in calls_of.values())
    starting, waiting, in_process = parts = [], [], []  # type: ignore[var-annotated]
    for sample in samples:
        calls = calls_of[sample.stack]
        forks = any(classify.package(frame) == "multiprocessing" for frame in sample.stack)
        if calls.intersection(_STARTS_OR_STOPS) and (has_workers or forks):
            starting.append(sample)
        elif "_next_index" not in calls and (
            calls.intersection(_WAITS_FOR_WORKERS)
            or (hands_over and sample.stack[-1].module == _TORCHS)
        ):
            at_start = any(began <= sample.time_ns < ended for began, ended in waits)
            (starting if at_start or sample.waits_for_a_start else waiting).append(sample)
        else:
            in_process.append(sample)
    return parts


def _waits_for_start(profile: Profile) -> list[tuple[int, int]]:
    """Gives the part of each wait for a first batch that passes before a new worker is ready."""
    ready_at = []
    for worker in profile.stored.workers:
        samples = [sample for *_, thread in threads_of(worker) for sample in thread]
        ready_at += [s.time_ns for s in samples if _is_ready(s.stack)][:1]
    return [
        (began, min((at for at in ready_at if began <= at < ended), default=ended))
        for loader in profile.stored.loaders
        if not loader.persistent_workers
        for began, ended in loader.first_waits_ns
    ]


def _is_ready(stack: Stack) -> bool:
    below = classify.in_the_worker(stack)
    return classify.fetches(stack) or (bool(below) and below[0].module == "multiprocessing.queues")


def _as_the_workers(owner: Owner) -> Owner:
    """Drops the frames that a worker inherited from the line that forked it."""
    stack = owner.samples[0].stack
    inherited = set(map(classify.function_of, stack[: classify.worker_depth(stack)]))
    owner.path = [frame for frame in owner.path if classify.function_of(frame) not in inherited]
    return owner


# How many cores the job may use, and how many of them are taken.


def sampled_seconds(profile: Profile) -> float:
    return (profile.plain_period.end_ns - profile.plain_period.start_ns) / 1e9


def busy_cores(profile: Profile) -> float:
    """Counts the cores that anyone uses. Under a quota, the host's other cores do not count."""
    cpu = profile.plain_period.cpu
    ours = cpu.process / sampled_seconds(profile) + cores_of_the_workers(profile)
    everyone = ours if cpu.cores_busy is None else cpu.cores_busy / sampled_seconds(profile)
    return min(
        max(ours, everyone - (profile.settings.cores - profile.usable_cores)), profile.usable_cores
    )


def cores_of_the_workers(profile: Profile) -> float:
    """Counts the cores that the workers use or wait for."""
    period = profile.plain_period
    at_work = (
        s for s in profile.workers if s.runs and period.start_ns <= s.time_ns < period.end_ns
    )
    return sum(sample.us for sample in at_work) / 1e6 / sampled_seconds(profile)


def free_cores(profile: Profile) -> float:
    """Counts the cores that are free for this rank, once its training thread no longer waits."""
    running = profile.plain_period.cpu.running
    to_come = 0 if running is None else max(1 - running / sampled_seconds(profile), 0)
    return max(
        (profile.usable_cores - busy_cores(profile)) / profile.settings.local_ranks - to_come, 0
    )


def states_us(profile: Profile) -> dict[str, float]:
    waiting = no_core_share(profile.plain_period.cpu)
    ready = share_in(profile.samples, ThreadState.PYTHON, ThreadState.NATIVE)
    shares = {
        "running": ready * (1 - waiting),
        "waiting_for_a_core": ready * waiting,
        "waiting_for_the_gil": share_in(profile.samples, ThreadState.WAITING_FOR_GIL),
        "blocked": share_in(profile.samples, ThreadState.BLOCKED),
        "unknown": share_in(profile.samples, ThreadState.UNKNOWN),
    }
    return {name: round(share * profile.us / profile.steps, 1) for name, share in shares.items()}


def describe_cores(profile: Profile) -> str:
    return (
        f"the load is {busy_cores(profile):.1f} on {counted(profile.usable_cores, 'core')}, and "
        "training needs one"
    )
