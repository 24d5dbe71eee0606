"""What becomes of each parameter in a window: its gradient, its optimizer, and whether it moves."""

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress, starmap
from math import sqrt
from typing import Any

import torch

from stepscope.job.numerics import tensors
from stepscope.job.numerics.operators import Site, stack_of
from stepscope.job.step_counter import counter
from stepscope.job.step_selection import selection
from stepscope.store.numerics import ParameterSummary, number

# A wrapper's name for the model inside it, which the job's own code does not use.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def instances_of(base: type) -> list[Any]:
    """Finds the instances of a class.

    No bytecode runs while the heap is listed, since another thread may be building a tuple.
    """
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    heap: list[Any] = []
    fill = map(heap.extend, starmap(gc.get_objects, [()]))
    wanted = compress(heap, map(set(kinds).__contains__, map(type, heap)))
    return list(chain(filter(None, fill), wanted, filter(None, starmap(heap.clear, [()]))))


class Names:
    """Names every module and parameter of the process by its path from an outermost module."""

    def __init__(self, callers: dict[int, int]) -> None:
        """`callers` has the modules that were called, in that order, and which called each."""
        self.all_modules = instances_of(torch.nn.Module)
        self.modules: dict[int, str] = {}
        # By the parameter: its name, and its module's class.
        self.parameters: dict[int, tuple[str, str]] = {}
        known = [each for each in self.all_modules if "_modules" in vars(each)]
        children = {id(child) for each in known for child in vars(each)["_modules"].values()}
        order, taken = {key: place for place, key in enumerate(callers)}, Counter[str]()

        def first_call(root: Any) -> int:
            return min(order.get(id(each), len(order)) for _, each in _walk(root, "", set()))

        for root in sorted((each for each in known if id(each) not in children), key=first_call):
            name = type(_unwrapped(root)).__name__
            taken[name] += 1
            name += f"#{taken[name]}" if taken[name] > 1 else ""
            if caller := self.modules.get(callers.get(id(root), 0)):
                name = f"{caller}.<unregistered {name}>"
            for path, module in _walk(root, name, set()):
                self.modules.setdefault(id(module), path)
                for key, parameter in vars(module)["_parameters"].items():
                    entry = f"{path}.{key}", type(module).__name__
                    self.parameters.setdefault(id(parameter), entry)


def _is_a_wrapper(module: Any) -> bool:
    children = list(vars(module)["_modules"])
    return len(children) == 1 and children[0] in _WRAPPED and not vars(module)["_parameters"]


def _unwrapped(module: Any) -> Any:
    return _unwrapped(*vars(module)["_modules"].values()) if _is_a_wrapper(module) else module


def _walk(module: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if module is not None and id(module) not in seen and "_modules" in vars(module):
        seen.add(id(module))
        yield path, module
        for key, child in list(vars(module)["_modules"].items()):
            yield from _walk(child, path if _is_a_wrapper(module) else f"{path}.{key}", seen)


@dataclass
class _Record:
    shape: Any
    digest: int
    sample: Any
    gradient_rms: float | None = None
    updates: int = 0
    updates_with_a_gradient: int = 0
    learning_rate: float | None = None


class Parameters:
    """It knows them by their addresses, since `swap_tensors` refuses one with a weak reference."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self.cut_at: dict[int, Site] = {}
        # Those that were made in the window. They may be freed before its end.
        self._new: dict[int, tuple[Site, tuple[str, str]]] = {}
        self._made: dict[int, Site] = {}
        self._short_lived: dict[Site, list[ParameterSummary]] = {}

    def note_made(self, parameter: Any, module: Any, name: str, site: Site) -> None:
        if id(parameter) not in self._records or id(parameter) in self._made:
            kind = type(module).__name__
            self._new[id(parameter)] = site, (f"<new {kind}>.{name}", kind)

    def note(self, parameter: Any, gradient_rms: float | None) -> None:
        """Records a parameter after a backward pass."""
        if (values := tensors.local(parameter)) is None:
            return
        record = self._records.get(key := id(parameter))
        if record is None or record.shape != values.shape or key in self._new:
            record = _Record(values.shape, tensors.digest(values), tensors.sample_of(values))
            self._records[key] = record
        if gradient_rms is not None:
            record.gradient_rms = max(gradient_rms, record.gradient_rms or 0)
        if key in self._new and gradient_rms is not None:
            self._made[key], name = self._new.pop(key)
            summary = _summary(parameter, values, record, name)
            summary.made_at = stack_of(self._made[key])
            self._short_lived.setdefault(self._made[key], []).append(summary)

    def note_update(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            rate = group.get("lr")
            rate = float(rate) if isinstance(rate, float | int | torch.Tensor) else None
            for parameter in group["params"]:
                if (record := self._records.get(id(parameter))) is not None:
                    record.updates += 1
                    record.updates_with_a_gradient += parameter.grad is not None
                    if rate is not None:
                        record.learning_rate = max(rate, record.learning_rate or 0)

    def summaries(self, names: Names) -> list[ParameterSummary]:
        owners = {
            id(parameter): selection.find(optimizer)
            for optimizer in selection.optimizers()
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        alive = {
            id(each): each for each in (*instances_of(torch.nn.Parameter), *selection.parameters())
        }
        replicas, found = _replicas_under_ddp(names.all_modules), []
        made = {self._made[key] for key in self._made if key in owners}
        for key, record in self._records.items():
            values = tensors.local(parameter := alive.get(key))
            if values is None or values.shape != record.shape:
                continue
            if key in self._made and key not in owners:
                continue
            unnamed = f"<shape {list(values.shape)}, in no module>", ""
            summary = _summary(parameter, values, record, names.parameters.get(key, unnamed))
            summary.replicas = replicas.get(key) or _replicas_on_a_mesh(parameter)
            summary.is_sharded = (
                type(parameter) is not torch.nn.Parameter
                or bool(vars(parameter).get("tensor_model_parallel"))
                or bool(vars(parameter).get("_fsdp_flattened"))
            )
            if (owner := owners.get(key)) is not None:
                summary.optimizer = owner.name
                if not owner.has_stepped and owner.streak_at < 0:
                    summary.optimizer_idle_for = counter.count - owner.born_at
            if record.gradient_rms is None and key in self.cut_at:
                summary.cut_at = stack_of(self.cut_at[key])
            found.append(summary)
        order = {name: place for place, (name, _) in enumerate(names.parameters.values())}
        found.sort(key=lambda each: order.get(each.name, len(order)))
        # What is made only once may be a lazy layer, which the job trains by other means.
        again = (each for site, each in self._short_lived.items() if site not in made and each[1:])
        return found + [each[0] for each in again]


def _summary(
    parameter: Any, values: Any, record: _Record, name: tuple[str, str]
) -> ParameterSummary:
    digest, moved = (
        tensors.digest(values),
        (tensors.sample_of(values) - record.sample).norm().item(),
    )
    size = record.sample.norm().item()
    return ParameterSummary(
        name=name[0],
        owner=name[1],
        shape=list(parameter.shape),
        dtype=tensors.dtype_name(values),
        is_frozen=not parameter.requires_grad,
        digest=digest,
        has_changed=digest != record.digest or moved > 0,
        update_ratio=number(moved / (size or sqrt(len(record.sample))) / max(record.updates, 1)),
        resolution=torch.finfo(values.dtype).eps / 2,
        gradient_rms=None if record.gradient_rms is None else number(record.gradient_rms),
        updates=record.updates,
        updates_with_a_gradient=record.updates_with_a_gradient,
        learning_rate=None if record.learning_rate is None else number(record.learning_rate),
    )


def _replicas_under_ddp(modules: list[Any]) -> dict[int, list[int]]:
    # Local SGD lets its replicas drift on purpose.
    found: dict[int, list[int]] = {}
    for wrapper in modules:
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            if "localSGD" in str([hook for hook, _ in vars(wrapper).get("_comm_hooks", ())]):
                continue
            ranks = sys.modules["torch.distributed"].get_process_group_ranks(wrapper.process_group)
            ignored = wrapper.parameters_to_ignore
            found |= {
                id(p): ranks for n, p in wrapper.module.named_parameters() if n not in ignored
            }
    return found


def _replicas_on_a_mesh(parameter: Any) -> list[int]:
    if type(parameter).__name__ != "DTensor":
        return []
    mesh = parameter.device_mesh
    places = zip(parameter.placements, mesh.get_coordinate(), strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in places)
    ranks: list[int] = sorted(mesh.mesh[index].flatten().tolist())
    return ranks if len(ranks) > 1 else []
