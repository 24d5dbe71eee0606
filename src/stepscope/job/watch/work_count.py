"""Now and then, counts one step's work by the shapes of its batches and of its autograd graph.

It reads no value, runs no operator and none of the job's code, and keeps no tensor.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

from stepscope.job.backends.backend import inside_backward
from stepscope.protocol.identity import process_group
from stepscope.store.job_facts import Work
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring

# A step is counted no more often than this, and the counting takes at most this share of the time.
_EVERY_S, _MOST_SHARE = 1.5, 0.001
# Each count wakes the node's monitor, which keeps fewer of them the more ranks it serves.
_EVERY_S_FOR_A_RANK, _AT_LEAST_EVERY_S = 0.75, 10.0
# Once the step time has changed by this factor, the count is worth more.
_NEW_PACE, _SHARE_AT_A_NEW_PACE = 1.3, 0.01
# The watch begins within a step, so the first count may find nothing, and is then made again.
_FIRST_STEPS = 2
_MOST_NODES = 20_000
_LAYERS = ("EmbeddingBackward", "ConvolutionBackward", "AddmmBackward", "MmBackward")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# With one of these, the rows of a matrix may be the nodes of a graph or the items of a sequence.
_MIXES_ROWS = re.compile("Scatter|IndexAdd|IndexSelect|Sparse|Segment|Bmm|Stack|Rnn|Lstm|Gru")
_RESHAPES = ("ViewBackward", "UnsafeViewBackward")


class Batch(NamedTuple):
    samples: int = 0
    tokens: int = 0
    is_known: bool = False


class Graph(NamedTuple):
    nodes: int
    elements: int
    batch: Batch
    # The id of the first parameter that it leads to.
    leaf: int
    # Those on its parameters.
    hooks: int


class WorkCount:
    def __init__(self, warn: Callable[[str], None], local_ranks: int = 1) -> None:
        self._warn = warn
        self._every_s = min(max(_EVERY_S, local_ranks * _EVERY_S_FOR_A_RANK), _AT_LEAST_EVERY_S)
        self.first: Work | None = None
        self.latest: Work | None = None
        self._batches: dict[float, Batch] = {}
        self._graphs: list[Graph] = []
        # The running pass with the collectives before it, and how many each pass made, by graph.
        self._pass: tuple[Graph, int] | None = None
        self._collectives = defaultdict[tuple[int, int], list[int]](list)
        self._ended_at = self._took_s = self._step_s = 0.0
        self._step = self._hooks = 0
        self._has_failed = False

    def is_due(self, step_s: float) -> bool:
        """`step_s` is the present step time, or 0."""
        self._step_s = self._step_s or step_s
        has_changed = step_s > 0 and max(step_s / self._step_s, self._step_s / step_s) > _NEW_PACE
        wait_s = max(
            self._every_s, self._took_s / (_SHARE_AT_A_NEW_PACE if has_changed else _MOST_SHARE)
        )
        is_due = perf_counter() >= self._ended_at + wait_s and not self._has_failed
        self._step_s = step_s if is_due else self._step_s
        return is_due

    def begin(self, step: int) -> None:
        self._batches, self._graphs, self._took_s = {}, [], 0
        self._pass = None
        self._collectives.clear()
        self._step, self._hooks = step, _hooks_so_far()

    def drew(self, batch: object, began: float, iterator: object = None) -> None:
        """Notes a batch that a loader has drawn.

        A loader's batch takes the place of those that it has drawn from loaders inside it.
        """
        with guarded(self._give_up):
            while self._batches and next(reversed(self._batches)) > began:
                self._batches.popitem()
            self._batches[began] = _size_of(batch, _declared_size(iterator))

    def goes_back_from(self, roots: object) -> None:
        began, room = perf_counter(), _MOST_NODES - sum(graph.nodes for graph in self._graphs)
        with guarded(self._give_up):
            self._graphs.append(_graph_of(roots, room))
            if not inside_backward():
                self._pass = self._graphs[-1], _collectives_so_far()
        self._took_s += perf_counter() - began

    def went_back(self) -> None:
        with guarded(self._give_up):
            if self._pass and not inside_backward():
                graph, before = self._pass
                self._collectives[graph.nodes, graph.leaf].append(_collectives_so_far() - before)

    def end(self, step: int) -> None:
        graphs = self._graphs
        self._ended_at = perf_counter() if step > _FIRST_STEPS or graphs else 0
        if step != self._step + 1 or self._has_failed or not (graphs or self._batches):
            return
        is_whole = sum(graph.nodes for graph in graphs) < _MOST_NODES
        # Like graphs are those of micro-batches. Unlike ones, as in a GAN, share one batch.
        largest = sorted(graphs, key=lambda graph: graph.batch)[-1:] if is_whole else []
        of_the_graphs = [g.batch for g in graphs for like in largest if g.nodes == like.nodes]
        batches = [batch for batch in self._batches.values() if batch.samples] or of_the_graphs
        self.latest = Work(
            is_known=bool(batches) and all(batch.is_known for batch in batches),
            step=self._step,
            samples=sum(batch.samples for batch in batches),
            tokens=sum(batch.tokens for batch in batches),
            nodes=sum(graph.nodes for graph in graphs),
            elements=sum(graph.elements for graph in graphs) if is_whole else 0,
            hooks=_hooks_so_far() - self._hooks,
            # A pass that skips the reduction may still make collectives of the model's own.
            reductions=max(
                (n.count(n[-1]) for n in self._collectives.values() if n[-1]), default=0
            ),
            parameter_hooks=max((graph.hooks for graph in graphs), default=0),
        )
        self.first = self.first or self.latest

    def _give_up(self, why: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._warn(f"a step's samples and graph are no longer counted: {why}")


def _hooks_so_far() -> int:
    hooks = sys.modules.get("torch.utils.hooks")
    return 0 if hooks is None else int(hooks.RemovableHandle.next_id)


def _collectives_so_far() -> int:
    """Counts the collectives of the default group.

    A back end of someone else's may not count them.
    """
    with ignoring(RuntimeError):
        if (distributed := process_group()) is not None:
            return int(distributed.group.WORLD._get_sequence_number_for_group())
    return 0


def _declared_size(iterator: object) -> int:
    """Gives the batch size of a DataLoader's sampler, or 0."""
    sampler = getattr(iterator, "__dict__", {}).get("_index_sampler")
    size = getattr(sampler, "__dict__", {}).get("batch_size")
    return size if type(size) is int else 0


def _size_of(batch: object, declared: int) -> Batch:
    """Goes by the loader's word, or else by the first dimension that most tensors share.

    A batch of graphs is longer than its loader says, and one with the sequence first has that size
    in another dimension. Tokens are integers in two dimensions.
    """
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        tensors = [part for part in _parts(batch, 3) if issubclass(type(part), torch.Tensor)]
        found = [
            (shape, _read(tensor, "dtype"))
            for tensor in tensors
            if not _read(tensor, "is_nested") and (shape := _read(tensor, "shape"))
        ]
    if not found:
        return Batch(declared, 0, declared > 1)
    firsts = [shape[0] for shape, _ in found]
    shape, dtype = found[firsts.index(max(dict.fromkeys(firsts), key=firsts.count))]
    tokens = prod(shape) if len(shape) == 2 and dtype in (torch.int32, torch.int64) else 0
    if declared == 1:
        # That is also the default, under a dataset that gives whole batches.
        return Batch(1, tokens, tokens > 0)
    if declared and declared in shape[:2]:
        return Batch(declared, tokens, True)
    if declared:
        # An epoch's last batch is smaller in all its tensors.
        is_smaller = max(firsts) == min(firsts) < declared
        return Batch(shape[0], tokens, True) if is_smaller else Batch(declared, 0, True)
    has_a_value_for_each = any(tuple(each) == (shape[0],) for each, _ in found)
    is_known = _has_input_ids(batch) or (has_a_value_for_each and len(set(firsts)) == 1)
    return Batch(shape[0], tokens, is_known)


def _has_input_ids(batch: Any) -> bool:
    # Hugging Face's models take those with the batch first.
    batch = _without_user_dict(batch)
    return issubclass(type(batch), dict) and dict.__contains__(batch, "input_ids")


def _without_user_dict(value: Any) -> Any:
    if any(base.__name__ == "UserDict" for base in type(value).__mro__):  # As Hugging Face's are.
        return object.__getattribute__(value, "__dict__").get("data")
    return value


def _read(tensor: object, name: str) -> Any:
    """Passes over a subclass's own property of that name."""
    return getattr(sys.modules["torch"].Tensor, name).__get__(tensor)


def _parts(value: Any, depth: int) -> list[Any]:
    kind = type(value := _without_user_dict(value))
    if depth and issubclass(kind, dict):
        inner = [dict.get(value, "input_ids"), *islice(dict.values(value), 16)]
    elif depth and issubclass(kind, list | tuple):
        inner = list(islice((list if issubclass(kind, list) else tuple).__iter__(value), 16))
    else:
        return [value]
    return [part for each in inner for part in _parts(each, depth - 1)]


def _graph_of(roots: Any, most_nodes: int) -> Graph:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        tensors = [root for root in _parts(roots, 1) if issubclass(type(root), torch.Tensor)]
        nodes = [node for each in tensors if (node := _read(each, "grad_fn")) is not None]
    # By node, the shape into which its output is put. A linear layer flattens its batch.
    seen: dict[Any, tuple[int, ...]] = dict.fromkeys(nodes, ())
    layers, elements = list[tuple[str, int, tuple[int, ...]]](), 0
    attention = set[int]()
    for node in nodes:
        if len(nodes) >= most_nodes:
            break
        name = type(node).__name__
        shape = () if name == "AccumulateGrad" else _shape(node)
        elements += prod(shape)
        if name.startswith("ScaledDotProduct") and len(shape) == 4:
            attention.add(shape[0])
        if name.startswith(_LAYERS) and len(shape) > 1:
            layers.append((name, node._sequence_nr(), max(shape, seen[node], key=len)))
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen[earlier] = shape if name.startswith(_RESHAPES) else ()
                nodes.append(earlier)
    leaves = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    with torch._C.DisableTorchFunction():
        hooks = sum(len(_read(leaf, name) or ()) for leaf in leaves for name in _HOOKS)
    batch = _batch_of(layers, {type(node).__name__ for node in nodes}, attention)
    return Graph(len(nodes), elements, batch, id(leaves[0]) if leaves else 0, hooks)


def _shape(node: Any) -> tuple[int, ...]:
    first = next(iter(getattr(node, "_input_metadata", ())), None)
    if first is None or first.is_nested_tensor:
        return ()
    return tuple(size for size in first.shape if type(size) is int)


def _batch_of(
    layers: list[tuple[str, int, tuple[int, ...]]], names: set[str], attention: set[int]
) -> Batch:
    """Goes by the largest embedding of sequences, or else by the first layer.

    `attention` has the batch sizes of fused attention, which like a convolution defines its own.
    """
    sequences = [s for name, _, s in layers if name.startswith("Embedding") and len(s) == 3]
    if sequences:
        first, second, _ = max(sequences, key=prod)
        if declared := attention & {first, second}:
            return Batch(min(declared), first * second, True)
        return Batch(first, first * second)
    if not layers:
        return Batch()
    name, _, shape = min(layers, key=lambda layer: layer[1])
    is_plain = all(len(each) == 2 and each[0] == shape[0] for _, _, each in layers)
    is_plain = is_plain and not any(map(_MIXES_ROWS.search, names))
    return Batch(shape[0], 0, name.startswith("Convolution") or is_plain or attention == {shape[0]})
