"""Saves the allocator's state when it refuses a request, before the job sees the error."""

import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

from stepscope.job.backends.backend import Backend, inside_backward
from stepscope.job.backends.registry import ACCELERATORS, current_backend
from stepscope.job.sampling import heap_scan, stacks
from stepscope.job.sampling.heap_scan import Reference
from stepscope.job.step_counter import counter
from stepscope.job.step_selection import selection
from stepscope.procfs.memory import resident_bytes
from stepscope.protocol.messages import AllocatorRefusal
from stepscope.store import trouble
from stepscope.store.trouble import Held, MemoryUse, ModuleMemory, OutOfMemory, shortened_stack
from stepscope.util.guard import guarded
from stepscope.util.signal_errors import ignoring

_KINDS = ("parameters", "gradients", "optimizer_state", "activations")
_MOST_LISTED, _MOST_NODES = 5, 20_000
_REPEATED = re.compile(r"\.\d+(?=\.)")


def memory_use_now(
    index: int | None = None,
    requested: int | None = None,
    frames: Iterable[FrameType] | None = None,
) -> MemoryUse:
    """Finds what holds the memory, at the moment when there is no more.

    Runs no operator, and no code of a tensor subclass. `frames` default to this thread's.
    """
    backend, torch = current_backend(), sys.modules["torch"]
    allocated = reserved = resident_bytes()
    if backend.runtime is not None:
        index = backend.runtime.current_device() if index is None else index
        stats = backend.runtime.memory_stats_as_nested_dict(index)
        allocated, reserved = (
            stats[f"{n}_bytes"]["all"]["current"] for n in ("allocated", "reserved")
        )
    census, largest = _Census(backend.device.lower(), index), list[Held]()
    with torch._C.DisableTorchFunction():
        found: list[Reference] = []
        with guarded(lambda why: None):  # The totals do without the variables.
            found += heap_scan.reachable(frames)
            census.name_the_parameters(found)
        census.count_the_model()
        with guarded(lambda why: None):
            # A mapped file may be far larger than what is in memory.
            largest = [e for e in census.largest_variables(found) if e.bytes <= allocated]
            # Backward's threads free what is saved, and need no GIL for that.
            if not inside_backward():
                census.count_the_activations(found)
    name = backend.device if index is None else f"{backend.device} {index}"
    parameters, gradients, state, activations = map(census.total, _KINDS)
    used = MemoryUse(name, parameters, gradients, state, allocated, reserved, requested)
    used.activations, used.modules, used.largest = activations, census.modules(), largest
    return used


class _Census:
    def __init__(self, device: str, index: int | None) -> None:
        self._device, self._index, self._torch = device, index, sys.modules["torch"]
        self._sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # Each parameter with its module's name, by its id, and the storages that are counted.
        self._parameters: dict[int, tuple[Any, str]] = {}
        self._counted: set[int] = set()

    def total(self, kind: str) -> int:
        return sum(sizes[kind] for sizes in self._sizes.values())

    def modules(self) -> list[ModuleMemory]:
        names = sorted(filter(None, self._sizes), key=lambda name: -self._sizes[name].total())
        return [ModuleMemory(n, *(self._sizes[n][k] for k in _KINDS)) for n in names[:_MOST_LISTED]]

    def name_the_parameters(self, found: list[Reference]) -> None:
        for each in found:
            if issubclass(type(each.value), self._torch.nn.Module):
                own = vars(each.value).get("_parameters")
                for parameter in list(dict.values(own)) if issubclass(type(own), dict) else ():
                    name = _REPEATED.sub(".*", each.path)
                    self._parameters.setdefault(id(parameter), (parameter, name))

    def count_the_model(self) -> None:
        states = []
        for optimizer in selection.optimizers():
            states += list(vars(optimizer).get("state", {}).items())
            for group in list(vars(optimizer).get("param_groups", ())):
                for parameter in list(group["params"]):
                    self._parameters.setdefault(id(parameter), (parameter, ""))
        for parameter, module in self._parameters.values():
            self._count(module, "parameters", parameter)
            if parameter is not None and parameter.is_leaf:
                self._count(module, "gradients", parameter.grad)
        for parameter, state in states:
            for value in list(state.values()) if isinstance(state, dict) else ():
                self._count(self._module_of(parameter), "optimizer_state", value)

    def largest_variables(self, found: list[Reference]) -> list[Held]:
        """Leaves out the model's own, and what a container before it already has."""
        held, listed = [], set(self._counted)
        for each in found:
            with ignoring(*heap_scan.UNREADABLE):
                kind, size = heap_scan.container_type(each.value), 0
                if storage := self._storage_here(each.value):
                    size, what = storage[1] if storage[0] not in listed else 0, _shape(each.value)
                    listed.add(storage[0])
                elif kind and not any(heap_scan.parts_of(each.value)):
                    items = heap_scan.last_items(each.value)
                    inner = [s[0] for i in items for s in map(self._storage_here, i) if s]
                    is_here = not listed.issuperset(inner) or (not inner and self._device == "cpu")
                    size = kind.__len__(each.value) * heap_scan.bytes_each(items) if is_here else 0
                    what = f"{kind.__len__(each.value):,} entries"
                if size:
                    code = each.variable.function
                    held.append(Held(each.path, code.co_name if code else "", what, size))
        return sorted(held, key=lambda each: -each.bytes)[:_MOST_LISTED]

    def count_the_activations(self, found: list[Reference]) -> None:
        # What a node saves counts for the module whose parameter was last used before it.
        tensors = (e.value for e in found if issubclass(type(e.value), self._torch.Tensor))
        nodes = list(seen := {each.grad_fn for each in tensors} - {None})
        for node in nodes:
            if len(nodes) < _MOST_NODES:
                nodes += (new := {earlier for earlier, _ in node.next_functions} - seen - {None})
                seen |= new
        module = ""
        for node in sorted(nodes, key=lambda each: each._sequence_nr()):
            leaves = (getattr(earlier, "variable", None) for earlier, _ in node.next_functions)
            module = next(filter(None, map(self._module_of, leaves)), module)
            for tensor in _saved_by(node):
                self._count(module, "activations", tensor)

    def _module_of(self, parameter: Any) -> str:
        return "" if parameter is None else self._parameters.get(id(parameter), (None, ""))[1]

    def _count(self, module: str, kind: str, value: Any) -> None:
        if (storage := self._storage_here(value)) and storage[0] not in self._counted:
            self._counted.add(storage[0])
            self._sizes[module][kind] += storage[1]

    def _storage_here(self, value: Any) -> tuple[int, int] | None:
        if not issubclass(type(value), self._torch.Tensor):
            return heap_scan.storage_of(value) if self._device == "cpu" else None
        is_here = value.device.type == self._device and value.device.index in (None, self._index)
        return heap_scan.storage_of(value) if is_here else None


def _shape(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def _saved_by(node: Any) -> Iterator[Any]:
    # To unpack them could run the job's hooks. Older releases of torch offer nothing else.
    for name in (name for name in dir(type(node)) if name.startswith("_raw_saved_")):
        with ignoring(RuntimeError):
            saved = getattr(node, name)
            for each in saved if type(saved) is tuple else [saved]:
                yield getattr(each, "data", None)


# A search for a batch size, or for a convolution's workspace, is refused again and again.
_AT_ONCE, _THEN_EVERY_S = 3, 30.0


class OutOfMemoryObserver:
    def __init__(self, on_refusal: Callable[[AllocatorRefusal], None]) -> None:
        self._on_refusal = on_refusal
        self._attached = False
        self.on = True
        self._count = 0
        self._saved_at = 0.0

    def attach_when_initialised(self) -> None:
        for backend in ACCELERATORS:
            with guarded(lambda why: None):
                if backend.runtime is not None and backend.installed():
                    backend.when_initialised(partial(self._attach_to, backend))

    def attach(self) -> None:
        """Attaches to the allocator, once the job has initialised a device. It cannot be undone."""
        if not self._attached and (backend := current_backend()).runtime is not None:
            self._attach_to(backend)

    def _attach_to(self, backend: Backend) -> None:
        if self.on and not self._attached:
            self._attached = True
            with guarded(lambda why: None):
                backend.on_out_of_memory(self._refused)

    def _refused(self, device: int, requested: int, *_: int) -> None:
        """Notes a refusal, on the thread that asked.

        What it raises would take the place of the job's error.
        """
        self._count += 1
        if self.on and (self._count <= _AT_ONCE or monotonic() - self._saved_at > _THEN_EVERY_S):
            self._saved_at = monotonic()
            with guarded(lambda why: None):
                self._note(device, requested)

    def _note(self, device: int, requested: int) -> None:
        import pickle  # Not before torch has loaded it, since its C part imports by itself.

        frames, used = shortened_stack(stacks.of_this_thread()), memory_use_now(device, requested)
        event = OutOfMemory(trouble.VERSION, time.time(), counter.count, self._count, frames, used)
        snapshot = None
        with guarded(lambda why: None):
            snapshot = current_backend().memory_snapshot()
        self._on_refusal(AllocatorRefusal(event, pickle.dumps(snapshot) if snapshot else None))
