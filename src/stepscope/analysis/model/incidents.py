"""What is known of a job that has ended badly or stands still."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stepscope import classify
from stepscope.classify import Activity, Origin
from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.store.trouble import Awaited, Crash, OutOfMemory, WorkerStack

# How ranks ended, and which of them failed first.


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
        # Ranks that are told to stop leave at different moments, and may fail on each other.
        if self.status.signal == signal.SIGTERM:
            self.fatal = None
            if self.only_followed:
                self.status = replace(self.status, crash=None)

    @property
    def only_followed(self) -> bool:
        """Tells whether the rank only lost a peer, gave up waiting for one, or was told to stop."""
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
    """Names the signal that asked the job to stop, if one did.

    The exit codes are those that a shell gives for these signals, and that handlers copy.
    """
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


# Where the ranks of a job that does not move are: by their stacks, and by their collectives.


UNNAMED = "collective"
# Every rank must give these the same sizes.
_EQUAL_SIZES = re.compile(r"all_?reduce|broadcast|reduce_scatter|gather_base|into_tensor|^reduce$")


class Operation(NamedTuple):
    group: str
    description: str
    number: int
    name: str
    # Of a send or a receive: the other rank's number within the group.
    peer: int | None
    sizes: str
    frames: list[Frame]

    @property
    def signature(self) -> tuple[str, str]:
        return self.name, self.sizes if _EQUAL_SIZES.search(self.name) else ""

    def __str__(self) -> str:
        named = self.description not in ("", "undefined")
        return (
            f"{self.name} number {self.number} of group {self.description if named else self.group}"
        )


@dataclass
class RankRecord:
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The oldest first.
    unfinished: list[Operation] = field(default_factory=list)
    # By group: the number of the last collective that it entered, and of the last send or receive.
    entered: dict[str, int] = field(default_factory=dict)
    exchanged: dict[str, int] = field(default_factory=dict)
    # By group, of either kind, for groups of which the dump has no entry.
    enqueued: dict[str, int] = field(default_factory=dict)
    finished: Counter[tuple[str, str]] = field(default_factory=Counter)
    last_frames: list[Frame] = field(default_factory=list)


@dataclass
class RankState:
    frames: list[Frame] = field(default_factory=list)
    record: RankRecord | None = None
    # The text of its innermost line, and the rank that a blocking send or receive is with.
    line: str = ""
    peer: int | None = None
    workers: list[WorkerStack] = field(default_factory=list)
    # The last step of one that has finished.
    finished_after: int | None = None
    frozen: bool = False
    handling: str = ""
    target: Awaited | None = None
    threads: list[list[Frame]] | None = None
    on_behalf_of: str = ""
    on_a_device: bool = False
    # Most ranks stand on this very line, though not all do.
    is_with_the_most: bool = False

    @property
    def has_finished(self) -> bool:
        return self.finished_after is not None

    @property
    def has_collectives(self) -> bool:
        return self.record is not None and bool(self.record.entered)

    @property
    def seems_to_wait(self) -> bool:
        stack = classify.with_modules(self.frames)
        waits = classify.may_wait_for_ranks(stack, self.line) or self.waits_for_its_device
        return waits and not self.frozen

    @property
    def waits_for_its_device(self) -> bool:
        """Tells whether the rank waits for its own device.

        Once the queue is full, any launch waits, and then many ranks stop on one line.
        """
        stack = classify.with_modules(self.frames)
        if not self.on_a_device or self.frozen or classify.activity(stack) is Activity.LOADER:
            return False
        is_a_launch = self.is_with_the_most and classify.origin(stack[-1]) is not Origin.RUNTIME
        return is_a_launch or classify.may_wait_for_the_device(stack, self.line)


@dataclass
class StalledRanks:
    ranks: dict[int, RankState]
    world_size: int
    # It is None for flight-recorder dumps, which may also be those of a healthy job.
    seconds: float | None = None
    # It is None where the job was only sampled for those seconds.
    after_step: int | None = None
    is_over: bool = False

    def __post_init__(self) -> None:
        places = Counter(each.frames[-1] for each in self.ranks.values() if each.frames)
        for each in self.ranks.values():
            count = places[each.frames[-1]] if each.frames else 0
            each.is_with_the_most = len(self.ranks) / 2 < count < len(self.ranks)


# Words for what a blocked thread waits for, and what to do about it.


def describe_awaited(awaited: Awaited) -> str:
    kind, target, detail = awaited
    held, other = f", held by {detail}" if detail else "", detail or "another process"
    return {
        "file": f"the file {detail} ({target})" if detail else target,
        "file_lock": f"a lock on the file {target}{held}",
        "peer": f"the peer at {target}",
        "full_pipe": f"room in {target}, a full pipe that {other} should read",
        "empty_pipe": f"a pipe that {other} writes to",
        "workers": "DataLoader workers that are starting",
        "child": f"the end of {detail or f'its child {target}'}",
    }.get(kind, f"the lock {target}{held}")


def awaited_in_brief(awaited: Awaited) -> str:
    kind, target, _ = awaited
    return (
        f"it waits for storage ({target})"
        if kind == "file"
        else f"it waits for {describe_awaited(awaited)}"
    )


def awaited_remedy(awaited: Awaited) -> str:
    return {
        "file": "Check that storage and what else uses it, or use a local disk.",
        "file_lock": "Give each process a file of its own, or hold that lock for less long.",
        "peer": "Check that service, and the way to it.",
        "full_pipe": "Have the reader empty that pipe while the writer runs, as communicate() "
        "does, or send the output to a file. Take a queue's items before joining its process.",
        "empty_pipe": "Look at what the writer does, or why it has ended, and add a time-out.",
        "workers": "Make the DataLoader once, with persistent_workers=True.",
        "child": "Look at what that process does, or do not wait for it here.",
    }.get(awaited[0], "Let the holder do its slow work outside the lock.")
