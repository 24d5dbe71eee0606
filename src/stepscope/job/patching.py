"""The one way in which we replace a function of the job's. `patch_table.py` lists every use."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper, wraps
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from stepscope.util.import_hooks import when_imported
from stepscope.util.stderr import say

# Keeps our code out of torch.compile, which would trace it and recompile for every step.


F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def never_compiled(function: F) -> F:
    """Marks a function so that its own frame always runs as plain Python."""
    when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))
    return function


def opaque(function: F) -> F:
    """Marks a function as never compiled, and so that a compiled caller breaks its graph there."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


@opaque
def outside_compiler(function: Callable[..., T], *args: Any) -> T:
    """Calls `function` with compilation off for everything that it calls."""
    if "torch._dynamo" not in sys.modules:
        return function(*args)
    switch = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    previous = switch(None)
    try:
        return function(*args)
    finally:
        switch(previous)


def is_tracing() -> bool:
    """True only in code that is being traced. torch's own test takes this one's place."""
    return False


def _use_torchs_test(dynamo: Any) -> None:
    global is_tracing
    compiler = getattr(sys.modules["torch"], "compiler", None)
    is_tracing = getattr(compiler, "is_dynamo_compiling", None) or dynamo.is_compiling


when_imported("torch._dynamo", _use_torchs_test)


def must_stay_one_graph() -> bool:
    """Tells, while tracing, whether a graph break would be an error, as with `fullgraph=True`."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch._dynamo.symbolic_convert":
            tracer = frame.f_locals.get("self")
            if any(getattr(tracer, n, False) for n in ("one_graph", "error_on_graph_break")):
                say(
                    "the step is compiled with fullgraph=True, so it cannot be counted. "
                    "Name a function that calls it in STEPSCOPE_STEP."
                )
                return True
        frame = frame.f_back
    return False


# torch.compile calls it while tracing and keeps the answer, as for assume_constant_result.
must_stay_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


_INHERITED = object()


class Patch:
    """Once `on` is false, the replacement must do nothing but call `original`.

    Another wrapper may lie on top of it by then, or the job may have kept it.
    """

    def __init__(self, original: Any, stored: Any) -> None:
        self.original = original
        # What the owner itself held. A descriptor, such as pybind's method, is not `original`.
        self.stored = stored
        self.on = True
        self.replacement: Any = None


# Those that were undone while they lay under another wrapper.
_covered: list[Patch] = []
# For the patches that stay, since it is never closed.
FOR_GOOD = ExitStack()


def patch(undo: ExitStack, owner: object, name: str, wrap: Callable[[Patch], Any]) -> None:
    """Replaces an attribute until `undo`. Patches may be undone in any order."""
    applied = Patch(getattr(owner, name), vars(owner).get(name, _INHERITED))
    applied.replacement = wrap(applied)
    is_a_builtin = callable(applied.original) and not hasattr(applied.original, "__get__")
    if isinstance(owner, ModuleType) and is_a_builtin:
        applied.replacement = _like_a_builtin(applied.replacement, applied.original, owner, name)
    elif isinstance(owner, ModuleType) and isinstance(applied.replacement, FunctionType):
        # pickle looks a function up by these, and must find the very same one.
        applied.replacement.__module__, applied.replacement.__qualname__ = owner.__name__, name
    undo.callback(_undo, owner, name, applied)
    setattr(owner, name, applied.replacement)


def around(wrapper: Callable[..., Any]) -> Callable[[Patch], Callable[..., Any]]:
    """Makes a wrapper for a patch that stays.

    `wrapper` gets the original, and then the call's own arguments.
    """

    def wrap(applied: Patch) -> Callable[..., Any]:
        @never_compiled
        @wraps(applied.original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(applied.original, *args, **kwargs)

        return call

    return wrap


def _like_a_builtin(call: Any, original: Any, module: ModuleType, name: str) -> Any:
    # A function would become a method in a class that keeps it, and cloudpickle would copy it.
    members = {
        "__call__": staticmethod(call),
        "__reduce__": lambda self: name,
        "__repr__": lambda self: repr(original),
    }
    stand_in = update_wrapper(type("Builtin", (), members)(), original, updated=())
    stand_in.__module__ = module.__name__
    return stand_in


def _undo(owner: object, name: str, applied: Patch) -> None:
    applied.on = False
    _covered.append(applied)
    while top := next((p for p in _covered if p.replacement is vars(owner).get(name)), None):
        if top.stored is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, top.stored)
        _covered.remove(top)
