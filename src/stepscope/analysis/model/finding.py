"""A finding: something that costs the job time or ends it, how we know, and what to do."""

from enum import IntEnum, auto
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepscope.classify import Place

# A cost alleges no fault. A regression rests on a comparison, and a defect on a recorded fact.
Claim = Literal["cost", "regression", "defect"]
# Stands in a finding's words for its time in a step, until the ledger has settled that.
ITS_TIME = "\N{OBJECT REPLACEMENT CHARACTER}"


class Basis(IntEnum):
    """Says what a finding rests on, and so where the page shows its evidence."""

    # What has happened to a process of another role, of which the run's own ending only follows.
    ANOTHER_ROLE = auto()
    ENDING = auto()
    # The loss and the like, or a window that looked at values.
    VALUES = auto()
    MEMORY = auto()
    ROLES = auto()
    COLLECTIVES = auto()
    # The run's pauses, and the changes of step time that still hold.
    RUN = auto()
    # The ranks' step times, from their traces or from the watch.
    STEPS = auto()
    WINDOW_SAMPLES = auto()
    CLOCK_SAMPLES = auto()
    RUN_SAMPLES = auto()
    TRACE = auto()
    # A change of step time that is over, and so has no part in today's step.
    PAST = auto()


class Urgency(IntEnum):
    HAS_STOPPED_THE_JOB = auto()
    HAS_STOPPED_LEARNING = auto()
    WILL_STOP_THE_JOB = auto()
    WAS_SURVIVED = auto()
    SLOWS_THE_JOB = auto()
    # It is not the job's own, is over, or happened only once.
    COMES_SECOND = auto()
    CAN_WAIT = auto()


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    claim: Claim = "defect"
    summary: str
    evidence: str
    remedy: str
    share: float = 1
    share_low: float = 1
    share_high: float = 1
    # These are the ranks at fault, and not those that wait for them.
    ranks: list[int] = []
    # The place to change comes first.
    where: list[Place] = []
    # What a step would gain with the cause gone.
    saving_us: float | None = None
    call_path: list[str] = []
    # What `share` is a share of: "step", "run", "window", "working time", or nothing.
    share_of: str | None = "step"
    # Of a finding that the config accepts: the reason that it gives, which may be empty.
    accepted_because: str | None = None
    # The rest is not printed.
    basis: Basis
    urgency: Urgency = Urgency.SLOWS_THE_JOB
    # The rows from which the ledger is to split its time, by their kinds or keys, in this order.
    part_of: tuple[str, ...] = ()
    # The key of its row, and those of the rows whose news it tells too.
    row: str = ""
    covers: tuple[str, ...] = ()
    # It is the host's time, and nothing tells whether the device worked meanwhile.
    is_unconfirmed: bool = False
    # It is worth knowing, but nothing shows that it is a fault.
    is_a_note: bool = False
    # For the page: the step of a change of pace, and the process of another role that is at fault.
    step: int | None = None
    process: str | None = None
    # Until the job runs out of what it leaks.
    left_s: float | None = None
    # Of several ranks, the one that the evidence is about.
    worst_rank: int | None = None

    @property
    def shown_rank(self) -> int | None:
        return next(iter(self.ranks), None) if self.worst_rank is None else self.worst_rank

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        return {name: value for name, value in document.items() if name not in UNPRINTED}

    def with_more(self, evidence: str, remedy: str = "", *, because: str = "") -> "Finding":
        return replace(
            self,
            summary=self.summary + (f": {because}" if because else ""),
            evidence=f"{self.evidence} {evidence}".strip(),
            remedy=remedy or self.remedy,
        )


UNPRINTED = Finding.__struct_fields__[Finding.__struct_fields__.index("basis") :]
