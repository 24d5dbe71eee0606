"""Steps that end with backward: where an optimizer steps inside it, and where none steps at all."""

import functools
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from stepscope.job import patching
from stepscope.job.agent import lifecycle
from stepscope.job.backends import user_profiler
from stepscope.job.backends.backend import inside_backward
from stepscope.job.backends.registry import ACCELERATORS
from stepscope.job.backends.training_calls import patch_backward
from stepscope.job.patching import FOR_GOOD, Patch
from stepscope.job.step_counter import counter, tick
from stepscope.job.step_selection import PATIENCE, selection
from stepscope.util.environment import STEP
from stepscope.util.guard import guarded

# A job may warm up with a few passes before it makes its optimizer.
_FEWEST_SLOW_PASSES, _SLOW_S = 3, 2.0
# An optimizer that has not stepped gets longer, since a job may first search for a batch size.
_WITH_AN_OPTIMIZER_S = 10.0


class AfterBackward:
    # An optimizer has stepped inside the pass that is running.
    due = False
    installed = False

    @classmethod
    def install(cls) -> None:
        if not cls.installed:
            cls.installed = True
            patch_backward(FOR_GOOD, _then(cls._ended))

    @classmethod
    def _ended(cls) -> None:
        if cls.due or selection.counts_backward:
            cls.due = False
            tick()


def _then(ended: Callable[[], None]) -> Callable[[Patch, Callable[..., Any]], Callable[..., Any]]:
    def wrap(applied: Patch, original: Callable[..., Any]) -> Callable[..., Any]:
        @patching.never_compiled
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not patching.is_tracing() and applied.on:
                patching.outside_compiler(_unless_nested, ended)
            return result

        return backward

    return wrap


def _unless_nested(ended: Callable[[], None]) -> None:
    if not inside_backward():
        ended()


class _PassesWithoutAStep:
    def __init__(self) -> None:
        self._count, self._first_at = 0, 0.0

    def ended(self) -> None:
        with guarded(lifecycle.switch_off):
            if self._adds_to_the_last_pass():
                self._count = 0
            self._count += 1
            self._first_at = monotonic() if self._count == 1 else self._first_at
            if self._is_enough(monotonic() - self._first_at):
                self._take_over()
        if selection.counts_backward:
            tick()

    def _is_enough(self, seconds: float) -> bool:
        if selection.optimizers():
            return self._count >= PATIENCE and seconds > _WITH_AN_OPTIMIZER_S
        return self._count >= PATIENCE or (self._count >= _FEWEST_SLOW_PASSES and seconds > _SLOW_S)

    @staticmethod
    def _adds_to_the_last_pass() -> bool:
        # A gradient that is accumulated is changed in place, and torch counts those changes.
        #
        # Beside an optimizer, only gradients that are made anew show that a step has ended.
        groups = (group for each in selection.optimizers() for group in each.param_groups)
        gradients = (p.grad for group in groups for p in group["params"][:8] if p.is_leaf)
        first = next((gradient for gradient in gradients if gradient is not None), None)
        return bool(selection.optimizers()) and (first is None or first._version > 0)

    def _take_over(self) -> None:
        counter.count, selection.counts_backward = self._count - 1, True
        user_profiler.watch(ACCELERATORS)
        lifecycle.start_if_armed()
        AfterBackward.install()


def count_passes_until_a_step() -> None:
    if not os.environ.get(STEP, "").strip():
        patch_backward(
            lifecycle.until_first_step, _then(_PassesWithoutAStep().ended), direct_calls=False
        )
