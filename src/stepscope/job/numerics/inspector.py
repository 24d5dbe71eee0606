"""Hooks a job's operators, modules, backward passes and optimizers, for a look at their values.

It uses a torch function mode. A dispatch mode would make torch take other formulas in backward.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from math import isfinite, sqrt
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from stepscope.errors import describe
from stepscope.job import patching
from stepscope.job.backends import device_access, ranges
from stepscope.job.backends.backend import inside_backward
from stepscope.job.backends.training_calls import patch_backward
from stepscope.job.numerics import operators, parameters, tensors
from stepscope.job.numerics.operators import MODEL_INPUT, OperatorChecks, Site, StepJudge, site_here
from stepscope.job.patching import Patch, patch
from stepscope.job.step_counter import meter
from stepscope.job.step_selection import selection
from stepscope.store.numerics import Size
from stepscope.util.signal_errors import is_the_jobs
from stepscope.util.unpatched import get_ident

# They give the values of a tensor without its graph.
_CUTS = {"detach", "data", "item", "numpy", "tolist", "tensor", "float", "argmax", "long", "int"}
# In evaluation they take a fused path, with other rounding, unless a mode is on.
_FUSED = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)
_COMPILER, _AUTOGRAD_COMPILER = "torch._dynamo.eval_frame", "torch._dynamo.compiled_autograd"
_ENTERS_COMPILED_CODE = "_maybe_set_eval_frame"


_MOST_CALLERS = 20_000
# It must stay on one line, which stands for the caller's.
_call: Callable[..., Any] = lambda func, args, kwargs: func(*args, **kwargs)  # noqa: E731
_lingering: list["Inspector"] = []


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, inspector: "Inspector") -> None:
        self.inspector = inspector
        # By the address of the code, which is kept so that no other gets it. To hash code is slow.
        self._callers: dict[tuple[int, int], tuple[Callable[..., Any], CodeType]] = {}

    @patching.never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if patching.is_tracing():
            return func(*args, **(kwargs or {}))
        result = self._like_its_caller()(func, args, kwargs or {})
        if self.inspector.sees_operators:
            self.inspector.on_operator(func, args, kwargs or {}, result)
        return result

    @patching.never_compiled
    def _like_its_caller(self) -> Callable[..., Any]:
        """Gives `_call` with the caller's module and line, by which warnings are filtered."""
        frame = sys._getframe(1).f_back
        if frame is not None and frame.f_code.co_name == "handle_torch_function":
            frame = frame.f_back and frame.f_back.f_back
        if frame is None or len(self._callers) > _MOST_CALLERS:
            return _call
        if (key := (id(frame.f_code), frame.f_lasti)) not in self._callers:
            code = _call.__code__.replace(
                co_filename=frame.f_code.co_filename,
                co_name=frame.f_code.co_name,
                co_firstlineno=frame.f_lineno or 1,
            )
            call = patching.never_compiled(FunctionType(code, frame.f_globals))
            self._callers[key] = call, frame.f_code
        return self._callers[key][0]


class Inspector:
    def __init__(self, *, checks_all: bool, saves_tensors: bool, measures: bool) -> None:
        # With `measures`, it also follows the modules' sizes and the parameters.
        self._checks = OperatorChecks(checks_all=checks_all, saves_tensors=saves_tensors)
        self.judge = StepJudge(self._checks)
        self.parameters = parameters.Parameters() if measures else None
        # By the modules' addresses: which called each, and the sizes of its output and gradient.
        self.callers: dict[int, int] = {}
        self.activations: dict[int, Size] = {}
        self.gradients: dict[int, Size] = {}
        self.met_compiled_code = self.sees_operators = self._is_on = self._is_updating = False
        self.notes: list[str] = []
        self._mode, self._thread = _Mode(self), get_ident()
        self._hooks, self._module_hooks = ExitStack(), ExitStack()
        self._module_patch, self._is_pushed, self._fused_depth = Patch(None, None), False, 0
        self._called: list[int] = []
        # By an autograd node's number and the place of its output: the modules that return it.
        self._outputs: dict[tuple[int, int], list[int]] = {}
        self._cut_nodes: set[int] = set()
        self._leaves: dict[int, Any] = {}
        # The address of the frame through which the thread has entered compiled code.
        self._compiled_from = 0

    # Turning it on and off.

    def start(self) -> None:
        self._is_on, meter.inspector, self._module_patch.on = True, self, False
        patch_backward(self._hooks, self._wrap_backward)
        if self.parameters is not None:
            patch(self._hooks, torch.nn.Module, "register_parameter", self._wrap_registration)
        if hasattr(compiler := sys.modules.get(_COMPILER), _ENTERS_COMPILED_CODE):
            patch(self._hooks, compiler, _ENTERS_COMPILED_CODE, self._wrap_compiler)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_globals.get("__name__") == _COMPILER:
                self._compiled_from, self.met_compiled_code = id(frame), True
            frame = frame.f_back
        self._resume()

    def stop(self) -> None:
        self._is_on = self.sees_operators = False
        if meter.inspector is self:
            meter.inspector = None
        self._hooks.close()
        self._module_hooks.close()
        if self._is_pushed and self not in _lingering:
            _lingering.append(self)
        take_modes_off()

    def _resume(self) -> None:
        if not self._is_on or self._compiled_from or get_ident() != self._thread:
            return
        if self._fused_depth:
            return
        if not self._module_patch.on:  # A compilation takes it off.
            self._module_hooks.close()
            ranges.patch_module_call(self._module_hooks, self._wrap_module)
        if not self._is_pushed and not inside_backward() and self._may_push():
            torch._C._push_on_torch_function_stack(self._mode)
            self._is_pushed = True
        self.sees_operators = self._is_pushed

    def _may_push(self) -> bool:
        # The end of a `with` block of the job's would take our mode off, in place of its own.
        modes = torch.overrides._get_current_function_mode_stack()
        if any(type(mode).__name__ != "DeviceContext" for mode in modes):
            return False
        utilities = sys.modules.get("torch._dynamo.utils")
        has_compiled = utilities is not None and utilities.counters.get("frames")
        self.met_compiled_code |= bool(has_compiled)
        return hasattr(sys.modules.get(_COMPILER), _ENTERS_COMPILED_CODE) or not has_compiled

    def _suspend(self) -> bool:
        # Inside the mode's own call it is off the stack, and torch will put it back.
        self.sees_operators = False
        modes = torch.overrides._get_current_function_mode_stack() if self._is_pushed else []
        if any(mode is self._mode for mode in modes) and not inside_backward():
            for _ in modes:
                torch._C._pop_torch_function_stack()
            for mode in modes:
                if mode is not self._mode:
                    torch._C._push_on_torch_function_stack(mode)
            self._is_pushed = False
        return not self._is_pushed

    def look(self, call: Callable[..., Any], *args: Any, even_if_off: bool = False) -> None:
        """Makes one of our checks. Our own failure ends the look, and never the job."""
        if not (self._is_on or even_if_off):
            return
        if device_access.graph_captures_underway or not tensors.can_be_read_now():
            return
        try:
            with tensors.unseen():
                call(*args)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if is_the_jobs(error):
            raise error
        self._is_on = self.sees_operators = False
        self.notes.append(f"The look at the values ended early: {describe(error)}.")

    def end_step(self) -> None:
        self.look(self.judge.end_step)
        self._outputs.clear()
        self._is_updating = False
        self._resume()

    @property
    def is_done(self) -> bool:
        return not self._is_on or self.judge.is_done

    # Operators.

    def on_operator(self, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        try:
            self._check(func, args, kwargs, result)
        except Exception as error:
            self._give_up(error)

    def _check(self, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            if (
                self.parameters is None
                or (name := getattr(func.__self__, "__name__", "")) != "data"
            ):
                return
        elif self.parameters is None and not isinstance(result, torch.Tensor | tuple):
            return
        if get_ident() != self._thread or (self._is_updating and not torch.is_grad_enabled()):
            return
        if self.parameters is not None and operators.plain_name(name) in _CUTS and args:
            self.look(self._note_cut, name, args[0], result)
        if name == "data" or not operators.is_checked(name) or inside_backward():
            return
        if not tensors.can_be_read_now():
            return
        with torch._C.DisableTorchFunction():
            given = [result] if type(result) is torch.Tensor else tensors.within(result, 1)
            outputs = [each for each in given if each.is_floating_point()]
            is_wanted = outputs and self._checks.wants(name, outputs[0])
        if is_wanted:
            self.look(self._checks.forward, site_here(name, self._module), outputs, args, kwargs)
        elif outputs:
            self._checks.pass_over()

    @property
    def _module(self) -> int:
        return self._called[-1] if self._called else 0

    def _note_cut(self, name: str, source: Any, result: Any) -> None:
        if self.parameters is None or getattr(result, "grad_fn", None) is not None:
            return
        roots = [each.grad_fn for each in tensors.within(source, 1) if each.grad_fn is not None]
        if roots := [each for each in roots if each._sequence_nr() not in self._cut_nodes]:
            self._cut_nodes.update(each._sequence_nr() for each in roots)
            site = site_here(name, self._module)
            for node in operators.nodes_from(roots):
                if (leaf := getattr(node, "variable", None)) is not None:
                    self.parameters.cut_at.setdefault(id(leaf), site)

    # Modules.

    def _wrap_module(self, applied: Patch) -> Callable[..., Any]:
        original, self._module_patch = applied.original, applied

        @patching.never_compiled
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if patching.is_tracing() or not applied.on or self._compiled_from:
                return original(module, *args, **kwargs)
            if get_ident() != self._thread:
                return original(module, *args, **kwargs)
            depth, is_fused = len(self._called), isinstance(module, _FUSED) and not module.training
            try:
                self._enter(id(module), (args, kwargs))
                if is_fused and not self._fused_depth:
                    self._fused_depth = depth + 1
                    self._suspend()
                result = original(module, *args, **kwargs)
                if self.parameters is not None:
                    self.look(self._measure, module, result, _is_in_a_custom_function())
                return result
            finally:
                del self._called[depth:]
                if self._fused_depth == depth + 1:
                    self._fused_depth = 0
                    self._left_unseen_code()

        return forward

    def _enter(self, module: int, inputs: Any) -> None:
        self.callers.setdefault(module, self._module)
        self._called.append(module)
        if len(self._called) == 1 and not inside_backward():
            self._resume()
            self.look(self._check_inputs, module, inputs)

    def _check_inputs(self, module: int, inputs: Any) -> None:
        if given := tensors.within(inputs, 3):
            self._checks.forward(site_here(MODEL_INPUT, module), given, given, {})

    def _measure(self, called: Any, result: Any, has_no_graph: bool) -> None:
        module = id(called)
        if has_no_graph and self.parameters is not None:
            for parameter in vars(called)["_parameters"].values():
                self.parameters.cut_at.setdefault(id(parameter), site_here("apply", module))
        for output in tensors.within(result)[:1]:
            if (values := tensors.local(output)) is not None:
                _keep_the_larger(self.activations, module, tensors.size_of(values))
                if output.grad_fn is not None:
                    key = output.grad_fn._sequence_nr(), output.output_nr
                    self._outputs.setdefault(key, []).append(module)

    def _wrap_registration(self, applied: Patch) -> Callable[..., Any]:
        @patching.never_compiled
        @wraps(applied.original)
        def register(module: Any, name: str, param: Any) -> Any:
            if (
                not patching.is_tracing()
                and applied.on
                and self.sees_operators
                and param is not None
            ):
                patching.outside_compiler(self.look, self._note_registration, module, name, param)
            return applied.original(module, name, param)

        return register

    def _note_registration(self, module: Any, name: str, parameter: Any) -> None:
        if self.parameters is not None:
            self.parameters.note_made(parameter, module, name, site_here(name, self._module))

    def _wrap_compiler(self, applied: Patch) -> Callable[..., Any]:
        # With our mode on, compiled code would fail its guards and be compiled again.

        @patching.never_compiled
        def switch(callback: Any) -> Any:
            if applied.on and get_ident() == self._thread:
                if (caller := id(sys._getframe(1))) == self._compiled_from:
                    self._compiled_from = 0
                    patching.outside_compiler(self._left_unseen_code)
                elif callback is not None and not self._compiled_from:
                    self._compiled_from, self.met_compiled_code = caller, True
                    patching.outside_compiler(self._suspend)
            return applied.original(callback)

        return switch

    def _left_unseen_code(self) -> None:
        self._checks.pass_over()
        self._resume()

    # Backward, and the optimizers.

    def _wrap_backward(self, applied: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
        @patching.never_compiled
        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if patching.is_tracing() or not applied.on:
                return original(*args, **kwargs)
            is_outermost = not patching.outside_compiler(inside_backward)
            if is_outermost and get_ident() != self._thread:
                return original(*args, **kwargs)
            roots, handles = args[0] if args else kwargs.get("tensors"), list[Any]()
            try:
                patching.outside_compiler(self.look, self._hook_nodes, roots, handles)
                result = original(*args, **kwargs)
                if is_outermost:
                    patching.outside_compiler(self.look, self._went_back, roots)
                return result
            finally:
                patching.outside_compiler(self._unhook, handles, is_outermost)

        return backward

    def _hook_nodes(self, roots: Any, handles: list[Any]) -> None:
        # It would trace our hooks into its graph.
        if getattr(sys.modules.get(_AUTOGRAD_COMPILER), "compiled_autograd_enabled", False):
            self.met_compiled_code = True
            return
        for node in operators.nodes_from(each.grad_fn for each in tensors.within(roots)):
            if type(node).__name__ == "AccumulateGrad":
                if self.parameters is not None and isinstance(node.variable, torch.nn.Parameter):
                    self._leaves[id(node.variable)] = node.variable
                continue
            # Each thread numbers its own nodes.
            site = self._checks.site_of(node) if get_ident() == self._thread else None
            if self._checks.wants_node(node, is_placed=site is not None):
                after = self.look, self._after_node, node, site
                handles.append(node.register_hook(partial(patching.outside_compiler, *after)))

    def _after_node(self, node: Any, site: Site | None, computed: Any, given: Any) -> None:
        self._checks.backward(node, site, given, computed)
        for place, gradient in enumerate(given if self._outputs else ()):
            modules = self._outputs.get((node._sequence_nr(), place))
            if modules and (values := tensors.local(gradient)) is not None:
                size = tensors.size_of(values)
                for module in modules:
                    _keep_the_larger(self.gradients, module, size)

    def _unhook(self, handles: list[Any], is_outermost: bool) -> None:
        for handle in handles:
            handle.remove()
        if is_outermost:
            self._leaves.clear()

    def _went_back(self, roots: Any) -> None:
        known = list(({id(p): p for p in selection.parameters()} | self._leaves).values())
        gradients = {
            id(each): values
            for each in known
            if each.is_leaf and (values := tensors.local(each.grad)) is not None
        }
        norms = dict(zip(gradients, tensors.norms(list(gradients.values())), strict=True))
        self.judge.went_back(roots, has_finite_gradients=all(map(isfinite, norms.values())))
        for each in known if self.parameters is not None else ():
            norm = norms.get(id(each))
            rms = None if norm is None else norm / sqrt(gradients[id(each)].numel())
            self.parameters.note(each, rms)  # type: ignore[union-attr]

    def before_update(self, has_a_closure: bool) -> None:
        if get_ident() == self._thread:
            self._is_updating = True
            if not has_a_closure:
                self._suspend()

    def after_update(self, optimizer: Any) -> None:
        if get_ident() == self._thread and self._is_updating:
            self._is_updating = False
            self.look(self.judge.note_update, optimizer)
            if self.parameters is not None:
                self.look(self.parameters.note_update, optimizer)
            self._resume()


def _is_in_a_custom_function() -> bool:
    # Its forward builds no graph, though the job has not asked for that as with no_grad.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def take_modes_off() -> None:
    """Takes our torch function modes off this thread.

    Only its own thread can take a mode off, and not at every moment.
    """
    _lingering[:] = [e for e in _lingering if e._thread != get_ident() or not e._suspend()]


def _keep_the_larger(sizes: dict[int, Size], module: int, size: Size) -> None:
    if module not in sizes or not float(size.most) <= float(sizes[module].most):
        sizes[module] = size
