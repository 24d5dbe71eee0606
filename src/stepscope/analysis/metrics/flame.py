"""The call tree, with calls of the same path added up."""

import re
from collections.abc import Sequence

import numpy as np

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Flame, micro
from stepscope.analysis.model.profile import Profile, Sample, total_us
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.timeline import (
    NOBODY,
    Timeline,
    find_parents,
    in_call_order,
    nearest_ancestor,
)
from stepscope.analysis.model.trace import Events, Numbering
from stepscope.classify import Origin, Stack
from stepscope.util.wording import cut_in_the_middle

_DEEPEST = 48
_MOST_NODES = 1500
_SMALLEST_SHARE = 0.002
# Frames that only pass a call on, and would make the graph three times as deep.
_PLUMBING = re.compile(
    r"^<built-in|^(.*/)?(torch|stepscope|wrapt)/|^<frozen|^(runpy|contextlib)\.py"
)


def from_timeline(timeline: Timeline) -> Flame:
    trace = timeline.trace
    events, parent = timeline.host, timeline.parent
    shown = ~timeline.is_step
    if len(frames := trace.frames.take(~trace.named(trace.frames, _PLUMBING))):
        frames = frames.take(np.isin(frames.track, timeline.training_tracks))
        events = _merged(events, shown, frames)
        parent, shown = find_parents(events), np.ones(len(events), bool)
    elif not len(events):
        events = timeline.device
        parent, shown = np.full(len(events), NOBODY), np.ones(len(events), bool)
    above = np.where(parent == NOBODY, NOBODY, nearest_ancestor(parent, shown)[parent])
    rows = np.flatnonzero(shown & (above == NOBODY))
    root = Flame("all", micro((events.end[rows] - events.start[rows]).sum(dtype=float)), [])
    nodes, node_of = [root], np.full(len(events) + 1, NOBODY, np.int16)
    node_of[NOBODY] = 0
    for _ in range(_DEEPEST):
        if not len(rows):
            break
        path = node_of[above[rows]].astype(np.int64) * len(trace.names) + events.name[rows]
        paths, which = np.unique(path, return_inverse=True)
        totals = np.bincount(which, events.end[rows] - events.start[rows]) / 1000
        numbers = np.full(len(paths), NOBODY)
        for index in np.argsort(-totals)[: _MOST_NODES - len(nodes)].tolist():
            if totals[index] < _SMALLEST_SHARE * root.total_us:
                break
            owner, name = divmod(int(paths[index]), len(trace.names))
            numbers[index] = len(nodes)
            nodes.append(
                Flame(cut_in_the_middle(trace.text(name), 200), round(float(totals[index]), 1), [])
            )
            nodes[owner].children.append(nodes[-1])
        node_of[rows] = numbers[which]
        grows = np.zeros(len(events) + 1, bool)
        grows[rows[node_of[rows] != NOBODY]] = True
        rows = np.flatnonzero(grows[above] & shown)
    return root


def _merged(host: Events, shown: Array, frames: Events) -> Events:
    start, end, name, track = (
        np.append(getattr(host, column)[shown], getattr(frames, column))
        for column in ("start", "end", "name", "track")
    )
    order = in_call_order(track, start, end)
    for column in (start, end, name, track):
        column[:] = column[order]
    return Events(start, end, name, track)


def mean(flames: list[Flame]) -> Flame:
    """Averages the flame graphs of several ranks."""

    def merge(same: list[Flame]) -> Flame:
        places = Numbering()
        groups: list[list[Flame]] = []
        for child in (child for flame in same for child in flame.children):
            if places[child.name] == len(groups):
                groups.append([])
            groups[places[child.name]].append(child)
        children = sorted(map(merge, groups), key=lambda child: -child.total_us)
        total = round(sum(flame.total_us for flame in same) / len(flames), 1)
        return Flame(same[0].name, total, [c for c in children if c.total_us >= smallest])

    smallest = _SMALLEST_SHARE * sum(flame.total_us for flame in flames) / len(flames)
    return merge(flames)


def to_compare(flame: Flame, factor: float) -> Flame:
    """Scales it, and gives its frames the names that another launch has for them too."""
    children = [to_compare(child, factor) for child in flame.children]
    return Flame(
        vocabulary.without_serial_numbers(flame.name), round(flame.total_us * factor, 1), children
    )


# The samples as a call tree, for the page.


_SMALLEST_SAMPLED_SHARE = 0.004
Paths = list[tuple[tuple[str, ...], float]]


def from_samples(profile: Profile, title: str = "Training thread") -> Flame:
    """Builds a call tree from stack samples.

    Threads that only wait are left out. Times are those of a mean step.
    """
    threads = [(title, profile.samples, 1 / profile.steps)]
    each_us = profile.us / profile.steps / (sum(profile.stored.job.weight_us) or 1)
    others = {**profile.other_threads, "DataLoader workers": profile.workers}
    for name, samples in others.items():
        threads.append((name, [s for s in samples if not classify.is_a_wait(s.stack)], each_us))
    paths = [path for name, samples, scale in threads for path in _paths(name, samples, scale)]
    return _tree("all", paths, 0, _SMALLEST_SAMPLED_SHARE * sum(us for _, us in paths))


def from_samples_of_a_step(samples: Sequence[Sample], step_us: float) -> Flame:
    paths = _paths("Training thread", samples, step_us / (total_us(samples) or 1))
    return _tree("all", paths, 0, _SMALLEST_SAMPLED_SHARE * step_us)


def _paths(thread: str, samples: Sequence[Sample], scale: float) -> Paths:
    by_stack = grouped(samples, lambda sample: sample.stack).items()
    return [((thread, *labels(stack)), scale * total_us(same)) for stack, same in by_stack]


def labels(stack: Stack) -> list[str]:
    """Labels the frames of a stack.

    Of the frames in torch and the standard library, keeps only the last that enters them.
    """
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
