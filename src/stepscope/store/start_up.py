"""What a process has done before its first step."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from stepscope.store.samples import Frame
from stepscope.store.trouble import shortened_stack

VERSION = 1
# The kind of `stacks.file_name` that holds a `StartUp`.
KIND = "start_up.json"
_MOST_STACKS = 60


@dataclass
class BeforeTheModel:
    """No monitor samples that time, so these are the process's own notes."""

    # The seconds of each of the user's import statements.
    imports: list[tuple[Frame, float]]
    # Where and when it made its first model, optimizer or process group.
    stack: list[Frame]
    time: float


@dataclass
class StartUp:
    """Of a process that has taken no step so far."""

    version: int
    rank: int
    started: float
    time: float
    # Each with its seconds.
    stacks: list[tuple[list[Frame], float]]
    before_the_model: BeforeTheModel | None = None
    # The most that one DataLoader's iterator was seen to have handed out.
    batches: int = 0
    # It was sampled for a moment only, by a command.
    is_a_glimpse: bool = False


def heaviest(samples: Iterable[tuple[tuple[Frame, ...], float]]) -> list[tuple[list[Frame], float]]:
    """Beyond the most that are kept, a stack gives its time to its caller."""
    seconds = defaultdict[tuple[Frame, ...], float](float)
    for stack, weight in samples:
        seconds[stack] += weight
    while len(seconds) > _MOST_STACKS:
        deepest = max(map(len, seconds))
        for stack in [each for each in seconds if len(each) == deepest]:
            seconds[stack[:-1]] += seconds.pop(stack)
    return [
        (shortened_stack(stack), round(weight, 3)) for stack, weight in seconds.items() if stack
    ]
