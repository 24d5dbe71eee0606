"""All that a report needs of one rank's trace. Stored beside the trace as `rank<R>.digest`.

It holds measurements and no findings, so a better rule improves an old capture. Times are
microseconds.
"""

import re
from collections import Counter
from collections.abc import Iterable
from math import prod
from statistics import fmean

from msgspec import Struct

from stepscope.analysis.model.ascend import Ascend
from stepscope.classify import Place
from stepscope.store.run_log import Period, SampleKind
from stepscope.store.step_log import FEWEST_TIMED
from stepscope.store.step_sources import DEVICE_PHASES

VERSION = 1
PHASES = ("data_loading", "forward", "backward", "optimizer", "communication", "other")
_MEASURED_UNLESS_STATED = (
    "data_loading",
    "host_sync",
    "launch_bound",
    "exposed_communication",
    "garbage_collection",
    "recompilation",
    "unfused_optimizer",
    "ai_cpu",
    "format_conversion",
)


class DeviceTime(Struct):
    """The four kinds add up to the span: compute wins over communication, and that over memory."""

    span_us: float
    compute_us: float
    communication_us: float
    memory_us: float
    idle_us: float
    comm_overlap_pct: float | None
    idle_causes_us: dict[str, float]
    kernels: int
    median_kernel_us: float | None
    median_launch_delay_us: float | None
    p95_launch_delay_us: float | None


class Step(Struct):
    # None where the trace marks no steps, and is taken as one.
    step: int | None
    duration_us: float
    phases_us: dict[str, float]
    device: DeviceTime | None
    peak_memory_bytes: int | None
    # It did something that the others did not, such as an evaluation. Means leave it out.
    set_apart: bool = False
    # With a device, the times above are on its timeline, and these are the host's.
    host_phases_us: dict[str, float] = {}
    # The part of each phase in which the device idled.
    idle_phases_us: dict[str, float] = {}


class UnfinishedStep(Struct):
    """Describes the step in which a window was cut."""

    step: int
    duration_us: float
    # The innermost range or operator that took over half of it.
    mostly_in: str | None


class OperatorPart(Struct):
    """Holds a shape's or a source line's part of an operator's self time."""

    name: str
    count: int
    self_us: float


def by_size(shapes: str) -> tuple[int, str]:
    """Orders the shapes of calls by the number of values in their inputs."""
    inputs = re.findall(r"\d{1,18}(?:,\d{1,18})*", shapes)
    return sum(prod(map(int, each.split(","))) for each in inputs), shapes


class Operator(Struct):
    """Sums up an operator, a range or a kernel over the whole trace."""

    name: str
    kind: str
    count: int
    self_us: float
    total_us: float
    # Its self time in each step, up to the first hundred.
    self_by_step_us: list[float]
    # The costliest come first, and the largest is always there. Comparisons go by that one, since a
    # small call that loses its core is among the costliest by chance.
    shapes: list[OperatorPart]
    sources: list[OperatorPart]
    # Of the calls that are counted, and the time that those took on the device.
    flops: float = 0
    bytes: float = 0
    counted_us: float = 0
    # What the AI Core's counters say of a kernel's longest call.
    busiest_unit: str = ""

    @property
    def largest_shapes(self) -> str:
        return max((part.name for part in self.shapes), key=by_size, default="")


class Module(Struct):
    """Sums up a module and its children. With a device, the times are those of its kernels."""

    name: str
    calls: int
    forward_us: float
    backward_us: float
    flops: float


class Compute(Struct):
    """Sums up the operators whose FLOPs are counted, over the whole trace."""

    flops: float
    bytes: float
    # Their time in kernels, or with no device their own, and that of all operators.
    counted_us: float
    whole_us: float


class Collective(Struct):
    """Holds the vendor's own analysis of a collective, over the whole trace."""

    name: str
    calls: int
    bytes: int
    wait_us: float
    transfer_us: float


class MemoryHolder(Struct):
    name: str
    bytes: int


class Memory(Struct):
    device: str
    peak_bytes: int
    step: int | None
    holders: list[MemoryHolder]


class Cause(Struct):
    """Holds a finding as earlier releases stored it. It counts only where the trace is gone."""

    kind: str
    summary: str
    evidence: str
    remedy: str
    share: float
    saving_us: float | None
    where: list[Place]
    call_path: list[str]


class Symptom(Struct):
    """Measures time within the steps that may deserve a finding."""

    lost_us: float
    count: int
    culprits: list[str]
    where: list[Place] = []
    module: str = ""


class Flame(Struct, array_like=True):
    name: str
    total_us: float
    children: "list[Flame]"


class TraceAtSamples(Struct):
    """Holds what the rules on stack samples need to know of the trace."""

    # These are the times of the samples at which the trace shows such a thing.
    device_idle_ns: list[int]
    outside_compute_ns: list[int]
    communicating_ns: list[int]
    # These are medians over the steps. The first is None where there is no device.
    device_busy_us: float | None
    outside_compute_us: float
    communication_us: float
    other_us: float
    large_backward_us: float
    nan_checks_us: float
    # By phase: the device's idle share of all of it, and of its time between operators.
    idle_shares: dict[str, tuple[float, float]]
    # By phase, in a step.
    tiny_calls: dict[str, int]
    forward_is_mostly_tiny: bool
    # When the host waited for the device, for how long in a step, and for how long in forward.
    device_wait_ns: list[int] = []
    device_waits_us: float = 0
    forward_waits_us: float = 0


class Sampled(Struct):
    """Holds what the stack samples add to the trace."""

    count: int
    steps: int
    # A mean step, less the profiler's own cost where that can be told, and its parts by activity.
    step_us: float
    activities_us: dict[str, float]
    # The training thread: running, blocked, waiting for a core, and waiting for the GIL.
    states_us: dict[str, float]
    flame: Flame
    # The whole of `rank<R>.samples`, compressed with zlib.
    stacks: bytes = b""
    trace: TraceAtSamples | None = None
    causes: list[Cause] = []


class Group(Struct, frozen=True):
    name: str
    # Empty where the trace does not list them.
    members: tuple[int, ...]
    size: int


class Exchange(Struct):
    """Holds the rank's collectives, sends and receives."""

    names: list[str]
    groups: list[Group]
    # See `calls.Column`.
    table: bytes
    # From the first step or call to the last, since the epoch, and the work in that time.
    span_ns: tuple[int, int]
    work_ns: int
    step_starts_ns: list[int]
    lanes: list[bytes]
    # Who makes most of the calls: by the samples, and by the job's own ranges.
    where: list[Place]
    caller: str
    # The steps as the device ran them, with a byte for each cell: whether it computes.
    true_step_starts_ns: list[int] = []
    compute_lanes: list[bytes] = []


class Digest(Struct):
    version: int
    rank: int
    source: str
    source_bytes: int
    has_operators: bool
    steps: list[Step]
    device: DeviceTime | None
    operators: list[Operator]
    kernels: list[Operator]
    memory: list[Memory]
    symptoms: dict[str, Symptom]
    flame: Flame
    notes: list[str]
    # How long a step took before the window, where the agent could tell.
    usual_step_us: float | None = None
    host_events: int = 0
    unfinished_step: UnfinishedStep | None = None
    # The kinds of finding that were looked for. `symptoms` has only those with any time.
    measured: tuple[str, ...] = _MEASURED_UNLESS_STATED
    sampled: Sampled | None = None
    modules: list[Module] = []
    # The part of backward in which activation checkpointing runs modules again.
    recomputed_us: float = 0
    compute: Compute | None = None
    collectives: list[Collective] = []
    device_name: str | None = None
    # Where the file has several devices.
    device_id: int | str | None = None
    # From the first step's start to the last one's end, since the epoch.
    recorded_ns: tuple[int, int] | None = None
    long_gap: Symptom | None = None
    exchange: Exchange | None = None
    ascend: Ascend | None = None

    @property
    def steps_us(self) -> float:
        return sum(step.duration_us for step in self.steps)

    @property
    def has_enough_samples(self) -> bool:
        """Tells whether the samples can be relied on.

        With fewer, the samples cannot rule anything out.
        """
        return self.sampled is not None and self.sampled.count >= 40

    @property
    def is_a_fragment(self) -> bool:
        """Tells whether all that was recorded is the start of one step."""
        cut = self.unfinished_step
        is_all = cut is not None and self.steps[-1].step == cut.step
        return is_all and self.steps_us < (self.usual_step_us or 0)

    def phase_us(self, phase: str) -> float:
        return sum(step.phases_us.get(phase, 0) for step in self.steps)

    def mean_us(self, phase: str | None = None) -> float:
        """Gives the mean time of an ordinary step, or of one of its phases."""
        steps = [step for step in self.steps if not step.set_apart]
        times = (s.duration_us if phase is None else s.phases_us.get(phase, 0) for s in steps)
        return sum(times) / len(steps)


def micro(nanoseconds: float) -> float:
    return round(float(nanoseconds) / 1000, 3)


# A mean step on the device's timeline, as the watch's events have timed it.


_FEWEST_READINGS = 3
DEVICE_PHASE_NAMES = {
    "other": "the time before the batch",
    "data": "data loading",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "the update",
}


class DeviceStep(Struct):
    # Both are by the step log's phases. The second is the part in which the device surely worked.
    phases_us: dict[str, float]
    busy_us: dict[str, float]
    # By the samples, the host waits for the device for this long, so it cannot idle then.
    awaited_us: float = 0
    # By the driver's utilisation, where it has told that of a device which the rank has alone.
    utilised_us: float = 0

    @property
    def step_us(self) -> float:
        return sum(self.phases_us.values())

    def us(self, *phases: str) -> float:
        return sum(self.phases_us[phase] for phase in phases)

    def doubtful_us(self, *phases: str) -> float:
        """Gives the time for which the events do not show the device to be busy."""
        return sum(self.phases_us[phase] - self.busy_us[phase] for phase in phases)

    def most_idle_us(self, *phases: str) -> float:
        """Returns the longest that the device can have idled in those phases, or in the
        whole step.
        """
        witnessed_us = max(self.awaited_us, self.utilised_us)
        return min(self.doubtful_us(*phases or DEVICE_PHASES), self.step_us - witnessed_us)


def device_step(periods: Iterable[Period]) -> DeviceStep | None:
    """Gives None if too few of their steps were timed."""
    totals, percents = Counter[str](), []
    for period in periods:
        sampled_us = sum(
            us for _, kind, _, us in period.samples if kind == SampleKind.ORDINARY_STEP
        )
        totals.update(period.device_us, sampled=sampled_us, in_syncs=period.sync_us)
        totals.update(timed=period.device_steps, steps=period.ordinary_steps)
        is_alone = (health := period.health) is not None and health.processes == 1
        if health and is_alone and period.ordinary_steps and not period.long_steps:
            percents += [] if health.utilisation is None else [health.utilisation]
    if 2 * totals["timed"] <= min(totals["steps"], 2 * FEWEST_TIMED - 1):
        return None
    phases_us, busy_us = (
        {phase: round(totals[f"{phase}{part}_us"] / totals["timed"], 1) for phase in DEVICE_PHASES}
        for part in ("", "_busy")
    )
    step_us, share = sum(phases_us.values()), min(totals["in_syncs"] / (totals["sampled"] or 1), 1)
    utilised = fmean(percents) / 100 if len(percents) >= _FEWEST_READINGS else 0
    if step_us <= 0:
        return None
    return DeviceStep(phases_us, busy_us, round(share * step_us, 1), round(utilised * step_us, 1))
