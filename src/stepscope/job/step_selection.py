"""Which optimizer's steps are the job's steps."""

import itertools
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepscope.job.patching import never_compiled
from stepscope.job.step_counter import counter, meter
from stepscope.protocol.shared_memory import Word
from stepscope.store.step_sources import BACKWARD_PASSES

# A critic may take five steps for each of the generator's without the generator having stopped.
PATIENCE = 8


@dataclass(eq=False)
class Candidate:
    name: str
    # The wrapper of its own class. A base class's also runs, under `super().step()`.
    wrapper: object
    priority: float
    born_at: int
    reference: "weakref.ref[Any]"
    # How many nodes autograd had recorded on its thread when it was made.
    nodes_before: int
    has_stepped: bool = False
    # The parent made it, before a fork.
    is_inherited: bool = False
    streak: int = 0
    streak_at: int = -1
    # The streak of another's steps that proved not to be the end of this one.
    longest_rest: int = 0


class StepSelection:
    """The last-created optimizer drives, for as long as it steps."""

    def __init__(self) -> None:
        self._candidates: dict[int, Candidate] = {}
        self._serial = itertools.count(1)
        self.reset()

    def reset(self) -> None:
        self.driver: Candidate | None = None
        self.pinned: str | None = None
        # Until an optimizer steps, or the job names its step.
        self.counts_backward = False
        # For the idle tick, which compares these and looks nothing up.
        self.driver_id = 0
        self.driver_wrapper: object = None
        self._adopted_at = 0
        # The step at which an optimizer last took its very first one, as a sweep's next does.
        self.newest_since = 0
        # Of any optimizer's `step`.
        self.optimizer_calls = 0
        # While a device graph is captured: the optimizers that have stepped in it.
        self.captured: list[Candidate] | None = None
        # What the job's own step number is ahead of our count, where it can be told.
        self.global_offset: int | None = None
        for candidate in list(self._candidates.values()):
            candidate.born_at, candidate.has_stepped, candidate.is_inherited = 0, False, True

    @property
    def name(self) -> str | None:
        if self.counts_backward:
            return BACKWARD_PASSES
        return self.pinned or (None if self.driver is None else self.driver.name)

    @property
    def has_an_optimizer(self) -> bool:
        return not all(candidate.is_inherited for candidate in list(self._candidates.values()))

    def optimizers(self) -> list[Any]:
        alive = (candidate.reference() for candidate in list(self._candidates.values()))
        return [optimizer for optimizer in alive if optimizer is not None]

    def parameters(self) -> list[Any]:
        """Gives each parameter of those optimizers once."""
        groups = (group for each in self.optimizers() for group in each.param_groups)
        return list({id(each): each for group in groups for each in group["params"]}.values())

    def global_step(self, step: int) -> int | None:
        return None if self.global_offset is None else step + self.global_offset

    def renumber(self, count: int) -> None:
        shift, counter.count = count - counter.count, count
        self.global_offset = None
        self._adopted_at += shift
        for candidate in list(self._candidates.values()):
            candidate.born_at += shift

    def register(self, optimizer: object, wrapper: object, nodes_before: int) -> None:
        key = id(optimizer)
        if key in self._candidates:
            return  # load_state_dict comes this way too.
        serial = next(self._serial)
        name = f"{type(optimizer).__name__} (optimizer {serial})"
        # The callback runs no bytecode, or it would discard what a signal's handler raises.
        reference = weakref.ref(optimizer, partial(self._candidates.pop, key))
        self._candidates[key] = Candidate(
            name, wrapper, serial, counter.count, reference, nodes_before
        )
        if self.driver_id == key:
            self.driver_id = 0  # The driver has been freed, and this one has its address.

    @never_compiled
    def find(self, optimizer: object) -> Candidate | None:
        return self._candidates.get(id(optimizer))

    @never_compiled
    def should_take_over(self, candidate: Candidate) -> bool:
        """Tells, at a step of an optimizer that does not drive, whether it should."""
        driver = self.driver
        if driver is None or driver.reference() is None or candidate.priority > driver.priority:
            return True
        candidate.streak = candidate.streak + 1 if candidate.streak_at == counter.count else 1
        candidate.streak_at = counter.count
        return candidate.streak > max(PATIENCE, 2 * driver.longest_rest)

    def adopt(self, candidate: Candidate, optimizer: Any) -> bool:
        """Makes it the driver and corrects the count. Returns whether this step is a new one."""
        self._stop_counting_backward(0)
        previous, is_new = self.driver, True
        if previous is not None and previous.reference() is not None:
            if candidate.priority < previous.priority:
                counter.count += candidate.streak - 1
            elif candidate.has_stepped:
                candidate.longest_rest = counter.count - self._adopted_at
                is_new = False
            else:
                is_new = not self._settle_first_round(candidate.born_at)
        self.driver, self._adopted_at = candidate, counter.count - candidate.streak
        self.driver_id, self.driver_wrapper = id(optimizer), candidate.wrapper
        if not candidate.has_stepped:
            self.newest_since = counter.count
        candidate.has_stepped, candidate.streak = True, 0
        return is_new

    def pin(self, name: str, born_at: int) -> bool:
        """Lets only `name` count from now on. Returns whether this step is a new one."""
        self._stop_counting_backward(born_at)
        is_new = self.driver is None or not self._settle_first_round(born_at)
        self.pinned, self.driver_id, self.global_offset = name, 0, None
        return is_new

    def _stop_counting_backward(self, count: int) -> None:
        # Those passes have proved to be no steps, so the job's own numbers hold again.
        if self.counts_backward:
            self.counts_backward = False
            self.renumber(count)
            meter.words[Word.CHORES_AT] = 0  # So that the monitor hears of it at once.

    @staticmethod
    def _settle_first_round(born_at: int) -> bool:
        # Others that stepped just before the rightful driver's first step were part of it.
        if 0 < counter.count - born_at <= PATIENCE:
            counter.count = born_at + 1
            return True
        return False


selection = StepSelection()
