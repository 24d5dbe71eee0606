"""Ranges that a window adds to the trace."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch

from stepscope.job import patching
from stepscope.job.backends import marks
from stepscope.job.backends.training_calls import patch_backward
from stepscope.job.patching import Patch, patch

_MODULE_DEPTH = 2

# These bypass the dispatcher, so a dispatch mode of the job's never sees them.
begin: Callable[[str], Any] = torch._C._autograd._record_function_with_args_enter
end: Callable[[Any], None] = torch._C._autograd._record_function_with_args_exit


class _Depth(threading.local):
    modules = 0


def patch_module_call(undo: ExitStack, wrap: Callable[[Patch], Callable[..., Any]]) -> None:
    plain = torch.nn.Module._call_impl

    def wrap_compile(applied: Patch) -> Callable[..., Any]:
        # It keeps the method for good, and torch.compile would skip our wrapper of it.

        @functools.wraps(applied.original)
        def compile_in_place(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            own = (
                "_call_impl" in vars(self)
                or type(self)._call_impl is not torch.nn.Module._call_impl
            )
            if own or not applied.on:
                return applied.original(self, *args, **kwargs)
            try:
                vars(self)["_call_impl"] = MethodType(plain, self)
                return applied.original(self, *args, **kwargs)
            finally:
                vars(self).pop("_call_impl", None)

        return compile_in_place

    patch(undo, torch.nn.Module, "compile", wrap_compile)
    patch(_until_a_compilation(undo), torch.nn.Module, "_call_impl", wrap)


def _until_a_compilation(undo: ExitStack) -> ExitStack:
    # What is compiled with a wrapper of ours in place would be compiled again once it is gone.
    sooner = undo.enter_context(ExitStack())
    handler: Any = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)

    def on_start(*_: object) -> None:
        sooner.close()

    def leave() -> None:
        # A new list, since another thread may be going through this one.
        handler.start_callbacks = [each for each in handler.start_callbacks if each is not on_start]

    if handler is not None:
        undo.callback(leave)
        handler.register_start_callback(on_start)
    return sooner


def mark_phases(
    undo: ExitStack, begin: Callable[[str], Any] = begin, end: Callable[[Any], None] = end
) -> None:
    """Puts ranges around backward, the model and each of its children, until `undo`.

    torch marks data loading and the optimizer itself. Module hooks would do for the forward pass,
    but they slow every module down and make compiled models recompile.
    """
    depth = _Depth()

    def wrap_forward(applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @patching.never_compiled
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if patching.is_tracing() or not applied.on or depth.modules >= _MODULE_DEPTH:
                return original(self, *args, **kwargs)
            depth.modules += 1
            handle = begin(f"Forward#{type(self).__name__}")
            try:
                return original(self, *args, **kwargs)
            finally:
                end(handle)
                depth.modules -= 1

        return forward

    def wrap_backward(applied: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
        @patching.never_compiled
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if patching.is_tracing() or not applied.on:
                return original(*args, **kwargs)
            handle = begin("Backward")
            try:
                return original(*args, **kwargs)
            finally:
                end(handle)

        return backward

    patch_module_call(undo, wrap_forward)
    patch_backward(undo, wrap_backward)


def repeat_as_marks(undo: ExitStack) -> None:
    """Repeats torch's ranges as marks, for a profiler that does not see them."""

    def wrap(applied: Patch, *, begins: bool) -> Callable[..., Any]:
        @patching.never_compiled
        def method(self: Any, *args: Any) -> Any:
            if not patching.is_tracing() and applied.on:
                patching.outside_compiler(mark, self, begins)
            return applied.original(self, *args)

        return method

    def mark(span: Any, begins: bool) -> None:
        if (live := marks.current) is not None and not span.name.startswith("ProfilerStep#"):
            live.begin(span, span.name) if begins else live.end(span)

    kind = torch.autograd.profiler.record_function
    patch(undo, kind, "__enter__", functools.partial(wrap, begins=True))
    patch(undo, kind, "__exit__", functools.partial(wrap, begins=False))


_DEEPEST_CONTAINER = 3


class _Thread(threading.local):
    def __init__(self) -> None:
        # The modules that are being called, each with its children's names once one is needed.
        self.callers: list[list[Any]] = []


def mark_modules(undo: ExitStack) -> None:
    """Puts a range around each call of a module, so that a window needs no Python tracer."""
    thread = _Thread()
    # By address, so that no module is kept alive. A later one at that address has another type.
    names: dict[tuple[int, int, type], str] = {}

    def name_of(module: Any) -> str:
        caller = thread.callers[-1] if thread.callers else [None, {}]
        key = id(caller[0]), id(module), type(module)
        if key not in names:
            if caller[1] is None:
                caller[1] = _attributes(caller[0], _DEEPEST_CONTAINER)
            kind, attribute = type(module).__name__, caller[1].get(id(module))
            label = f"{attribute} ({kind})" if attribute else kind
            names[key] = marks.range_name(f"nn.Module: {label}")
        return names[key]

    def wrap(applied: Patch) -> Callable[..., Any]:
        original = applied.original

        @patching.never_compiled
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if patching.is_tracing() or not applied.on:
                return original(self, *args, **kwargs)
            handle, depth = (
                begin(patching.outside_compiler(name_of, self)),
                len(thread.callers),
            )
            try:
                thread.callers.append([self, None])
                return original(self, *args, **kwargs)
            finally:
                del thread.callers[depth:]
                end(handle)

        return forward

    patch_module_call(undo, wrap)


def _attributes(module: Any, depth: int) -> dict[int, str]:
    """Names a module's children, and theirs, since a ModuleList is never called itself."""
    held = vars(module).get("_modules")
    children = list(held.items()) if isinstance(held, dict) and depth else []
    found: dict[int, str] = {}
    for name, child in children:
        if child is not None:
            found |= {key: f"{name}.{rest}" for key, rest in _attributes(child, depth - 1).items()}
    return found | {id(child): str(name) for name, child in children}
