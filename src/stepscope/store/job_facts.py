"""What only the job can tell: its compiles, its work and its start-up."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from stepscope.store.samples import Frame
from stepscope.store.trouble import shortened_stack

# What only the job can tell of its steps: what was compiled, and how much work one did.


@dataclass(frozen=True)
class CompiledFunction:
    """One that torch.compile has compiled more than once."""

    frame: Frame
    count: int
    # The guard that failed last, and the step in which it did.
    guard: str
    step: int
    # Calls that fit none of its compiled versions now run uncompiled.
    is_at_the_limit: bool = False


@dataclass(frozen=True)
class GraphBreak:
    frame: Frame
    reason: str


@dataclass(frozen=True)
class Compiler:
    functions: tuple[CompiledFunction, ...] = ()
    breaks: tuple[GraphBreak, ...] = ()


@dataclass(frozen=True)
class Work:
    """How much one step did, by shapes alone. A figure of 0 is not known."""

    step: int
    samples: int
    tokens: int
    # The nodes of the autograd graphs that backward ran through, and the size of their tensors.
    nodes: int
    elements: int
    # Those that the job registered during the step.
    hooks: int
    # The backward passes through one graph that made as many collectives as its last, if any.
    reductions: int = 0
    # Those that backward runs for the parameters.
    parameter_hooks: int = 0
    # Otherwise samples and tokens are guesses, good only to compare one step with another.
    # Logs that lack this keep the rate that their release gave.
    is_known: bool = True


# What a process has done before its first step.


VERSION = 1
# The kind of `stacks.file_name` that holds a `StartUp`.
START_UP_KIND = "start_up.json"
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
    """Sums samples by stack, and keeps the heaviest.

    Beyond the most that are kept, a stack gives its time to its caller.
    """
    seconds = defaultdict[tuple[tuple[Frame, ...], bool], float](float)
    for stack, sleeps, weight in samples:
        seconds[stack, sleeps] += weight
    while len(seconds) > _MOST_STACKS:
        deepest = max(len(stack) for stack, _ in seconds)
        for stack, sleeps in [key for key in seconds if len(key[0]) == deepest]:
            seconds[stack[:-1], sleeps] += seconds.pop((stack, sleeps))
    return [(shortened_stack(key[0]), key[1], round(s, 3)) for key, s in seconds.items() if key[0]]
