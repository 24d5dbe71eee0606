"""What the monitor knows of any process that it watches, whether or not that has an agent."""

import os
import pwd
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from stepscope.base import processes
from stepscope.channel.messages import Launch
from stepscope.host.memory import kill_count_files
from stepscope.runtime.context import Context
from stepscope.runtime.event_log import Event
from stepscope.store import status
from stepscope.store.trouble import KillCount, kills_in


class Watched:
    def __init__(self, launch: Launch, context: Context, since: float, kin: list[int]) -> None:
        """`kin` has its own pid, and then those of its ancestors in the job."""
        self.launch, self.context, self.since = launch, context, since
        self.pid, self.event_log = context.identity.pid, context.event_log
        self.started = status.process_start(self.pid)
        # Its files have this for the run's name until its first step.
        self.start_up_run = context.run
        self.kin, self._ties = kin, list[str]()
        for pid in kin:
            with suppress(OSError):
                self._ties.append(processes.unique_name(pid))
        self.starts_workers = False
        self.on_capture_for_a_url: Callable[[Event], None] = lambda event: None
        self.copy_to_the_mirror: Callable[[float], None] = lambda within_s: None
        # What its last status has said is wrong, if anything.
        self.trouble: str | None = None
        self.gone_at: float | None = None
        # Its last files are written.
        self.is_finished = False
        counts = ((file, kills_in(file)) for file in kill_count_files(process=str(self.pid)))
        self._kills = next((KillCount(f, n) for f, n in counts if n is not None), None)

    @property
    def step(self) -> int:
        return 0

    @property
    def step_s(self) -> float:
        return 0

    @property
    def memory_grows(self) -> bool:
        return False

    def status(self, state: str) -> status.Status:
        """As far as it is the same for all."""
        identity = self.context.identity
        found = status.Status(
            version=status.VERSION,
            updated=time.time(),
            host=identity.host,
            pid=identity.pid,
            process_start=self.started,
            job=identity.job,
            run=self.context.run,
            rank=identity.rank,
            world_size=identity.world_size,
            mode="daemon" if self.launch.folder is None else "file",
            daemons={},
            state=state,
            step=self.step,
            global_step=None,
            step_time_s=None,
            recent=None,
            driver=None,
            backend=None,
            close=None,
            config_error=None,
            outcomes=list(self.event_log.outcomes),
            warnings=list(self.event_log.warnings),
            health="starting",
            watched_from=round(self.since, 3),
            kills=self._kills,
            monitor=None if self.gone_at is not None else os.getpid(),
            name=identity.known_as,
            owner=_owner(),
            role=identity.role,
            kin=status.Kin(
                ties=[*self._ties, *filter(None, [identity.ray_job])],
                peers=identity.peers,
                names_a_role=identity.names_a_role,
                starts_workers=self.starts_workers
                or bool(identity.ray_job and not identity.is_a_worker),
                has_an_optimizer=False,
                command=identity.command,
                wants_alerts=bool(self.launch.alert_url),
            ),
        )
        if state == "dead":
            status.count_kills(found)
        return found


@cache
def _owner() -> str:
    """A container's user may have no name."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
