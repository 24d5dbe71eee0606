"""The samples as a call tree, for the page."""

from collections.abc import Sequence

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.digest import Flame
from stepscope.analysis.model.profile import Profile, Sample, total_us
from stepscope.classify import Origin, Stack

_DEEPEST = 48
_SMALLEST_SHARE = 0.004
Paths = list[tuple[tuple[str, ...], float]]


def build(profile: Profile, title: str = "Training thread") -> Flame:
    """Threads that only wait are left out. Times are those of a mean step."""
    threads = [(title, profile.samples, 1 / profile.steps)]
    each_us = profile.us / profile.steps / (sum(profile.stored.job.weight_us) or 1)
    others = {**profile.other_threads, "DataLoader workers": profile.workers}
    for name, samples in others.items():
        threads.append((name, [s for s in samples if not classify.is_a_wait(s.stack)], each_us))
    paths = [path for name, samples, scale in threads for path in _paths(name, samples, scale)]
    return _tree("all", paths, 0, _SMALLEST_SHARE * sum(us for _, us in paths))


def of_a_step(samples: Sequence[Sample], step_us: float) -> Flame:
    paths = _paths("Training thread", samples, step_us / (total_us(samples) or 1))
    return _tree("all", paths, 0, _SMALLEST_SHARE * step_us)


def _paths(thread: str, samples: Sequence[Sample], scale: float) -> Paths:
    by_stack = grouped(samples, lambda sample: sample.stack).items()
    return [((thread, *labels(stack)), scale * total_us(same)) for stack, same in by_stack]


def labels(stack: Stack) -> list[str]:
    """Of the frames in torch and the standard library, keeps only the last that enters them."""
    named = [frame for frame in stack if not classify.is_anonymous(frame)]
    shown = [i for i, frame in enumerate(named) if classify.origin(frame) is not Origin.RUNTIME]
    below = range(shown[-1] + 1 if shown else 0, len(named))
    shown += [i for i in below if not classify.is_a_wrapper(named[i])][:1]
    places = [classify.place(named[index]) for index in shown[-_DEEPEST:]]
    return [f"{place.function} ({place.file})" for place in places]


def _tree(name: str, paths: Paths, depth: int, smallest_us: float) -> Flame:
    below: dict[str, Paths] = {}
    for path, us in paths:
        if len(path) > depth:
            below.setdefault(path[depth], []).append((path, us))
    large = {n: same for n, same in below.items() if sum(us for _, us in same) >= smallest_us}
    children = [_tree(label, same, depth + 1, smallest_us) for label, same in large.items()]
    children.sort(key=lambda child: -child.total_us)
    return Flame(name, round(sum(us for _, us in paths), 1), children)
