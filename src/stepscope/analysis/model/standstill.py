"""Where the ranks of a job that does not move are: by their stacks, and by their collectives."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope import classify
from stepscope.classify import Activity, Origin
from stepscope.store.samples import Frame
from stepscope.store.trouble import Awaited, WorkerStack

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
        """Once the queue is full, any launch waits, and then many ranks stop on one line."""
        stack = classify.with_modules(self.frames)
        if not self.on_a_device or self.frozen or classify.activity(stack) is Activity.LOADER:
            return False
        is_a_launch = self.is_with_the_most and classify.origin(stack[-1]) is not Origin.RUNTIME
        return is_a_launch or classify.may_wait_for_the_device(stack, self.line)


@dataclass
class Standstill:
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
