"""A run's trouble, from what its ranks left in the control folder."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from stepscope.analysis.model.endings import Ending, Endings, Refusal, first_failures
from stepscope.analysis.model.standstill import RankState, Standstill
from stepscope.analysis.readers import flight_dumps
from stepscope.errors import StepscopeError
from stepscope.store import stacks, start_up, trouble
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.start_up import StartUp
from stepscope.store.status import GONE, Status
from stepscope.store.status_record import SUSPENDED, WAITING
from stepscope.store.trouble import Holders, OutOfMemory, Stall

T = TypeVar("T")
# No rank is overdue sooner than this.
_LATER_S = 3.0
_NO_REASON = (None, SUSPENDED, WAITING)


def read(control: ControlFolder, statuses: Sequence[Status]) -> tuple[Endings, Standstill | None]:
    failed = [
        Ending(status, stacks.read_fatal(control, status.files_run, status.rank))
        for status in statuses
        if status.health in ("crashed", "killed")
    ]
    finished = [status for status in statuses if status.health == "finished"]
    refusals = [refusal for status in statuses if (refusal := _refusal(control, status))]
    stalls = {status.rank: _stall(control, status) for status in statuses}
    has_hung = _hung(control, statuses, stalls, failed)
    standstill = _standstill(control, statuses, stalls) if has_hung else None
    return Endings(failed, finished, refusals), standstill


def start_ups(control: ControlFolder, statuses: Sequence[Status]) -> list[StartUp]:
    """Of the ranks that have taken no step, and are not known to serve."""
    starting = (s for s in statuses if not s.step and s.health not in ("serving", "finished"))
    return list(filter(None, (_read(control, s, start_up.KIND, StartUp) for s in starting)))


def holders_in(captures: Sequence[Path], rank: int) -> Holders | None:
    """Reads those of the last capture that has looked."""
    for folder in reversed(captures):
        with suppress(OSError, StepscopeError):
            path = folder / f"rank{rank}{trouble.HOLDERS_SUFFIX}"
            return read_document(path, trouble.VERSION, Holders)
    return None


def _refusal(control: ControlFolder, status: Status) -> Refusal | None:
    if (event := _read(control, status, trouble.OUT_OF_MEMORY, OutOfMemory)) is None:
        return None
    name = stacks.file_name(status.files_run, status.rank, trouble.SNAPSHOT)
    snapshot = next((str(home / name) for home in control.homes if (home / name).exists()), None)
    went_on = status.step > event.step or status.health == "finished"
    return Refusal(status.rank, event, snapshot, went_on)


def _read(control: ControlFolder, status: Status, kind: str, shape: type[T]) -> T | None:
    for home in control.homes:
        with suppress(OSError, StepscopeError):
            path = home / stacks.file_name(status.files_run, status.rank, kind)
            return read_document(path, trouble.VERSION, shape)
    return None


def _stall(control: ControlFolder, status: Status) -> Stall | None:
    """Gives the rank's stall only if it has not come out of it."""
    stall = _read(control, status, trouble.STALL, Stall)
    return stall if stall is not None and stall.time > (status.last_step_at or 0) else None


def _hung(
    control: ControlFolder,
    statuses: Sequence[Status],
    stalls: Mapping[int, Stall | None],
    ended: Sequence[Ending],
) -> bool:
    """It is stalled now, or was when something from outside ended it."""
    is_stalled = any(status.health == "stalled" for status in statuses)
    if not ended:
        return is_stalled
    had_a_reason = any(e.status.runs_the_model or e.status.pause not in _NO_REASON for e in ended)
    if not is_stalled and (had_a_reason or all(e.status.pause == SUSPENDED for e in ended)):
        return False
    was_stalled = is_stalled or any(_was_stalled(e.status, stalls[e.status.rank]) for e in ended)
    for ending in first_failures(ended):
        # A watchdog aborts a rank that has waited too long.
        aborted = ending.fatal is not None and "Abort" in ending.fatal[0] and len(statuses) > 1
        if ending.status.crash or (ending.fatal and not aborted) or ending.was_killed_for_memory:
            return False
        status = ending.status
        frozen = stacks.read_dump(control, status.files_run, status.rank, "frozen.txt")
        froze = frozen is not None and frozen["time"] >= status.updated
        first_stall = min((stall.time for stall in stalls.values() if stall), default=0)
        if not stalls[status.rank] and not froze and status.updated < first_stall - _LATER_S / 2:
            return False  # It died, and then the others waited for it.
        was_stalled |= froze
    return was_stalled


def _was_stalled(status: Status, stall: Stall | None) -> bool:
    since = status.last_step_at or status.watched_from or status.updated
    return stall is not None and max(status.updated, stall.time) - since >= (
        status.stalled_after_s or 0
    )


def _standstill(
    control: ControlFolder, statuses: Sequence[Status], stalls: Mapping[int, Stall | None]
) -> Standstill:
    is_over = all(status.state in GONE and status.health != "stalled" for status in statuses)
    end = max(status.updated for status in statuses) if is_over else _now(statuses[0])
    since = max(status.last_step_at or status.watched_from or end for status in statuses)
    ranks = {status.rank: _state(control, status, stalls[status.rank]) for status in statuses}
    for status in statuses:
        ranks[status.rank].on_a_device = status.device not in (None, "CPU")
    step = min(status.step for status in statuses)
    return Standstill(ranks, statuses[0].world_size, end - since, step, is_over)


def _state(control: ControlFolder, status: Status, stall: Stall | None) -> RankState:
    if stall is not None:
        dump = _read(control, status, trouble.COLLECTIVES, dict[str, Any])
        record = None
        with suppress(StepscopeError):
            record = (
                flight_dumps.record_of(dump) if dump and dump.get("step") == stall.step else None
            )
        return RankState(
            stall.frames,
            record,
            stall.line,
            stall.peer,
            stall.workers,
            frozen=stall.frozen,
            handling=stall.handling,
            target=stall.target,
            threads=stall.threads,
            on_behalf_of=stall.on_behalf_of,
        )
    if status.health == "finished":
        return RankState(finished_after=status.step)
    frozen = stacks.read_dump(control, status.files_run, status.rank, "frozen.txt")
    if frozen is not None and frozen["time"] >= status.updated:
        texts = next((thread["frames"] for thread in frozen["threads"] if thread["training"]), [])
        return RankState(list(map(stacks.frame_of, texts)), frozen=True)
    is_silent = status.health == "stalled" and _now(status) - status.updated > 2 * _LATER_S
    return RankState(status.stack, frozen=is_silent)


def _now(status: Status) -> float:
    return status.as_of or time.time()
