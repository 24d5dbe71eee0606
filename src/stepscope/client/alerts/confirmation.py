"""Decides when a job's trouble is sure enough to tell someone."""

import signal
import time

from stepscope.analysis.model.endings import Ending
from stepscope.client.jobs import Found
from stepscope.store.status import GONE, Status

# The other ranks get this long to say how they have ended, and a stall to pass.
_AFTER_AN_ENDING_S, _AFTER_A_STALL_S = 3.0, 7.0


class Confirmation:
    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}
        self._unsure: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._unsure)

    def forget(self, job: Found) -> None:
        self._first_seen.pop(job.lead.whole_job, None)
        self._unsure.discard(job.lead.whole_job)

    def is_sure(self, job: Found) -> bool:
        is_sure = self._judge(job)
        (self._unsure.discard if is_sure else self._unsure.add)(job.lead.whole_job)
        return is_sure

    def _judge(self, job: Found) -> bool:
        now, failing = time.time(), job.failing
        since = self._first_seen.setdefault(job.lead.whole_job, now)
        living = [status for status in job.members if status.state not in GONE]
        # A driver may end a worker on purpose. If the job needed it, more trouble follows.
        needed = [s for s in failing if not s.takes_no_steps or s.kin.starts_workers]
        needed = needed if living and len(job.members) > 1 else failing
        has_a_driver = any(s.kin.starts_workers and s.health == "serving" for s in job.members)
        if has_a_driver and all(status.health == "killed" for status in needed):
            goes_on = any(status.makes_progress or status.is_working for status in living)
            since = self._first_seen[job.lead.whole_job] = now if goes_on else since
            return bool(needed) and now - since > _AFTER_A_STALL_S
        if ended := [status for status in needed if status.health != "stalled"]:
            is_alone = len(job.members) == job.lead.world_size == 1
            first = min(since, *(status.last_seen for status in ended))
            return is_alone or any(map(_is_a_cause, ended)) or now - first > _AFTER_AN_ENDING_S
        verdicts = [(s.last_step_at or s.began) + (s.stalled_after_s or 0) for s in needed]
        # A rank that waited for another may not yet have written that it goes on.
        runs = {status.run for status in needed}
        moved = [s.progress_at or 0 for s in living if s.run in runs]
        return bool(needed) and now - max([min(since, max(verdicts)), *moved]) > _AFTER_A_STALL_S


def _is_a_cause(status: Status) -> bool:
    """No later ending can then explain it better, and its container may be about to end."""
    has_raised = status.crash is not None and status.crash.kind != "SystemExit"
    was_killed = status.signal not in (None, signal.SIGTERM, signal.SIGABRT)
    return was_killed or (has_raised and not Ending(status).only_followed)
