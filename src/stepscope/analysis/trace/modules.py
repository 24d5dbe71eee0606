"""Time by `nn.Module`, as a tree. A backward operator counts for the module of its forward one."""

import re

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Module, micro
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.timeline import (
    NOBODY,
    Timeline,
    find_parents,
    nearest_ancestor,
    running_at,
    track_numbers,
)
from stepscope.analysis.model.trace import Events, Kind, Numbering
from stepscope.analysis.trace.operators import Arithmetic

_MOST_MODULES = 300
_DEEPEST = 64
# Repeated blocks are one: torch numbers a class's instances, and a list its items.
_INSTANCE, _ITEM = re.compile(r"_\d+$"), re.compile(r"(?<![^.])\d+(?=[. ])")


def tree(timeline: Timeline, arithmetic: Arithmetic) -> list[Module]:
    """Parents come before their children, and include them."""
    trace, host = timeline.trace, timeline.host
    if not len(calls := _calls(timeline)):
        return []
    # For each host event, the autograd node that it is a part of.
    backward_node = nearest_ancestor(timeline.parent, timeline.is_autograd)
    # Checkpointing calls modules again, inside backward.
    in_backward = host.spans(timeline.is_autograd)
    again = calls.take(in_backward.holds(calls.start))
    calls = calls.take(~in_backward.holds(calls.start) & timeline.in_steps.holds(calls.start))
    if not len(calls):
        return []
    parent = find_parents(calls)
    paths, path_of = _paths(timeline, calls, parent)
    module = _forward_modules(timeline, calls, parent, path_of)
    is_backward = backward_node != NOBODY
    recomputed = _recomputed_modules(timeline, again, calls.name, path_of, [up for up, _ in paths])
    _trace_to_forward(timeline, module, backward_node, recomputed)

    def summed(modules: Array, weights: Array) -> Array:
        totals = np.bincount(modules + 1, weights, len(paths) + 1)[1:].astype(float)
        for index in range(len(paths) - 1, -1, -1):
            if paths[index][0] != NOBODY:
                totals[paths[index][0]] += totals[index]
        return totals

    if len(device := timeline.device):
        ours = (timeline.launcher != NOBODY) & ~trace.of_kind(device, Kind.COMMUNICATION)
        by, length = timeline.launcher[ours], (device.end - device.start)[ours]
        forward = summed(module[by], length * ~is_backward[by])
        backward = summed(module[by], length * is_backward[by])
    else:
        forward = np.bincount(path_of + 1, calls.end - calls.start, len(paths) + 1)[1:]
        length = host.end - host.start
        own = length - np.bincount(timeline.parent + 1, length, len(host) + 1)[1:]
        backward = summed(module, np.maximum(own, 0) * is_backward)
    flops = summed(module[arithmetic.rows], arithmetic.flops)
    if known := trace.ascend.kernels:  # They tell more than the operators, as in the whole step.
        each = [known[at].flops if at in known else 0 for at in device.start[ours].tolist()]
        flops = summed(module[by], np.array(each)) if any(each) else flops
    count = np.bincount(path_of + 1, minlength=len(paths) + 1)[1:]
    names: list[str] = []
    for above, own_name in paths:
        names.append(own_name if above == NOBODY else f"{names[above]}/{own_name}")
    largest = np.sort(np.argsort(-(forward + backward), kind="stable")[:_MOST_MODULES])
    return [
        Module(names[i], int(count[i]), micro(forward[i]), micro(backward[i]), float(flops[i]))
        for i in largest
    ]


def recomputed_ns(timeline: Timeline) -> int:
    """Gives the time of the calls that checkpointing makes again, or that of their kernels."""
    calls, device = _calls(timeline), timeline.device
    again = calls.spans(timeline.host.spans(timeline.is_autograd).holds(calls.start))
    return timeline.lost(device.spans(again.holds(device.launch)) if len(device) else again)


def _calls(timeline: Timeline) -> Events:
    trace = timeline.trace
    calls = trace.frames.take(trace.named(trace.frames, vocabulary.MODULE))
    return calls if len(calls) else trace.host.take(trace.named(trace.host, vocabulary.MODULE))


def _paths(timeline: Timeline, calls: Events, parent: Array) -> tuple[list[tuple[int, str]], Array]:
    """Gives each distinct path as its parent's number and its label, and each call's path."""
    trace, paths = timeline.trace, Numbering()
    path_of = np.full(len(calls) + 1, NOBODY, np.int32)
    rows = np.flatnonzero(parent == NOBODY)
    callers = set(calls.name[parent[parent != NOBODY]].tolist())
    for _ in range(_DEEPEST):
        keys = (path_of[parent[rows]].astype(np.int64) + 1) * len(trace.names) + calls.name[rows]
        keys, which = np.unique(keys, return_inverse=True)
        pairs = (divmod(key, len(trace.names)) for key in keys.tolist())
        numbers = [
            paths[above - 1, label(trace.text(name), is_a_leaf=name not in callers)]
            for above, name in pairs
        ]
        path_of[rows] = np.array(numbers, int)[which]
        if not len(rows := np.flatnonzero((path_of[:-1] == NOBODY) & (path_of[parent] != NOBODY))):
            break
    return list(paths), path_of[:-1]


def label(name: str, *, is_a_leaf: bool = False) -> str:
    """Labels a module.

    The layers of a Sequential keep their numbers, since they are no repeated blocks.
    """
    name = _INSTANCE.sub("", vocabulary.MODULE.sub("", name)).replace("/", "|")
    return name if is_a_leaf and name.partition(" (")[0].isdecimal() else _ITEM.sub("*", name)


def _forward_modules(timeline: Timeline, calls: Events, parent: Array, path_of: Array) -> Array:
    host = timeline.host
    module, path_of = np.full(len(host), NOBODY, np.int32), np.append(path_of, [NOBODY])
    for rows in track_numbers(host):
        track = host.track[rows.start]
        module[rows] = path_of[running_at(calls, parent, track, host.start[rows])]
    return module


def _recomputed_modules(
    timeline: Timeline, again: Events, names: Array, paths: Array, parents: list[int]
) -> Array:
    # A call inside backward is known by its name, if the forward pass has that in one place.
    #
    # One of several like layers of one module counts for that module.
    if not len(again):
        return np.full(len(timeline.host), NOBODY, np.int32)
    lowest, highest = np.full((2, len(timeline.trace.names)), [[len(paths)], [NOBODY]])
    np.minimum.at(lowest, names, paths)
    np.maximum.at(highest, names, paths)
    # The outermost of them is called with no parent, and so has only the name of its class.
    labels = {name: label(timeline.trace.text(name)) for name in np.unique(names).tolist()}
    for name in set(np.unique(again.name).tolist()) - labels.keys():
        kind = f"({label(timeline.trace.text(name))})"
        if alike := [other for other, text in labels.items() if text.endswith(kind)]:
            ends = {*lowest[alike].tolist(), *highest[alike].tolist()}
            ends = ends if len(ends) == 1 else {parents[path] for path in ends}
            lowest[name], highest[name] = min(ends), max(ends)
    again = again.take((lowest == highest)[again.name])
    return _forward_modules(timeline, again, find_parents(again), lowest[again.name])


def _trace_to_forward(
    timeline: Timeline, module: Array, backward_node: Array, recomputed: Array
) -> None:
    links = timeline.trace.derivatives
    forward = timeline.event_at(links.forward_track, links.forward)
    node = np.append(backward_node, [NOBODY])[
        timeline.event_at(links.backward_track, links.backward)
    ]
    known = (forward != NOBODY) & (node != NOBODY)
    of_node = np.full(len(module) + 1, NOBODY, np.int32)
    inside = backward_node != NOBODY
    # Twice, for the nodes of a forward pass that itself ran inside backward.
    for _ in range(2):
        of_node[node[known]] = module[forward[known]]
        module[inside] = np.where(recomputed == NOBODY, of_node[backward_node], recomputed)[inside]
