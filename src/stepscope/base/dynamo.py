"""Keeps our code out of torch.compile, which would trace it and recompile for every step."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from stepscope.base.import_hooks import when_imported
from stepscope.base.stderr import say

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def never_compiled(function: F) -> F:
    """The function's own frame always runs as plain Python."""
    when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))
    return function


def opaque(function: F) -> F:
    """Also, a compiled caller breaks its graph there rather than looking inside."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


@opaque
def outside_compiler(function: Callable[..., T], *args: Any) -> T:
    """Call `function` with compilation off for everything that it calls."""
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
    """While tracing: whether a graph break would be an error, as with `fullgraph=True`."""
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
