"""What only Ascend's results tell: the clock, the counters, packets, links and groups."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct


class Packets(NamedTuple):
    """Sums up the packets of one size that a collective has sent over one transport."""

    transport: str
    bytes: int
    number: int
    ns: float


class Transfer(NamedTuple):
    """Describes one call of a collective, a send or a receive."""

    name: str
    start_ns: int
    elapsed_ns: int
    # The part in which data moved, on several links at once.
    transit_ns: float
    bytes: float
    packets: list[Packets]


class KernelDetails(NamedTuple):
    flops: float
    # The busiest unit that computes or moves data, and the scalar unit, as shares of the time.
    unit: str
    busy: float
    scalar: float
    # The blocks into which it is split. One core runs one at a time.
    blocks: int
    is_cube: bool


class Link(Struct):
    """Sums up what one rank has moved to or from another, in one group."""

    # The group's role, such as "dp". Empty where its ranks are not known.
    group: str
    # Ranks of the job, or with no role, of the group.
    source: int
    destination: int
    transport: str
    bytes: float
    transit_us: float

    @property
    def bytes_per_second(self) -> float:
        return 1e6 * self.bytes / self.transit_us

    @property
    def has_moved_enough(self) -> bool:
        """Tells whether the link has moved enough to show its speed.

        With less, its time is latency.
        """
        return self.bytes >= 4 << 20

    @property
    def ends(self) -> str:
        return f"ranks {self.source} and {self.destination}" + ("" if self.group else " of a group")


class ParallelGroup(Struct):
    role: str
    ranks: list[int]


@dataclass
class AscendRecords:
    """Holds what the readers find beside a trace's events."""

    # Times, each with the AI Core's clock in MHz from then on.
    clock: list[tuple[int, float]] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    # By the start of a kernel.
    kernels: dict[int, KernelDetails] = field(default_factory=dict)
    # The most cycles that all cube cores together have made in a microsecond of a kernel.
    cube_mhz: float = 0
    links: list[Link] = field(default_factory=list)
    # By the number that the vendor's tables give a group.
    groups: dict[str, ParallelGroup] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    cores: int = 0
    rated_mhz: float = 0


class Ascend(Struct):
    """Holds what a digest keeps of that."""

    # The mean while kernels ran, and the rated one or else the highest that was recorded.
    clock_mhz: float | None
    full_mhz: float | None
    is_rated: bool
    # The time of the kernels that the steps wait for, and the mean clock during those.
    binding_us: float
    binding_mhz: float | None
    peak_tflops: float | None
    peak_source: str | None
    links: list[Link]
    groups: list[ParallelGroup]
    variables: dict[str, str]


@dataclass
class Failure:
    time: float
    # A key of the reader's patterns, such as "kernel". With "time-out" it only waited.
    kind: str
    text: str
    kernel: str = ""
    reason: str = ""
    # Of a time-out: the call with its size, its group, and the rank there that it waited for.
    call: str = ""
    group: str = ""
    peer: int | None = None
    # A device that HCCL's heartbeat has found stuck or lost, in words.
    heartbeat: str = ""


@dataclass
class ProcessLog:
    """What CANN's log tells of one process: its first failure, and its place in HCCL's groups."""

    pid: int
    began: float
    ended: float
    rank: int | None = None
    failure: Failure | None = None
    # By a group's name: the process's rank in it, and the group's size.
    groups: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def has_timed_out(self) -> bool:
        return self.failure is not None and self.failure.kind == "time-out"
