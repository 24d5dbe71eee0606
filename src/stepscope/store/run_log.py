"""The run log: a rank's steps and stack samples, summed by period, from its start to its end.

`DIR/samples/<run>-rank<R>.jsonl` has a header, and then a line for each period. Stacks are nodes
of one call tree, and each line defines those that no earlier line has.
"""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stepscope.errors import StepscopeError
from stepscope.store import older
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document, read_snapshot
from stepscope.store.job_facts import BeforeTheModel, Compiler, Work
from stepscope.store.samples import CpuUse, Frame, Settings, ThreadState

# What a run log holds beside steps and stacks: the facts that tell why a job is slow.


# NVML's reasons for a lowered clock.
IDLE, POWER_CAP, HARDWARE_SLOWDOWN, THERMAL, POWER_BRAKE = 0x1, 0x4, 0x8, 0x60, 0x80
# These gauges count a file's openings. They have its path as the holder, and its size as `free`.
REOPENED, REOPENED_IN_WORKERS = "reopened_file", "reopened_in_workers"


class Gauge(Struct, omit_defaults=True):
    """Something of which a job can run out."""

    used: int
    free: int | None = None
    # What the newest of it is, or who has it.
    holder: str = ""
    frames: list[Frame] = []


class Wait(Struct, array_like=True):
    """The samples of one stack that were blocked on one thing."""

    node: int
    # "file", "file_lock", "peer", "lock", "full_pipe", "empty_pipe", "child" or "workers".
    kind: str
    # Such as the mount or the address. `detail` is the last file, or the holder.
    target: str
    detail: str
    us: int


class DeviceHealth(Struct, omit_defaults=True):
    """One reading by the driver's library. None is what it does not tell."""

    # As the vendor's tools name it.
    name: str
    time: float
    clock_mhz: int | None = None
    most_mhz: int | None = None
    reasons: int | None = None
    celsius: int | None = None
    watts: int | None = None
    most_watts: int | None = None
    # Uncorrected memory errors since the driver was loaded, and Ascend's active error codes.
    memory_errors: int | None = None
    error_codes: list[int] = []
    # Processes on the device that are not this job's.
    tenants: int | None = None
    # All processes on it, and the percentage of the time for which any kernel ran.
    processes: int | None = None
    utilisation: int | None = None
    # Ascend's own judgement of its error codes: 0 is none, and 1 to 3 are minor to critical.
    alarm: int | None = None
    driver: str | None = None


VERSION = 1
FOLDER = "samples"
ROOT = 0
# A step of n microseconds is counted in the bucket round(BUCKETS_PER_E * ln(n)).
BUCKETS_PER_E = 100
_NAME = re.compile(r"(\d{8}-\d{6}-[0-9a-f]+)-rank(\d+)\.jsonl")
_MOST_BYTES, _MOST_HEADER_BYTES = 256 << 20, 64 << 10


class SampleKind(IntEnum):
    """Whose sample it is. The first three are the training thread's, and add up to the period."""

    START_UP = 0
    ORDINARY_STEP = 1
    LONG_STEP = 2
    # Of the thread that held the GIL while the training thread waited for it.
    GIL_HOLDER = 3
    WORKER = 4


# In place of a State, for a sample that the garbage collector held up.
COLLECTING = len(ThreadState)
# Node, Kind and State.
Key = tuple[int, int, int]
Stack = tuple[Frame, ...]


class InferenceLoop(Struct, frozen=True):
    """A loop of the user's in which the model runs with no gradient."""

    file: str
    function: str
    first_line: int
    last_line: int
    # The model's output is its next input, as in generation.
    feeds_back: bool

    def holds(self, frame: Frame) -> bool:
        is_its = (frame.file, frame.function) == (self.file, self.function)
        return is_its and self.first_line <= frame.line <= self.last_line


class Header(Struct, tag_field="kind", tag="header"):
    version: int
    rank: int
    world_size: int
    host: str
    pid: int
    # The script or module, by which launches of one job are known.
    program: str
    # Since the epoch: the process's start, the first sample, and the first step's end.
    started: float
    sampled_from: float
    first_step_at: float
    # The job's own number for its first step, where that is known.
    first_global_step: int | None = None
    settings: Settings | None = None
    # The stack from which the first step was counted.
    loop: list[Frame] = []
    # Why samples are missing, or lean towards calls that let go of the GIL.
    caveat: str | None = None
    compiler: Compiler = Compiler()
    first_work: Work | None = None
    # Why the device's health is not known, on a device whose driver can tell it.
    no_health: str | None = None
    inference_loops: list[InferenceLoop] = []
    before_the_model: BeforeTheModel | None = None
    # The most that one DataLoader's iterator was seen to have handed out by then.
    batches_before_a_step: int = 0


class Period(Struct, tag_field="kind", tag="period", omit_defaults=True):
    start: float
    end: float
    first_step: int
    steps: int = 0
    last_step_at: float | None = None
    # The rest leaves out the steps of our own windows.
    histogram: dict[int, int] = {}
    # Long steps take half as long again as those around them.
    long_steps: int = 0
    long_us: int = 0
    # Over the other steps, by the step log's names.
    ordinary_steps: int = 0
    ordinary_us: dict[str, int] = {}
    # Over those of them that were timed on the device.
    device_steps: int = 0
    device_us: dict[str, int] = {}
    # The ordinary steps' samples in native code at a line that reads a device's values.
    sync_us: int = 0
    # The parts of a Key, and the microseconds that its samples stand for.
    samples: list[tuple[int, int, int, int]] = []
    sample_count: int = 0
    # By node: in how many long steps its function ran, and in how many its line did.
    calls: dict[int, float] = {}
    line_calls: dict[int, float] = {}
    cpu: CpuUse | None = None
    # The least that was in use, by holder: "host", "device" and "workers". And the least that
    # was left: "host_free" and "device_free".
    memory: dict[str, int] = {}
    workers: int = 0
    captures: list[str] = []
    waits: list[Wait] = []
    # These three are the last readings.
    gauges: dict[str, Gauge] = {}
    work: Work | None = None
    health: DeviceHealth | None = None
    # "allocator_retries", "read_bytes" and "written_bytes", and the node's "socket_bytes" and
    # "infiniband_bytes".
    counts: dict[str, int] = {}
    # The steps at which a new optimizer took over, as with the next model of a sweep.
    new_optimizers: list[int] = []
    # While the training thread waited for a core: the CPU seconds of the busiest other processes.
    neighbours: dict[str, float] = {}
    # In the file only: frames by their number, and each node's parent and frame.
    frames: dict[int, Frame] = {}
    nodes: dict[int, tuple[int, int]] = {}

    @property
    def nodes_in_use(self) -> list[int]:
        stacks = [*(sample[0] for sample in self.samples), *(wait.node for wait in self.waits)]
        return [*self.calls, *self.line_calls, *stacks]


@dataclass
class RunLog:
    header: Header
    periods: list[Period] = field(default_factory=list)
    # By node, the outermost frame first.
    stacks: dict[int, Stack] = field(default_factory=lambda: {ROOT: ()})


def quantile_us(histograms: Iterable[dict[int, int]], share: float) -> float | None:
    counts: Counter[int] = Counter()
    for histogram in histograms:
        counts.update(histogram)
    left = share * counts.total()
    for bucket in sorted(counts):
        if (left := left - counts[bucket]) <= 0:
            return math.exp(bucket / BUCKETS_PER_E)
    return None


def file_name(run: str, rank: int) -> str:
    return f"{FOLDER}/{run}-rank{rank}.jsonl"


def encode(line: Header | Period) -> bytes:
    # The newline comes first, so that a line torn by a kill spoils no other.
    return b"\n" + encode_document(line, compact=True)


def paths(control: ControlFolder) -> dict[str, dict[int, str]]:
    """Lists them by run and rank. Of a log in both homes, it takes the one written last."""
    found: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for entry in control.files_in(FOLDER):
        if match := _NAME.fullmatch(entry.name):
            other = found[match[1]].setdefault(int(match[2]), entry.path)
            if other != entry.path and entry.stat().st_mtime > os.stat(other).st_mtime:
                found[match[1]][int(match[2])] = entry.path
    return dict(found)


def read(path: str | Path) -> RunLog:
    log, frames = None, dict[int, Frame]()
    for text in read_snapshot(path, _MOST_BYTES).content.splitlines():
        line = _decode(text, path)
        if isinstance(line, Header):
            log = RunLog(line)
        elif line is not None and log is not None:
            frames |= line.frames
            for node, (parent, frame) in sorted(line.nodes.items()):
                if parent in log.stacks and frame in frames:
                    log.stacks[node] = (*log.stacks[parent], frames[frame])
            # Those of a damaged line count as time with no stack.
            for node in line.nodes_in_use:
                log.stacks.setdefault(node, ())
            older.upgrade_period(line)
            if _is_whole(line):
                log.periods.append(line)
    if log is None:
        raise StepscopeError(f"{path} is damaged, or is not a file of stepscope's.")
    return log


def read_header(path: str | Path) -> Header | None:
    start = read_snapshot(path, _MOST_HEADER_BYTES).content
    line = _decode(start.lstrip().partition(b"\n")[0], path)
    return line if isinstance(line, Header) else None


def _decode(text: bytes, path: str | Path) -> Header | Period | None:
    try:
        document: dict[str, Any] = json.loads(text)
        if document.get("version", VERSION) > VERSION:
            raise StepscopeError(f"{path} has a newer format. Upgrade stepscope.")
        line: Header | Period = msgspec.convert(document, Header | Period, str_keys=True)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return line


def _is_whole(period: Period) -> bool:
    known = all(0 <= k < len(SampleKind) and 0 <= s <= COLLECTING for _, k, s, _ in period.samples)
    return known and 0 < period.start < period.end < 2**35
