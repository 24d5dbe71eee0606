"""Checks what operators give, in forward and in backward, and finds the first that went wrong.

An operator that also gives NaN or infinity in steps that end well, as a mask does, is no suspect.
"""

import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import isfinite, isinf, prod
from operator import itemgetter
from types import FrameType
from typing import Any

import torch

from stepscope.job.backends.backend import recorded_nodes
from stepscope.job.numerics import tensors
from stepscope.job.numerics.tensors import Extremes
from stepscope.job.sampling.stacks import describe
from stepscope.job.step_counter import counter
from stepscope.job.step_selection import selection
from stepscope.store.numerics import GRADIENT_STAYS, LOSS_STAYS, Fault, Number, number
from stepscope.store.samples import Frame

# From finite numbers these make others only by overflow, so the watch passes over large ones.
_HARMLESS = re.compile(
    r"(r?add|r?sub|iadd|isub|[ir]?mul|neg|abs|sum|linear|r?matmul|b?mm|addmm|baddbmm|einsum|conv.*"
    r"|embedding.*|.*dropout|.*elu6?|silu|tanh|sigmoid|.*pool.*|.*(layer|batch|group|rms)_?norm.*"
    r"|cat|stack|to|tocopy|type(_as)?|float|bfloat16|contiguous|clone|.*view|reshape|flatten|t"
    r"|transpose|permute|expand|(un)?squeeze|select|slice|split.*|chunk|unbind|getitem|index.*"
    r"|clamp.*|clip|copy|lerp|gather|pad|repeat.*|where|masked_?fill|tri[lu]"
    r"|(rand[n]?|zeros|ones|full)(_like)?)"
)
# Their gradients are bounded, though their results can be NaN.
_HARMLESS_BACKWARD = re.compile(r"(Log|Safe)?SoftmaxBackward\d|NllLoss(2D)?Backward\d")
# These nodes only give a gradient another shape.
_RESHAPES = re.compile(
    r"(\w*View|Reshape\w*|T|Transpose|Permute|(Uns|S)queeze|Clone|Select)Backward\d"
)
# Their results hold whatever the memory did, or are not results at all.
_NOT_CHECKED = re.compile(r"(new_)?empty.*|resize.*|get|set|.*storage|requires_grad|detach")
# Below this many elements a check costs little more than the call.
_SMALL = 1 << 15
_MOST_CHECKS, _DEEPEST = 50_000, 60
_MOST_SAVED_BYTES = 256 << 20
MODEL_INPUT, _INCOMING = "the model's input", "the incoming gradient"
# The operator, the module's address, and the stack with the innermost call first.
Site = tuple[str, int, tuple[tuple[Any, int, object], ...]]
Labelled = Sequence[tuple[str, Any]]


@dataclass
class OutputCheck:
    site: Site
    is_backward: bool
    outputs: list[Extremes]
    inputs: list[Extremes]
    # Its first input has been overwritten, or the job has passed it an infinity on purpose.
    may_be_a_mask: bool
    # The last site before it, where others have been passed over since.
    checked_before: Site | None
    has_only_data: bool = False
    files: list[bytes | None] = field(default_factory=list)

    @property
    def output(self) -> Extremes | None:
        return next((each for each in self.outputs if each.oddity), None)

    @property
    def habit(self) -> tuple[Site, bool, str]:
        return self.site, self.is_backward, self.output.oddity if self.output else ""

    @property
    def has_a_bad_saved_input(self) -> bool:
        return any(e.oddity == "nan" and e.summary.label != _INCOMING for e in self.inputs)

    @property
    def has_made_it(self) -> bool:
        """Tells whether the operator itself has made the bad value.

        An operator in place has overwritten the input that would tell.
        """
        is_unsure = self.site[0].endswith("_") and _is_harmless(self.site[0])
        return not (is_unsure or self.is_backward or any(each.oddity for each in self.inputs))

    @property
    def is_a_suspect(self) -> bool:
        oddity = self.habit[2]
        passes_on = self.may_be_a_mask or any(each.oddity for each in self.inputs)
        is_a_fill = self.may_be_a_mask and not any(each.oddity == "nan" for each in self.outputs)
        is_a_mask = (oddity == "-inf" and passes_on) or (is_a_fill and self.site[0][-1] != "_")
        return bool(oddity) and (self.is_backward or not is_a_mask)


@cache
def plain_name(name: str) -> str:
    """Gives "div" for `__div__`, `div_` and `DivBackward0`."""
    return re.sub(r"Backward\d*$", "", name.rpartition("::")[2]).strip("_").lower()


@cache
def is_checked(name: str) -> bool:
    return not _NOT_CHECKED.fullmatch(plain_name(name))


@cache
def _is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(plain_name(name)) or _HARMLESS_BACKWARD.fullmatch(name))


@cache
def _only_reshapes(name: str) -> bool:
    return _RESHAPES.fullmatch(name) is not None


@cache
def _saved_names(kind: type) -> list[str]:
    return [name[len("_raw_saved_") :] for name in dir(kind) if name.startswith("_raw_saved_")]


def _is_a_view_of(output: Any, args: Sequence[Any]) -> bool:
    # Such a view has nothing new, and may be of memory that the job has yet to fill.
    base = output._base
    return base is not None and any(base is e or base is e._base for e in tensors.within(args, 1))


def site_here(operator: str, module: int) -> Site:
    calls: list[tuple[Any, int, object]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(calls) < _DEEPEST:
        name = frame.f_globals.get("__name__")
        if type(name) is not str or not name.startswith(("torch.", "stepscope.")):
            calls.append((frame.f_code, frame.f_lasti, name))
        frame = frame.f_back
    return operator, module, tuple(calls)


def stack_of(site: Site) -> list[Frame]:
    return [describe(*call) for call in reversed(site[2])]


def nodes_from(roots: Iterable[Any]) -> Iterator[Any]:
    nodes = [node for node in roots if node is not None]
    seen = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


class OperatorChecks:
    """Its calls come under `tensors.unseen`."""

    def __init__(self, *, checks_all: bool, saves_tensors: bool) -> None:
        self.checks_all, self._saves_tensors = checks_all, saves_tensors
        self._checks: list[OutputCheck] = []
        self._habits: set[tuple[Site, bool, str]] = set()
        # The sequence numbers of the autograd nodes that each checked call has made.
        self._made: list[tuple[int, int, Site]] = []
        self._next_node = recorded_nodes()
        self._last_site: Site | None = None
        self._has_passed_over = False
        # How many checks there were as backward last ended, and the last step's suspect after it.
        self._until_backward = 0
        self._late_in_the_last_step: OutputCheck | None = None

    def wants(self, operator: str, tensor: Any) -> bool:
        """Tells whether an operator's output is to be checked.

        Half precision overflows in any operator.
        """
        return (
            self.checks_all
            or not _is_harmless(operator)
            or tensor.dtype is torch.float16
            or tensor.numel() <= _SMALL
        )

    def wants_node(self, node: Any, *, is_placed: bool) -> bool:
        """Tells whether a backward node is to be checked.

        A node is placed if a checked call has made it. Custom and compiled ones never are.
        """
        if self.checks_all or isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if not is_placed or _only_reshapes(name := type(node).__name__):
            return False
        if not _is_harmless(name):
            return True
        given = next(iter(getattr(node, "_input_metadata", ())), None)
        if given is None or given.is_nested_tensor:
            return False
        return bool(given.dtype is torch.float16 or prod(given.shape) <= _SMALL)

    def pass_over(self) -> None:
        self._next_node, self._has_passed_over = recorded_nodes(), True

    def forward(
        self, site: Site, outputs: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        first, self._next_node = self._next_node, recorded_nodes()
        if first < self._next_node and len(self._made) < _MOST_CHECKS:
            self._made.append((first, self._next_node, site))
        in_place = bool(args and outputs) and outputs[0] is args[0] and site[0] != MODEL_INPUT

        def inputs() -> Labelled:
            labelled = [*((f"input {n}", arg) for n, arg in enumerate(args)), *kwargs.items()]
            return labelled[in_place:]

        fills = any(type(each) is float and isinf(each) for each in (*args, *kwargs.values()))
        is_new = in_place or site[0] == MODEL_INPUT
        fresh = [each for each in outputs if is_new or not _is_a_view_of(each, args)]
        may_be_a_mask = fills or (in_place and _is_harmless(site[0]))
        self._check(site, fresh, inputs, is_backward=False, may_be_a_mask=may_be_a_mask)

    def site_of(self, node: Any) -> Site | None:
        number = node._sequence_nr()
        index = bisect_right(self._made, number, key=itemgetter(0)) - 1
        return self._made[index][2] if index >= 0 and number < self._made[index][1] else None

    def backward(self, node: Any, site: Site | None, given: Any, computed: Any) -> None:
        name: str = node.name()
        kind: Any = type(node)

        def inputs() -> Labelled:
            labelled = [(_INCOMING, each) for each in given]
            for saved in _saved_names(kind):
                # To unpack what a hook has packed would recompute it, or fetch it back.
                if getattr(getattr(node, f"_raw_saved_{saved}"), "unpack_hook", True) is None:
                    label = "its input" if saved == "self" else f"its {saved}"
                    labelled.append((label, getattr(node, f"_saved_{saved}")))
            return labelled

        found = (each for each in map(tensors.local, computed) if each is not None)
        if outputs := [each for each in found if self.wants(name, each)]:
            site = (name, *site[1:]) if site else (name, 0, ())
            self._check(site, outputs, inputs, is_backward=True, may_be_a_mask=False)

    def _check(
        self,
        site: Site,
        outputs: list[Any],
        inputs: Callable[[], Labelled],
        *,
        is_backward: bool,
        may_be_a_mask: bool,
    ) -> None:
        if not (outputs := [each for each in map(tensors.local, outputs) if each is not None]):
            return
        is_unsure = self._has_passed_over or (is_backward and not self.checks_all)
        before = self._last_site if is_unsure else None
        self._last_site, self._has_passed_over = site, False
        waits = self.checks_all or self._saves_tensors or outputs[0].is_cpu
        if len(self._checks) >= _MOST_CHECKS or (waits and all(map(tensors.is_finite, outputs))):
            return
        extremes = [Extremes("its output", each) for each in outputs]
        check = OutputCheck(site, is_backward, extremes, [], may_be_a_mask, before)
        if waits:
            Extremes.fetch(extremes)
        is_the_first = waits and not any(
            each.is_backward == check.is_backward for each in self._suspects()
        )
        self._checks.append(check)
        if waits and (check.habit in self._habits or not is_the_first):
            check.may_be_a_mask = True
            return
        found = [
            (label, tensor)
            for label, value in inputs()
            for tensor in map(tensors.local, tensors.within(value, 1))
            if tensor is not None
        ]
        check.inputs = [Extremes(*each) for each in found]
        check.has_only_data = not any(tensor.requires_grad for _, tensor in found)
        if waits:
            Extremes.fetch(check.inputs)
        if waits and check.is_a_suspect:
            read = [*outputs, *(tensor for _, tensor in found)]
            for each, tensor in zip([*extremes, *check.inputs], read, strict=True):
                each.count(tensor)
            if self._saves_tensors:
                check.files = [
                    tensors.as_npy(each) if 4 * each.numel() <= _MOST_SAVED_BYTES else None
                    for _, each in found
                ]

    def _suspects(self) -> Iterator[OutputCheck]:
        return (c for c in self._checks if c.is_a_suspect and c.habit not in self._habits)

    def _fetch(self) -> None:
        Extremes.fetch([each for c in self._checks for each in (*c.outputs, *c.inputs)])

    def first_fault(self, *, is_backward: bool) -> OutputCheck | None:
        self._fetch()
        return next((each for each in self._suspects() if each.is_backward == is_backward), None)

    def went_back(self) -> None:
        self._until_backward = len(self._checks)

    def since_the_last_good_pass(self, *, step_has_ended: bool) -> OutputCheck | None:
        """Gives what has spoiled gradients or weights outside forward and backward, if anything."""
        self._fetch()
        first = self._late() if step_has_ended else self._late_in_the_last_step
        first = first or next(self._suspects(), None)
        return first if first is not None and first.has_made_it else None

    def _late(self) -> OutputCheck | None:
        late = set(map(id, self._checks[self._until_backward :]))
        return next((each for each in self._suspects() if id(each) in late), None)

    def end_step(self, *, went_well: bool) -> None:
        self._fetch()
        self._late_in_the_last_step, self._until_backward = self._late(), 0
        if went_well and len(self._habits) < _MOST_CHECKS:
            self._habits.update(check.habit for check in self._checks if check.output)
        self._checks, self._made, self._last_site = [], [], None


_SETTINGS = ("lr", "eps", "weight_decay", "momentum")


@dataclass
class FaultEvidence:
    """It has addresses where the fault will have names."""

    fault: Fault
    check: OutputCheck | None = None
    parameter: int = 0


class StepJudge:
    """Tells a step that went wrong from one that did not, and keeps the evidence of the first.

    Its calls come under `tensors.unseen`.
    """

    def __init__(self, checks: OperatorChecks) -> None:
        self._checks = checks
        self.passes = 0
        # Of the first bad steps that the job got over, and of those that go on.
        self._survived: FaultEvidence | None = None
        self._present: FaultEvidence | None = None
        self._is_bad = self._has_gone_back = False
        self._last_update: tuple[int, Site, dict[str, Number]] | None = None

    @property
    def evidence(self) -> list[FaultEvidence]:
        return [each for each in (self._present, self._survived) if each is not None]

    @property
    def is_done(self) -> bool:
        if self._present is None:
            return False
        fault = self._present.fault
        stays = GRADIENT_STAYS if fault.phase == "backward" else LOSS_STAYS
        return fault.spoiled_the_weights or fault.steps >= stays

    def went_back(self, roots: Any, *, has_finite_gradients: bool) -> None:
        losses = [each for each in map(tensors.local, tensors.within(roots)) if each is not None]
        has_a_finite_loss = all(tensors.is_finite(each) for each in losses if each.numel() == 1)
        if not (has_a_finite_loss and has_finite_gradients):
            earlier = self._present
            if earlier is None:
                self._present = self._find(is_backward=has_a_finite_loss)
            elif not self._is_bad and not self.is_done and earlier.fault.phase == "backward":
                # A scaler's first skips are plain overflows. The cause is what outlasts them.
                self._present = self._find(is_backward=has_a_finite_loss)
                if (fault := self._present.fault).phase == "backward":
                    fault.step, fault.steps = earlier.fault.step, earlier.fault.steps
            self._is_bad = True
        self._checks.went_back()
        self.passes, self._has_gone_back = self.passes + 1, True

    def note_update(self, optimizer: Any) -> None:
        group: dict[str, Any] = next(iter(optimizer.param_groups), {})
        settings = {n: number(group[n]) for n in _SETTINGS if type(group.get(n)) in (int, float)}
        site = site_here(f"{type(optimizer).__name__}.step", 0)
        self._last_update = counter.count, site, settings

    def end_step(self) -> None:
        if self._checks.checks_all and self._has_gone_back and not (self._is_bad or self.is_done):
            # The watch finds this out a step later, at no cost.
            weight = _first_bad_weight()
            self._present = self._present if weight is None else self._of_the_weights(weight, True)
        if self._is_bad and self._present is not None:
            self._present.fault.steps += 1
            self._present.fault.spoiled_the_weights |= _first_bad_weight() is not None
        elif self._has_gone_back and self._present is not None and not self.is_done:
            is_worse = self._survived is None or self._survived.fault.phase == "backward"
            self._survived, self._present = self._present if is_worse else self._survived, None
        self._checks.end_step(went_well=self._has_gone_back and not self._is_bad)
        self._is_bad = self._has_gone_back = False

    def end_in_mid_step(self) -> None:
        """Judges a step that the job never finishes.

        Many jobs end at their first NaN, before that reaches a loss.
        """
        if self._present is None and self._checks.first_fault(is_backward=False) is not None:
            self._present = self._find(is_backward=False)

    def _find(self, *, is_backward: bool) -> FaultEvidence:
        if (weight := _first_bad_weight()) is not None:
            return self._of_the_weights(weight, False)
        check = self._checks.first_fault(is_backward=is_backward)
        if check is not None and is_backward and check.has_a_bad_saved_input:
            # The loss has left it out, but the gradient of a weight has not.
            made_by = self._checks.first_fault(is_backward=False)
            check = made_by if made_by and made_by.site[1:] != check.site[1:] else check
        is_backward = check.is_backward if check else is_backward
        fault = Fault(counter.count, "backward" if is_backward else "forward")
        return _at(check, fault) if check else FaultEvidence(fault)

    def _of_the_weights(self, weight: Any, step_has_ended: bool) -> FaultEvidence:
        fault = Fault(counter.count, "earlier", spoiled_the_weights=True)
        if self.passes and self._last_update is not None:
            if check := self._checks.since_the_last_good_pass(step_has_ended=step_has_ended):
                fault.step, fault.phase = self._last_update[0], "update"
                return _at(check, fault)
            fault.step, site, fault.settings = self._last_update
            fault.phase, fault.operator, fault.stack = "update", site[0], stack_of(site)
        extremes = Extremes("a weight", values := tensors.local(weight))
        Extremes.fetch([extremes])
        extremes.count(values)
        fault.output = extremes.summary
        return FaultEvidence(fault, parameter=id(weight))


def _at(check: OutputCheck, fault: Fault) -> FaultEvidence:
    fault.operator, fault.stack = check.site[0], stack_of(check.site)
    fault.inputs, fault.has_only_data = [e.summary for e in check.inputs], check.has_only_data
    fault.output = check.output.summary if check.output else None
    fault.checked_before = stack_of(check.checked_before) if check.checked_before else None
    return FaultEvidence(fault, check)


def _first_bad_weight() -> Any:
    trained = (each for each in selection.parameters() if each.requires_grad)
    weights = [(each, values) for each in trained if (values := tensors.local(each)) is not None]
    norms = tensors.norms([values for _, values in weights])
    return next((each[0] for each, n in zip(weights, norms, strict=True) if not isfinite(n)), None)
