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
# A stack, whether the thread was asleep there, and the seconds.
Seen = tuple[tuple[Frame, ...], bool, float]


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
    """Of a process that has taken no step so far. Its stacks are as `Seen` has them."""

    version: int
    rank: int
    started: float
    time: float
    stacks: list[tuple[list[Frame], bool, float]]
    before_the_model: BeforeTheModel | None = None
    # The most that one DataLoader's iterator was seen to have handed out.
    batches: int = 0
    # It was sampled for a moment only, by a command.
    is_a_glimpse: bool = False


def heaviest(samples: Iterable[Seen]) -> list[tuple[list[Frame], bool, float]]:
    """Beyond the most that are kept, a stack gives its time to its caller."""
    seconds = defaultdict[tuple[tuple[Frame, ...], bool], float](float)
    for stack, sleeps, weight in samples:
        seconds[stack, sleeps] += weight
    while len(seconds) > _MOST_STACKS:
        deepest = max(len(stack) for stack, _ in seconds)
        for stack, sleeps in [key for key in seconds if len(key[0]) == deepest]:
            seconds[stack[:-1], sleeps] += seconds.pop((stack, sleeps))
    return [(shortened_stack(key[0]), key[1], round(s, 3)) for key, s in seconds.items() if key[0]]
