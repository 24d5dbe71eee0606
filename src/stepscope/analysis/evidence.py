"""All that is known of a job, in one set of types.

A capture, a run, `attach` and `top` differ only in which parts they have.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from stepscope.analysis.ledger.accounts import Accounts
from stepscope.analysis.ledger.start_up import Start
from stepscope.analysis.metrics import means
from stepscope.analysis.metrics.memory_growth import Series
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.metrics.stragglers import Straggler, WatchedSteps
from stepscope.analysis.model.ascend import ProcessLog
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.incidents import Endings, StalledRanks
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.model.roles import Roles
from stepscope.analysis.ranks.matching import Collectives
from stepscope.analysis.read.torch_dumps import Snapshot
from stepscope.analysis.run.summary import MeasuredRun
from stepscope.analysis.thresholds import MANY_STEPS
from stepscope.store.numerics import Inspection
from stepscope.store.status import Status
from stepscope.store.trouble import Holders

Part = Literal[
    "traces",
    "collectives",
    "samples",
    "steps",
    "run",
    "endings",
    "standstills",
    "memory",
    "holders",
    "snapshots",
    "cann_logs",
    "roles",
    "start",
    "values",
    "inspections",
]


@dataclass(frozen=True)
class Evidence:
    # What the question is about: a "run", some "traces", "samples" by the clock, or "values".
    about: str
    traces: list[Digest] = field(default_factory=list)
    # The calls of all ranks, where they could be matched.
    collectives: Collectives | None = None
    # The stack samples of a window, or those that were taken by the clock.
    accounts: Accounts | None = None
    steps: WatchedSteps | None = None
    run: MeasuredRun | None = None
    endings: Endings | None = None
    standstills: list[StalledRanks] = field(default_factory=list)
    memory: list[Series] = field(default_factory=list)
    # The containers that grew during a capture, by rank.
    holders: dict[int, Holders] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)
    cann_logs: list[ProcessLog] = field(default_factory=list)
    roles: Roles | None = None
    start: Start | None = None
    # The statuses that have a loss or the like, and the windows that looked at values.
    values: list[Status] = field(default_factory=list)
    inspections: list[Inspection] = field(default_factory=list)
    has_several_ranks: bool = False
    # By rank.
    environments: dict[int, dict[str, str]] = field(default_factory=dict)

    @property
    def timelines(self) -> list[RunTimeline]:
        return self.run.timelines if self.run else []

    @property
    def samples(self) -> list[Profile]:
        of_the_run = (
            [timeline.profile for timeline in self.timelines] if self.about == "run" else []
        )
        return [*(self.accounts.profiles.values() if self.accounts else ()), *of_the_run]

    @cached_property
    def straggler(self) -> Straggler | None:
        """Goes by the phases of the traces, or else by those of the watch."""
        if self.traces or self.steps is None:
            found = means.straggler(self.traces)
            return None if found and self.was_late_by_chance(found.rank, found.delay_us) else found
        return None if self.steps.lacks_the_device else self.steps.straggler

    @cached_property
    def least_waiting(self) -> Digest | None:
        """Picks the trace of the rank that the others wait for.

        With a device only a straggler counts, since ranks also differ in what they hide.
        """
        slowest = [d for d in self.traces if self.straggler and d.rank == self.straggler.rank]
        on_hosts = [digest for digest in self.traces if digest.device is None]
        return min(slowest or on_hosts, key=lambda d: d.mean_us("communication"), default=None)

    def was_late_by_chance(self, rank: int, excess_us: float) -> bool:
        """Weighs the few steps of the traces against the many of the step log."""
        are_few = all(len(digest.steps) < MANY_STEPS for digest in self.traces)
        return are_few and self.steps is not None and self.steps.was_late_by_chance(rank, excess_us)

    def has(self, part: Part) -> bool:
        return bool(getattr(self, part))
