"""What an adviser is given, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import Accounts, Call
from stepscope.analysis.ledger.table import RUN, STEP, WINDOW, Ledger, Row
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.model.finding import ITS_TIME
from stepscope.analysis.model.profile import Profile, Sample, main_state, share_in, total_us
from stepscope.classify import Place, is_a_wait
from stepscope.store.samples import ThreadState
from stepscope.util.wording import counted, duration_us

NO_KNOWN_CAUSE = (
    "Nothing on record says why. If training needs that work, this is the place to make faster."
)
FOR_THE_OTHER = (
    "It waits for another thread or process, so that is the one to make faster. A capture samples "
    "every thread, and names what it does."
)
_DOING = {
    ThreadState.PYTHON: "holding the GIL, in Python or a library",
    ThreadState.NATIVE: "computing in native code",
    ThreadState.BLOCKED: "blocked, on a file, a socket, a lock or a sleep",
}


@dataclass
class Advice:
    kind: str
    summary: str
    # It begins in lower case, and has no full stop.
    evidence: str
    remedy: str
    owner: Owner | None = None
    # Where they are not the owner's.
    where: list[Place] = field(default_factory=list)


@dataclass
class Cost:
    """A row, and the facts around it."""

    row: Row
    ledger: Ledger
    evidence: Evidence

    @property
    def kind(self) -> str:
        return self.row.kind

    @property
    def call(self) -> Call | None:
        return self.row.account.call if self.row.account else None

    @cached_property
    def accounts(self) -> Accounts:
        run = self.evidence.run
        by_scope = {RUN: run.accounts if run else None, WINDOW: self.evidence.accounts}
        found = by_scope.get(self.row.share_of, self.ledger.accounts)
        assert found is not None
        return found

    @cached_property
    def profile(self) -> Profile:
        """Returns the profile of the rank that has most of this cost."""
        if (account := self.row.account) is None:
            return self.accounts.profiles[
                max(self.ledger.leads, key=self.ledger.no_core_us.__getitem__)
            ]
        ranks = [rank for rank in self.row.ranks if rank in account.by_rank] or account.by_rank
        return self.accounts.profiles[max(ranks, key=lambda r: total_us(account.by_rank[r]))]

    @property
    def samples(self) -> list[Sample]:
        return self.row.account.by_rank[self.profile.rank] if self.row.account else []

    @cached_property
    def owner(self) -> Owner:
        known = self.row.account.owner if self.row.account else None
        return known or owners.outer_owners(self.samples, self.profile)[0]

    @property
    def taken(self) -> str:
        """Gives words such as "52.0 ms a step", or how often it came if not in every step."""
        row, ledger = self.row, self.ledger
        if row.share_of == ledger.each:
            each = "a step" if row.share_of == STEP else "a second"
            return f"{ITS_TIME} {each}" + (
                " with the device idle" if ledger.sees_the_device and not self.call else ""
            )
        whole = f"{ITS_TIME} of the {row.share_of}'s {duration_us(ledger.totals[row.share_of][0])}"
        if row.count == 1:
            return f"{whole}, all at once,"
        each = duration_us(row.us / (row.count or 1))
        return f"{whole}, about {counted(row.count or 1, 'time')} {each},"


def is_blocked(samples: Sequence[Sample]) -> bool:
    return share_in(samples, ThreadState.BLOCKED) > 0.5


def waits_for_another(samples: Sequence[Sample]) -> bool:
    """Tells a wait on a queue, an event or a future."""
    return 2 * total_us(s for s in samples if is_a_wait(s.stack)) > total_us(samples)


def doing(samples: Sequence[Sample]) -> str:
    if (state := main_state(samples)) not in _DOING:
        return ""
    return f"; {share_in(samples, state):.0%} of that is spent {_DOING[state]}"
