"""How ranks ended, and which of them failed first."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.store.trouble import Crash, OutOfMemory

LOST_A_PEER = re.compile(
    r"Connection (closed by|reset)|Broken pipe|ncclRemoteError|remote process exited"
    r"|(NCCL|HCCL) communicator was aborted|Dist(Network|Store)Error|Read error|failed to recv"
    r"|Timed out (waiting|after)|Watchdog caught collective|Application timeout caused pair closure"
    r"|Socket closed",
    re.IGNORECASE,
)
# HCCL's time-outs come from whichever call next waits for the device, under a general first line.
_HCCL_TIME_OUT = re.compile(r"\bEI000[26]\b|error code is (507048|507046|107020)\b")
# A status is written every two seconds, and a launcher ends the others at once.
_SEEN_WITHIN_S = 5.0


@dataclass
class Ending:
    status: Status
    # faulthandler's name for the signal, and the stack of the thread that got it.
    fatal: tuple[str, list[Frame]] | None = None

    def __post_init__(self) -> None:
        """Ranks that are told to stop leave at different moments, and may fail on each other."""
        if self.status.signal == signal.SIGTERM:
            self.fatal = None
            if self.only_followed:
                self.status = replace(self.status, crash=None)

    @property
    def only_followed(self) -> bool:
        """It lost a peer, gave up waiting for one, or was told to stop."""
        crash = self.status.crash
        if crash is None:
            return False
        stopped = stopped_by(crash) is not None
        in_torch = bool(crash.frames) and crash.frames[-1].module.startswith("torch.")
        is_torchs = in_torch or "gloo" in crash.message or crash.kind.startswith("Dist")
        if _HCCL_TIME_OUT.search(crash.message):
            return True
        return stopped or (is_torchs and bool(LOST_A_PEER.search(f"{crash.kind} {crash.message}")))

    @property
    def was_killed_for_memory(self) -> bool:
        return bool(self.status.kills and self.status.kills.since)


@dataclass
class Refusal:
    """The allocator has refused a request of this rank's."""

    rank: int
    event: OutOfMemory
    snapshot: str | None
    was_survived: bool


@dataclass
class Endings:
    """This is of one run, and is empty while all is well."""

    failed: list[Ending]
    finished: list[Status]
    refusals: list[Refusal]


def stopped_by(crash: Crash) -> str | None:
    """The exit codes are those that a shell gives for these signals, and that handlers copy."""
    if crash.kind == "KeyboardInterrupt" or crash.message == "exit code 130":
        return "Ctrl-C or SIGINT"
    return "SIGTERM, going by its exit code of 143" if crash.message == "exit code 143" else None


def first_failures(endings: Sequence[Ending]) -> list[Ending]:
    """Picks those with a cause of their own. A plain kill has one only if nothing explains it."""
    own = [e for e in endings if e.fatal or (e.status.crash and not e.only_followed)]
    killed = [e for e in endings if e.status.crash is None and not e.fatal]
    first = min(map(ended_at, own), default=float("inf"))
    earlier = [ending for ending in killed if ended_at(ending) + _SEEN_WITHIN_S < first]
    if earlier:
        last = min(map(ended_at, earlier)) + _SEEN_WITHIN_S
        together = [ending for ending in earlier if ended_at(ending) <= last]
        # A launcher sends SIGTERM to the others once one has died.
        return [each for each in together if each.status.signal != signal.SIGTERM] or together
    return sorted(own, key=ended_at)


def ended_at(ending: Ending) -> float:
    return ending.status.crash.time if ending.status.crash else ending.status.updated
