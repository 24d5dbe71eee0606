"""A finding: something that slows or ends the job, how we know, and what to do."""

from enum import IntEnum, auto
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepscope.classify import Place

# Anything that would gain less is a note.
SMALLEST_SHARE = 0.02


class Basis(IntEnum):
    """Says what a finding rests on. Of two that claim the same time, the one listed first stays."""

    # What has happened to a process of another role, of which the run's own ending only follows.
    ANOTHER_ROLE = auto()
    ENDING = auto()
    MEMORY = auto()
    ROLES = auto()
    COLLECTIVES = auto()
    # The run's pauses, and the changes of step time that still hold.
    RUN = auto()
    # The ranks' step times, from their traces or from the watch.
    STEPS = auto()
    # These four are found on each rank, and the ranking joins them.
    WINDOW_SAMPLES = auto()
    CLOCK_SAMPLES = auto()
    RUN_SAMPLES = auto()
    TRACE = auto()
    # A change of step time that is over, and so has no part in today's step.
    PAST = auto()

    @property
    def is_of_one_rank(self) -> bool:
        return Basis.WINDOW_SAMPLES <= self <= Basis.TRACE


class Urgency(IntEnum):
    HAS_STOPPED_THE_JOB = auto()
    WILL_STOP_THE_JOB = auto()
    WAS_SURVIVED = auto()
    SLOWS_THE_JOB = auto()
    CAN_WAIT = auto()


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    summary: str
    evidence: str
    remedy: str
    # It is the mean over the ranks that have it.
    share: float = 1
    # These are the ranks at fault, and not those that wait for them.
    ranks: list[int] = []
    # The place to change comes first.
    where: list[Place] = []
    # What a step would gain with the cause gone.
    saving_us: float | None = None
    call_path: list[str] = []
    # What `share` is a share of: "step", "run", "working time", or nothing, as for a crash.
    share_of: str | None = "step"

    # The rest is for the ranking, and is not printed.
    basis: Basis
    urgency: Urgency = Urgency.SLOWS_THE_JOB
    # The thread slept for most of that time, so it may have waited for another rank.
    is_blocked: bool = False
    # It is the host's time, and nothing tells whether the device worked meanwhile.
    is_unconfirmed: bool = False
    # It is worth knowing, but nothing shows that it is a fault.
    is_a_note: bool = False
    # For the page: the step of a change of pace, and the process of another role that is at fault.
    step: int | None = None
    process: str | None = None
    # It is of the run, but holds for any few steps of it too.
    is_in_every_window: bool = False
    # A kind of finding that tells the same time, and may know its place.
    covers: str | None = None
    # The kinds of finding that would count its time again, without knowing the cause.
    explains: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        fields = self.__struct_fields__
        for name in fields[fields.index("basis") :]:
            del document[name]
        return document

    def with_more(self, evidence: str, remedy: str = "", *, because: str = "") -> "Finding":
        return replace(
            self,
            summary=self.summary + f": {because}" * bool(because),
            evidence=f"{self.evidence} {evidence}".strip(),
            remedy=remedy or self.remedy,
        )

    def has_the_place_of(self, other: "Finding") -> bool:
        """Compares functions, since two sets of samples seldom agree on the line."""
        ours, theirs = ([(p.file, p.function) for p in each.where[:1]] for each in (self, other))
        return bool(ours) and ours == theirs
