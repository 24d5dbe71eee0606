"""Step sources other than an optimizer: the callable in `STEPSCOPE_STEP`, or a framework's own."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from stepscope.job import patching
from stepscope.job.agent.api import take_over
from stepscope.job.backends import user_profiler
from stepscope.job.backends.registry import ACCELERATORS
from stepscope.job.step_counter import counter, tick
from stepscope.job.step_selection import selection
from stepscope.util.environment import STEP
from stepscope.util.stderr import say
from stepscope.util.wording import did_you_mean


class _Calls(threading.local):
    depth = 0


def hook_callable(module: ModuleType, name: str) -> None:
    attribute = name.partition(":")[2]
    target: object = module
    for part in attribute.split("."):
        if not hasattr(target, part):
            say(f'{STEP} is {name}, but "{part}" is not found.{did_you_mean(part, dir(target))}')
            return
        target = getattr(target, part)
    if inspect.isasyncgenfunction(target):
        say(f"{STEP} is {name}, which is an async generator. Name something that it calls.")
    elif inspect.isroutine(target):
        _patch(module, attribute, name)
    else:
        say(f"{STEP} is {name}, which is not a function or a method.")


def hook_deepspeed(module: ModuleType) -> None:
    """Counts the steps of DeepSpeed's engine.

    ZeRO calls its optimizer once for each parameter group, and some stages never do.
    """
    _patch(module, "DeepSpeedEngine._take_model_step", "DeepSpeedEngine.step", "global_steps")


def _patch(module: ModuleType, attribute: str, name: str, global_step: str = "") -> None:
    *owners, last = attribute.split(".")
    owner = functools.reduce(getattr, owners, module)
    original = (inspect.getattr_static if inspect.isclass(owner) else getattr)(owner, last)
    if isinstance(original, staticmethod | classmethod):
        replacement: Any = type(original)(_counting(original.__func__, name, global_step))
    else:
        replacement = _counting(original, name, global_step)
    setattr(owner, last, replacement)
    # In a spawned process, the script's functions keep variables of their own.
    for function in [each for each in vars(module).values() if type(each) is FunctionType]:
        if owner is module and function.__globals__.get("__name__") == "__mp_main__":
            function.__globals__[last] = replacement
    user_profiler.watch(ACCELERATORS)


def _counting(function: Callable[..., Any], name: str, global_step: str) -> Callable[..., Any]:
    calls = _Calls()

    def begin(args: tuple[Any, ...]) -> bool:
        is_new = take_over(name)
        if global_step:
            selection.global_offset = getattr(args[0], global_step, counter.count) - counter.count
        return is_new

    @patching.never_compiled
    def counts(args: tuple[Any, ...]) -> bool:
        return selection.pinned is name or (
            not selection.pinned and patching.outside_compiler(begin, args)
        )

    @patching.opaque
    def call(*args: Any, **kwargs: Any) -> Any:
        counted = not calls.depth and counts(args)
        calls.depth += 1
        try:
            result = function(*args, **kwargs)
        finally:
            calls.depth -= 1
        if counted:
            tick()
        return result

    @patching.never_compiled
    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        if patching.is_tracing() and patching.must_stay_one_graph():
            return function(*args, **kwargs)
        return call(*args, **kwargs)

    @functools.wraps(function)
    async def async_step(*args: Any, **kwargs: Any) -> Any:
        counted = counts(args)
        result = await function(*args, **kwargs)
        if counted:
            tick()
        return result

    @functools.wraps(function)
    def generating_step(*args: Any, **kwargs: Any) -> Any:
        counted = counts(args)
        result = yield from function(*args, **kwargs)
        if counted:
            tick()
        return result

    if inspect.isgeneratorfunction(function):
        return generating_step
    return async_step if inspect.iscoroutinefunction(function) else step
