"""What a process records when it stalls, fails or runs out of memory."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from stepscope.store.samples import Frame
from stepscope.util.redaction import redacted

VERSION = 1
# The kinds of `stacks.file_name` that hold these.
STALL, COLLECTIVES, OUT_OF_MEMORY, SNAPSHOT = (
    "stall.json",
    "collectives.json",
    "oom.json",
    "oom.pickle",
)
# In a capture.
HOLDERS_SUFFIX, SNAPSHOT_SUFFIX = ".holders", ".memory.pickle"
# torch's workers pass tensors as descriptors, and the receiver that has no room gets none.
NO_DESCRIPTORS = re.compile(r"Too many open files|received 0 items of ancdata")
_OUTER_AND_INNER = 20
# What a tensor holds whose graph leads back to the value that its variable had earlier.
ITS_PAST = "its past"
# What one large tensor, array or buffer holds. Its count is its size.
BYTES = "bytes"
# What a thread is blocked on: the `kind`, `target` and `detail` of a run log's `Wait`.
Awaited = tuple[str, str, str]


def shortened_stack(frames: tuple[Frame, ...] | list[Frame]) -> list[Frame]:
    kept = [frame for frame in frames if not frame.module.startswith("stepscope.")]
    del kept[_OUTER_AND_INNER:-_OUTER_AND_INNER]
    return kept


@dataclass
class ModuleMemory:
    # From the variable that holds it. A star stands for the numbers of like layers.
    name: str
    parameters: int
    gradients: int
    optimizer_state: int
    activations: int


@dataclass
class Held:
    """A tensor, an array or a container, by the variable that holds it."""

    name: str
    # Empty for a module's variable.
    function: str
    # Such as its type and shape.
    what: str
    bytes: int


@dataclass
class MemoryUse:
    """In bytes, on one device."""

    device: str
    parameters: int
    gradients: int
    optimizer_state: int
    # By tensors, or on the CPU by the process; and by the allocator, which includes that.
    allocated: int
    reserved: int
    requested: int | None = None
    # What is saved for backward, as far as variables lead to it.
    activations: int = 0
    modules: list[ModuleMemory] = field(default_factory=list)
    largest: list[Held] = field(default_factory=list)


@dataclass
class FailedFetch:
    """What a DataLoader was fetching. A batch has its first 256 indices, if it has any."""

    dataset: str
    indices: list[str]
    is_a_batch: bool = False


@dataclass
class Crash:
    time: float
    # The exception's class, or "SystemExit" where the job chose an exit code with no exception.
    kind: str
    message: str
    frames: list[Frame]
    # If it is a lack of memory.
    memory: MemoryUse | None = None
    # If it is a lack of descriptors: a container that has about as many entries as the limit.
    holder: "Holder | None" = None
    fetch: FailedFetch | None = None

    def without_secrets(self) -> "Crash":
        fetch = self.fetch and replace(self.fetch, indices=list(map(redacted, self.fetch.indices)))
        return replace(self, message=redacted(self.message), fetch=fetch)


def exit_with(code: int, moment: float) -> Crash:
    """Makes the record of an exit with that code. Where the job called `sys.exit` is not known."""
    return Crash(moment, "SystemExit", f"exit code {code}", [])


@dataclass
class OutOfMemory:
    """The allocator's last refusal, whether or not the job caught it."""

    version: int
    time: float
    step: int
    count: int
    frames: list[Frame]
    memory: MemoryUse


@dataclass
class KillCount:
    """Of the processes in the control group that the kernel has killed for memory."""

    file: str
    at_start: int
    # Filled in by a reader on that host, once the process is gone.
    since: int | None = None


def kills_in(file: str) -> int | None:
    try:
        rows = map(str.split, Path(file).read_text().splitlines())
        return next(int(row[1]) for row in rows if row[0] == "oom_kill")
    except (OSError, ValueError, IndexError, StopIteration):
        return None


@dataclass
class WorkerStack:
    pid: int
    frames: list[Frame]
    target: Awaited | None = None
    # It sleeps on a lock of its own process, and a fork has left it no thread that could free it.
    is_alone_after_a_fork: bool = False


@dataclass
class Stall:
    """Where a rank stood while it took no step."""

    version: int
    time: float
    step: int
    frames: list[Frame]
    # The text of the innermost line, and the rank that a blocking send or receive is with.
    line: str
    peer: int | None
    workers: list[WorkerStack] = field(default_factory=list)
    # The exception that the thread is handling, as in a `finally`.
    handling: str = ""
    # It ran no Python at all: native code held the GIL, or the process was suspended.
    frozen: bool = False
    target: Awaited | None = None
    # Its other threads that run the user's code. None where they were not looked for.
    threads: list[list[Frame]] | None = None
    # What a framework makes the call for, where no frame of the user's shows that.
    on_behalf_of: str = ""


@dataclass
class Holder:
    """A container, or a tensor's graph, that grew during a window."""

    # Such as `history["loss"]`.
    name: str
    # "graphs", "tensors" or "objects", or ITS_PAST or BYTES.
    holds: str
    count: int
    added: int
    # Of the last few, and without any graph.
    bytes_each: int
    # The lines that add to it, or else one that sets it.
    lines: list[Frame]
    in_worker: bool = False
    # Its last entries are more than numbers, texts and containers of those.
    has_objects: bool = False
    # The object of native code's that it lies in, such as "itertools.cycle".
    through: str = ""


@dataclass
class Holders:
    version: int
    steps: int
    holders: list[Holder]
