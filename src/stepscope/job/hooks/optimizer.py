"""The step source for jobs with an optimizer."""

import functools
import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from types import ModuleType
from typing import Any

from stepscope.job import patching
from stepscope.job.agent import lifecycle
from stepscope.job.backends import device_access, user_profiler
from stepscope.job.backends.backend import inside_backward, recorded_nodes
from stepscope.job.backends.registry import ACCELERATORS, current_backend
from stepscope.job.hooks import global_step
from stepscope.job.hooks.backward import AfterBackward
from stepscope.job.patching import FOR_GOOD, Patch, around, patch
from stepscope.job.step_counter import counter, meter, tick
from stepscope.job.step_selection import Candidate, selection
from stepscope.protocol.shared_memory import ValueKind, Word
from stepscope.util.guard import guarded
from stepscope.util.import_hooks import when_imported
from stepscope.util.stderr import say
from stepscope.util.unpatched import get_ident

_MARK = "_stepscope_hook"
_WRAPS = "_stepscope_wraps"


class _StepHook:
    """All that the wrapper of one class's `step` refers to.

    cloudpickle copies a script's class with its wrapper, and would copy the agent along. It gets
    None for this, and the copy of the wrapper only calls the method.
    """

    def __init__(self) -> None:
        self.dynamo, self.meter, self.clock, self.stepped = patching, meter, perf_counter, _stepped

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


_hooks: dict["weakref.ref[Any]", _StepHook] = {}
on_new_optimizer: list[Callable[[], None]] = []


def hook_optimizers(base: type) -> None:
    name = "_patch_step_function" if hasattr(base, "_patch_step_function") else "_hook_for_profile"
    patch(FOR_GOOD, base, name, around(_created))
    when_imported("torch._dynamo", _survive_dynamo_patch)
    user_profiler.watch(ACCELERATORS)


@patching.opaque
def _created(wrapped: Callable[[Any], Any], optimizer: Any) -> Any:
    result = wrapped(optimizer)
    patching.outside_compiler(_register, optimizer)
    return result


def _register(optimizer: Any) -> None:
    kind = type(optimizer)
    with guarded(lambda why: say(f"cannot count the steps of {kind.__name__}: {why}")):
        selection.register(optimizer, _hook_of(kind), recorded_nodes())
        for hook in on_new_optimizer:
            hook()
    lifecycle.watch_start_up()


def hook_existing(optimizer: Any) -> None:
    """Hooks an optimizer that was made before we came.

    A scheduler may hold the class's earlier `step`, so that is replaced too.
    """
    kind = type(optimizer)
    selection.register(optimizer, _hook_of(kind), nodes_before=-1)
    for cell in getattr(vars(optimizer).get("step"), "__closure__", None) or ():
        if cell.cell_contents is getattr(kind.step, _WRAPS).get(kind.step):
            cell.cell_contents = kind.step


def _hook_of(kind: Any) -> _StepHook:
    return getattr(kind.step, _MARK, None) or _wrap_step(kind)


def _wrap_step(kind: Any) -> _StepHook:
    # The callback runs no bytecode, unlike that of a WeakKeyDictionary.
    hook = _hooks.setdefault(weakref.ref(kind, _hooks.pop), _StepHook())
    inner = kind.step
    # The copy of a wrapper of ours is taken off, or they would pile up.
    inner = getattr(inner, _WRAPS, {}).get(inner, inner)

    # It uses no global name, so that a pickle of it needs nothing of ours.
    @functools.wraps(inner)
    def step(*args: Any, **kwargs: Any) -> Any:
        if hook is None:
            return inner(*args, **kwargs)
        tracing = hook.dynamo.is_tracing()
        began = 0.0 if tracing or not hook.meter.on else hook.clock()
        if (inspector := None if tracing else hook.meter.inspector) is not None:
            has_a_closure = any(map(callable, (*args[1:], *kwargs.values())))
            hook.dynamo.outside_compiler(inspector.before_update, has_a_closure)
        result = inner(*args, **kwargs)
        if inspector is not None:
            hook.dynamo.outside_compiler(inspector.after_update, args[0])
        if not (tracing and hook.dynamo.is_tracing() and hook.dynamo.must_stay_one_graph()):
            hook.stepped(args[0], hook, began)
        return result

    # Whoever peels off torch's own wrapper expects to find the optimizer's method under it.
    if getattr(inner, "hooked", False):
        step.__wrapped__ = getattr(inner, "__wrapped__", inner)
    vars(step).update({_MARK: hook, _WRAPS: {step: inner}})
    kind.step = step
    return hook


def _survive_dynamo_patch(module: ModuleType) -> None:
    # In torch 2.1, the first `torch.compile` peels the wrappers off every optimizer.

    def rewrap(wrapped: Callable[[], Any]) -> Any:
        result = wrapped()
        for kind in [reference() for reference in list(_hooks)]:
            if kind is not None and not hasattr(kind.step, _MARK):
                _wrap_step(kind)
        return result

    if sys.modules["torch"].__version__ < (2, 3):
        patcher = module.eval_frame.TorchPatcher
        patch(FOR_GOOD, patcher, "patch", lambda applied: staticmethod(around(rewrap)(applied)))


@patching.opaque
def _stepped(optimizer: Any, wrapper: object, began: float) -> None:
    selection.optimizer_calls += 1
    if selection.captured is not None and patching.outside_compiler(_hold, optimizer, wrapper):
        return
    if meter.on:
        # A closure's forward and backward, and an inner optimizer, have moved the mark.
        now, mark = perf_counter(), meter.mark
        meter.optimizer_s += now - (began if began > mark else mark)
        meter.mark = now
    if id(optimizer) == selection.driver_id and wrapper is selection.driver_wrapper:
        tick()
        return
    candidate = None if selection.pinned else selection.find(optimizer)
    if candidate is None or candidate.wrapper is not wrapper:
        return
    if candidate is selection.driver:
        AfterBackward.due = True
    elif selection.should_take_over(candidate) and patching.outside_compiler(
        _adopt, candidate, optimizer
    ):
        tick()


def count_as_stepped(optimizer: Any) -> None:
    if (candidate := selection.find(optimizer)) is not None:
        _stepped(optimizer, candidate.wrapper, perf_counter())


def _hold(optimizer: Any, wrapper: object) -> bool:
    # A step that is captured in a graph does not run yet. A capture may have failed half way.
    if (held := selection.captured) is None or not current_backend().capturing_a_graph():
        return False
    if (candidate := selection.find(optimizer)) is not None and candidate.wrapper is wrapper:
        held.append(candidate)
    return True


def _adopt(candidate: Candidate, optimizer: Any) -> bool:
    with guarded(lifecycle.switch_off):
        if _only_makes_its_state(candidate, optimizer):
            return False
        if outer := _enclosing_optimizer(optimizer):
            # Such as ZeroRedundancyOptimizer, whose step ends only after its inner optimizer's.
            outer.priority = max(outer.priority, candidate.priority + 0.5)
            candidate.streak = 0
            return False
        lifecycle.start_if_armed()
        is_new = selection.adopt(candidate, optimizer)
        taken = global_step.steps_taken(optimizer)
        selection.global_offset = None if taken is None else taken - counter.count - is_new
        if inside_backward():
            selection.driver_id = 0
            AfterBackward.install()
        return is_new
    return False


def _only_makes_its_state(candidate: Candidate, optimizer: Any) -> bool:
    # To load a checkpoint into it, a new one is stepped at a rate of zero, before any pass.
    if candidate.has_stepped or candidate.nodes_before != recorded_nodes():
        return False
    rates = [group.get("lr") for group in getattr(optimizer, "param_groups", ())]
    # To read a rate that is on the device would wait for it.
    return bool(rates) and all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates)


def _enclosing_optimizer(optimizer: Any) -> Candidate | None:
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals is globals() and frame.f_code.co_name == "step":
            outer = next(iter(frame.f_locals.get("args", ())), optimizer)
            if outer is not optimizer:
                return selection.find(outer)
        frame = frame.f_back
    return None


Finder = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_SCALERS = {
    "torch.amp.grad_scaler": "GradScaler",
    "torch.cuda.amp.grad_scaler": "GradScaler",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
    "torch_npu.npu.amp.grad_scaler": "GradScaler",
    "torch_npu.npu.amp.sharded_grad_scaler": "ShardedGradScaler _ShardedGradScaler",
}
_MEGATRON = "megatron.core.optimizer.optimizer"
_ours: list[Callable[..., Any]] = []


def hook_gradient_scalers() -> None:
    """Counts a step also when a gradient scaler skips the optimizer."""
    for module, names in _SCALERS.items():
        for name in names.split():
            when_imported(module, functools.partial(_hook_scaler, name, _given_optimizer))
    on_new_optimizer.append(_hook_megatron)


def _hook_megatron() -> None:
    """Hooks Megatron now and not at its import, since MindSpeed replaces these methods
    after that.
    """
    if (module := sys.modules.get(_MEGATRON)) is not None:
        for name in ("MixedPrecisionOptimizer", "ChainedOptimizer"):
            _hook_scaler(name, _wrapped_optimizer, module)


def _given_optimizer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if args[1:] else kwargs.get("optimizer")


def _wrapped_optimizer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    last = (vars(args[0]).get("chained_optimizers") or args[:1])[-1]
    return vars(last).get("optimizer")


def _hook_scaler(name: str, find: Finder, module: ModuleType) -> None:
    kind = getattr(module, name, None)
    if kind is None or (original := vars(kind).get("step")) is None or original in _ours:
        return

    @patching.never_compiled
    @functools.wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        if patching.is_tracing():
            return original(*args, **kwargs)
        if (values := meter.values) is not None and get_ident() == meter.thread:
            # Megatron's optimizers hold their scaler.
            scaler = getattr(vars(args[0]).get("grad_scaler"), "__dict__", vars(args[0]))
            values.note(ValueKind.SCALE, scaler.get("_scale"))
        before = selection.optimizer_calls
        result = original(*args, **kwargs)
        if selection.optimizer_calls == before:
            patching.outside_compiler(_count, find, args, kwargs)
        return result

    kind.step = step
    _ours.append(step)


def _count(find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    count_as_stepped(find(args, kwargs))


_GRAPHS = {
    "torch.cuda.graphs": "CUDAGraph",
    "torch.xpu.graphs": "XPUGraph",
    "torch_npu.npu.graphs": "NPUGraph",
}
_HELD = "_stepscope_optimizers"


def hook_device_graphs() -> None:
    """Counts an optimizer's step inside a device graph each time that the graph is replayed."""
    for module, name in _GRAPHS.items():
        when_imported(module, functools.partial(_hook_graph, name))


def _hook_graph(name: str, module: ModuleType) -> None:
    wrappers = {"capture_begin": _begin, "capture_end": _end, "replay": _replay}
    for method, wrapper in wrappers.items():
        patch(FOR_GOOD, getattr(module, name), method, around(wrapper))


@patching.never_compiled
def _begin(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        device_access.begin_graph_capture(args[0])
        result = original(*args, **kwargs)
    except BaseException:
        device_access.end_graph_capture(args[0])
        raise
    selection.captured = vars(args[0])[_HELD] = []
    return result


@patching.never_compiled
def _end(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    selection.captured = None
    try:
        return original(*args, **kwargs)
    finally:
        device_access.end_graph_capture(args[0])


@patching.never_compiled
def _replay(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    meter.words[Word.WORK_AT] = perf_counter()
    for candidate in vars(args[0]).get(_HELD, ()):
        patching.outside_compiler(count_as_stepped, candidate.reference())
    return result


_NORM = ValueKind.GRAD_NORM


def hook_gradient_clipping() -> None:
    """Passes the watch the gradient norm that a job computes as it clips.

    The patches stay, since to put them in later would make a compiled step recompile.
    """
    when_imported("torch", _hook_torch)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _hook_fsdp)


def _hook_torch(torch: ModuleType) -> None:
    utils = sys.modules["torch.nn.utils"]
    if hasattr(utils, "clip_grads_with_norm_"):
        patch(FOR_GOOD, utils.clip_grad, "_clip_grads_with_norm_", _given_the_norm)
        # It must stay the same function, or pickle would not find it under its name.
        utils.clip_grads_with_norm_ = utils.clip_grad._clip_grads_with_norm_  # type: ignore[attr-defined]
    else:
        patch(FOR_GOOD, utils, "clip_grad_norm_", _returning_the_norm)


def _hook_fsdp(module: ModuleType) -> None:
    patch(FOR_GOOD, module.FullyShardedDataParallel, "clip_grad_norm_", _returning_the_norm)


def _given_the_norm(applied: Patch) -> Callable[..., Any]:
    original = applied.original

    @patching.never_compiled
    @functools.wraps(original)
    def clip(*args: Any, **kwargs: Any) -> Any:
        if not patching.is_tracing() and meter.values and get_ident() == meter.thread:
            meter.values.note(_NORM, args[2] if len(args) > 2 else kwargs.get("total_norm"))
        return original(*args, **kwargs)

    return clip


def _returning_the_norm(applied: Patch) -> Callable[..., Any]:
    original = applied.original

    @patching.never_compiled
    @functools.wraps(original)
    def clip(*args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not patching.is_tracing() and meter.values and get_ident() == meter.thread:
            meter.values.note(_NORM, norm)
        return norm

    return clip
