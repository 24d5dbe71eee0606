"""A run's trouble, from what its ranks left in the control folder."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from stepscope import classify
from stepscope.analysis.model.incidents import (
    Ending,
    Endings,
    RankState,
    Refusal,
    StalledRanks,
    first_failures,
)
from stepscope.analysis.read import torch_dumps
from stepscope.errors import StepscopeError
from stepscope.store import job_facts, stacks, trouble
from stepscope.store import status as health
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.job_facts import StartUp
from stepscope.store.status import GONE, SUSPENDED, TROUBLE, WAITING, Status
from stepscope.store.trouble import Holders, OutOfMemory, Stall
from stepscope.util.wording import duration, named_ranks

T = TypeVar("T")
# No rank is overdue sooner than this.
_LATER_S = 3.0
_NO_REASON = (None, SUSPENDED, WAITING)


def read(control: ControlFolder, statuses: Sequence[Status]) -> tuple[Endings, StalledRanks | None]:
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
    """Reads the start-ups of the ranks that have taken no step, and are not known to serve."""
    starting = (s for s in statuses if not s.step and s.health not in ("serving", "finished"))
    return list(
        filter(None, (_read(control, s, job_facts.START_UP_KIND, StartUp) for s in starting))
    )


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
    """Tells whether it is stalled now, or was when something from outside ended it."""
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
) -> StalledRanks:
    is_over = all(status.state in GONE and status.health != "stalled" for status in statuses)
    end = max(status.updated for status in statuses) if is_over else _now(statuses[0])
    since = max(status.last_step_at or status.watched_from or end for status in statuses)
    ranks = {status.rank: _state(control, status, stalls[status.rank]) for status in statuses}
    for status in statuses:
        ranks[status.rank].on_a_device = status.device not in (None, "CPU")
    step = min(status.step for status in statuses)
    return StalledRanks(ranks, statuses[0].world_size, end - since, step, is_over)


def _state(control: ControlFolder, status: Status, stall: Stall | None) -> RankState:
    if stall is not None:
        dump = _read(control, status, trouble.COLLECTIVES, dict[str, Any])
        record = None
        with suppress(StepscopeError):
            record = (
                torch_dumps.flight_record(dump) if dump and dump.get("step") == stall.step else None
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


_WORDS = {
    health.DEBUGGING: "is stopped in a debugger",
    health.WAITING_FOR_INPUT: "waits for input",
    health.SUSPENDED: "is suspended",
    health.STARTING_WORKERS: "waits for its DataLoader's workers to start",
    health.SAVING: "is writing files",
    health.BUSY: "is busy",
    health.IDLE: "is idle, between two cells, commands or tasks",
    "starting": "is starting, and was last seen",
    health.WAITING: "waits for another process",
}


def describe_pause(ranks: Sequence[Status]) -> str | None:
    """Says why a job takes no step just now, where that is no hang."""
    trainers = [status for status in ranks if not status.takes_no_steps or status.world_size > 1]
    if any(status.health in TROUBLE for status in ranks):
        return None
    for reason, words in _WORDS.items():
        if its := [status for status in trainers if status.health == reason]:
            first, world_size = its[0], its[0].world_size
            who = "The job" if len(its) == world_size else f"Rank {first.rank}"
            place = "" if reason == health.IDLE else classify.at(first.stack)
            quiet = duration((first.as_of or time.time()) - (first.last_step_at or first.began))
            said = f"{who} {words}{place}".removesuffix(", and was last seen")
            said += f". It has taken no step for {quiet}."
            unseen = set(range(world_size)) - {status.rank for status in ranks}
            return said + (
                f" Not seen so far: {named_ranks(unseen)}." if unseen and not first.step else ""
            )
    return None
