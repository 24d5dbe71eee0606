"""`rank<R>.samples`: a window's stack samples, and the facts that explain them."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from stepscope.errors import StepscopeError
from stepscope.store.files import read_document

T = TypeVar("T")
VERSION = 1
SUFFIX = ".samples"
ANOMALY_DETECTION = "torch.autograd.set_detect_anomaly(True)"
MISSES_SHORT_CALLS = "the samples miss Python code that runs for less than 5 ms"
_DEEPEST = 400


class ThreadState(IntEnum):
    UNKNOWN = 0
    # It holds the GIL.
    PYTHON = 1
    # On a core or waiting for one, with no GIL: in an operator, or in other native code.
    NATIVE = 2
    # Asleep in the kernel: for a file, a socket, a lock or a timer.
    BLOCKED = 3
    WAITING_FOR_GIL = 4


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    module: str


@dataclass
class SampledThread:
    name: str
    # The training thread, or the one that fetches in a worker.
    main: bool
    # An entry for each sample that found this thread. The first two are indices.
    sample: list[int] = field(default_factory=list)
    stack: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)


@dataclass
class Process:
    pid: int
    frames: list[Frame] = field(default_factory=list)
    # Indices of frames, the outermost first.
    stacks: list[list[int]] = field(default_factory=list)
    # An entry for each sample: its time since the epoch, the time that it stands for, and the step.
    time_ns: list[int] = field(default_factory=list)
    weight_us: list[int] = field(default_factory=list)
    step: list[int] = field(default_factory=list)
    threads: list[SampledThread] = field(default_factory=list)


@dataclass
class CpuUse:
    """Seconds within a period. None where the system does not tell."""

    process: float
    # Of the training thread: on a core, and ready but waiting for one.
    running: float | None
    waiting: float | None
    # The busy time of the cores that the process may use, whoever used them.
    cores_busy: float | None
    throttled: float | None
    # What a hypervisor has kept from those cores.
    stolen: float | None = None


@dataclass
class SampledSteps:
    """The traced steps, or the plain ones that were sampled after the trace had closed."""

    traced: bool
    start_ns: int
    end_ns: int
    first_step: int
    # The whole ones, of a traced period.
    steps: int | None
    cpu: CpuUse
    # The CPU time of each other Python thread that was alive at its end.
    threads_s: dict[str, float] = field(default_factory=dict)


@dataclass
class Loader:
    dataset: str
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    batches: int = 0
    pids: list[int] = field(default_factory=list)
    # The wait for the first batch of each epoch.
    first_waits_ns: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Settings:
    device: str
    torch_threads: int
    # By the affinity mask, and by the control group's quota.
    cores: int
    quota_cores: float | None
    local_ranks: int
    # The optimizer's parameters: how many values there are of each dtype.
    dtypes: dict[str, int]
    # Half-precision dtypes that this processor has instructions for.
    native_dtypes: list[str]
    debug_modes: list[str]
    # Variables, versions, torch's switches and limits, as text.
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class AttachFacts:
    """Of samples that `attach` has taken. Their times are only evenly spread."""

    world_size: int
    # The files and lines that call `.wait()`, which has no frame of its own.
    waits: list[tuple[str, int]]
    # Those that read a tensor's values, and so wait for a device.
    syncs: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class Lines:
    """Frequent samples of the training thread's innermost calls, as a `Process` has its own."""

    frames: list[Frame]
    stacks: list[list[int]]
    time_ns: list[int]
    stack: list[int]


@dataclass
class Samples:
    version: int
    job: Process
    # The stack from which the step was counted, and so the training loop.
    loop: list[Frame]
    periods: list[SampledSteps]
    collections_ns: list[tuple[int, int]]
    workers: list[Process]
    loaders: list[Loader]
    settings: Settings
    # True where they were taken by the clock, so that there is one period, and no step.
    without_steps: bool = False
    notes: list[str] = field(default_factory=list)
    outside: AttachFacts | None = None
    lines: Lines | None = None
    # On a device, the frames of `job` whose line only waits for values, such as `loss.item()`.
    syncs: list[int] = field(default_factory=list)


def not_too_deep(calls: list[T]) -> list[T]:
    """Cuts the middle out of a deep recursion."""
    half = _DEEPEST // 2
    return calls if len(calls) <= _DEEPEST else calls[:half] + calls[-half:]


def read(path: Path) -> Samples:
    samples = read_document(path, VERSION, Samples)
    if not is_whole(samples):
        raise StepscopeError(f"{path} is damaged.")
    return samples


def is_whole(samples: Samples) -> bool:
    periods = samples.periods and all(period.end_ns > period.start_ns for period in samples.periods)
    if (lines := samples.lines) is not None and (
        len(lines.stack) != len(lines.time_ns)
        or not _within(lines.stack, len(lines.stacks))
        or not all(_within(stack, len(lines.frames)) for stack in lines.stacks)
    ):
        return False
    if not _within(samples.syncs, len(samples.job.frames)):
        return False
    return bool(periods) and all(map(_is_whole, (samples.job, *samples.workers)))


def _within(indices: list[int], count: int) -> bool:
    return all(0 <= index < count for index in indices)


def _is_whole(process: Process) -> bool:
    count = len(process.time_ns)
    return (
        len(process.weight_us) == count
        and len(process.step) in (0, count)
        and all(_within(stack, len(process.frames)) for stack in process.stacks)
        and all(
            len(thread.sample) == len(thread.stack) == len(thread.state)
            and _within(thread.sample, count)
            and _within(thread.stack, len(process.stacks))
            and _within(thread.state, len(ThreadState))
            for thread in process.threads
        )
    )


# The samples of one DataLoader worker, on their way to the window that has asked for them.
#
# The window may take the file at any moment, so what is new is appended ten times a second.


JOURNAL_PERIOD_S = 0.02
_WRITE_EVERY_S = 0.1
_COLUMNS = ("frames", "stacks", "time_ns", "weight_us")
_THREAD_COLUMNS = ("sample", "stack", "state")


class Journal:
    def __init__(self, folder: str, process: Process) -> None:
        self._path = Path(folder, f"{process.pid}-{os.urandom(4).hex()}.jsonl")
        self._path.touch()
        self._process = process
        self._written = dict.fromkeys(_COLUMNS + _THREAD_COLUMNS, 0)
        self._write_at = monotonic() + _WRITE_EVERY_S

    def write(self, *, last: bool = False) -> bool:
        """Raises FileNotFoundError once the window has taken the file, even if it asks again."""
        if (monotonic() < self._write_at and not last) or not self._process.threads:
            return True
        self._write_at, new = monotonic() + _WRITE_EVERY_S, {}
        for name, written in self._written.items():
            column = getattr(self._process if name in _COLUMNS else self._process.threads[0], name)
            new[name], self._written[name] = column[written:], len(column)
        with self._path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(json.dumps(new).encode() + b"\n")
        return True


def read_journals(folder: Path) -> list[Process]:
    return [_read(path) for path in sorted(folder.glob("*.jsonl"))]


def _read(path: Path) -> Process:
    whole: dict[str, list[Any]] = {name: [] for name in _COLUMNS + _THREAD_COLUMNS}
    with suppress(ValueError):  # The last line may be torn.
        for line in path.read_bytes().splitlines():
            for name, values in json.loads(line).items():
                whole[name] += values
    thread = SampledThread("worker", True, **{name: whole.pop(name) for name in _THREAD_COLUMNS})
    frames = [Frame(*frame) for frame in whole.pop("frames")]
    pid = int(path.name.partition("-")[0])
    return Process(pid, frames, threads=[thread], **whole)
