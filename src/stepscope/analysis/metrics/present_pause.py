"""Says why a job takes no step just now, where that is no hang."""

import time
from collections.abc import Sequence

from stepscope import classify
from stepscope.base.units import duration
from stepscope.store import status_record as health
from stepscope.store.ranks import named_ranks
from stepscope.store.status import TROUBLE, Status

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


def described(ranks: Sequence[Status]) -> str | None:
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
            return said + f" Not seen so far: {named_ranks(unseen)}." * bool(
                unseen and not first.step
            )
    return None
