"""The processes of a job with several roles, and what each did at the same moments."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from stepscope.classify import Stack
from stepscope.store.role_log import RoleSample, WorkState
from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.util.wording import named_ranks


@dataclass(eq=False)
class RoleMember:
    status: Status
    role: str
    looks: list[RoleSample] = field(default_factory=list)
    # faulthandler's name for the signal that it died of, and the stack of the thread that got it.
    fatal: tuple[str, list[Frame]] | None = None
    # By the job's moments. None where it was not looked at, or was not running.
    at: list[RoleSample | None] = field(default_factory=list)

    def __str__(self) -> str:
        status = self.status
        rank = f"{named_ranks([status.rank])}, " if status.world_size > 1 else ""
        return f"{self.role} ({rank}process {status.pid} on {status.host})"

    def is_doing(self, moment: int, doing: WorkState) -> bool:
        return (look := self.at[moment]) is not None and look.doing is doing


@dataclass
class Roles:
    members: list[RoleMember]
    # Those of the run that is asked about. The step is theirs, and so is the wait that matters.
    trainers: list[RoleMember]
    # The looks of the first trainer, from its first step to its last.
    moments: list[RoleSample]
    seconds: float
    step_us: float | None

    @cached_property
    def by_role(self) -> dict[str, list[RoleMember]]:
        found: dict[str, list[RoleMember]] = {}
        for member in sorted(self.members, key=lambda each: (each not in self.trainers, each.role)):
            found.setdefault(member.role, []).append(member)
        return found

    @cached_property
    def waits(self) -> list[int]:
        """Returns the moments at which no trainer worked.

        While one does, the others wait for that one.
        """
        return [
            moment
            for moment in range(len(self.moments))
            if not any(each.is_doing(moment, WorkState.WORKING) for each in self.trainers)
        ]

    @cached_property
    def stacks_of_the_wait(self) -> frozenset[Stack]:
        """Gives those in which the trainers mostly wait while another role works."""
        others = [member for member in self.members if member not in self.trainers]
        balance: Counter[Stack] = Counter()
        for moment in self.waits:
            is_for_a_role = any(self.is_at_work(member, moment) for member in others)
            for look in filter(None, (trainer.at[moment] for trainer in self.trainers)):
                balance[look.stack] += 1 if is_for_a_role else -1
        return frozenset(+balance)

    def is_at_work(self, member: RoleMember, moment: int) -> bool:
        """Tells whether a process works at that moment.

        The call of a server counts as work where no process of the job is seen to answer it.
        """
        if member.is_doing(moment, WorkState.CALLING):
            return moment not in self._answered
        return member.is_doing(moment, WorkState.WORKING)

    @cached_property
    def _answered(self) -> set[int]:
        def calls(members: list[RoleMember], moment: int) -> bool:
            return any(each.is_doing(moment, WorkState.CALLING) for each in members)

        return {
            moment
            for moment in range(len(self.moments))
            for members in self.by_role.values()
            if not calls(members, moment) and members[0] not in self.trainers
            if any(each.is_doing(moment, WorkState.WORKING) for each in members)
        }
