"""Asks a job's ranks for their stacks, and groups the ranks by what they answer."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from stepscope import classify
from stepscope.classify.health import current, read_statuses
from stepscope.classify.whole_job import by_job, has_roles
from stepscope.errors import StepscopeError
from stepscope.store import stacks
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_snapshot, write_atomically
from stepscope.store.stacks import StackDump, StackGroup
from stepscope.store.status import Status

_ANSWER_WITHIN_S = 3.0


@dataclass
class Stacks:
    run: str
    groups: list[StackGroup]
    silent_ranks: list[int]
    # In a job with several: the role, and the process if it is alone in its group.
    role: str | None = None
    pid: int | None = None


def gather(control: ControlFolder, timeout: float) -> list[Stacks]:
    statuses = current(read_statuses(control)[0])
    if not statuses:
        raise StepscopeError(f"no job has stepped with {control.path}")
    # A silent rank may only be frozen.
    living = [status for status in statuses if status.state not in ("exited", "dead")]
    request = _ask(control) if living else None
    dumps: dict[tuple[str, int], StackDump] = {}
    began = time.monotonic()
    while living and (waited := time.monotonic() - began) < timeout:
        time.sleep(0.2)
        for status in list(living):
            if dump := _answer(control, status, request, frozen=waited > _ANSWER_WITHIN_S):
                dumps[status.run, status.rank] = dump
                living.remove(status)
    for status in statuses:
        if (key := (status.run, status.rank)) not in dumps:
            left = (
                stacks.read_dump(control, status.files_run, status.rank, kind)
                for kind in ("hang.json", "frozen.txt")
            )
            if dump := max(filter(None, left), key=lambda dump: dump["time"], default=None):
                dumps[key] = dump
    found = []
    for job in by_job(statuses).values():
        firsts = {status.run: status for status in reversed(job)}
        for run, first in sorted(firsts.items(), key=lambda item: item[1].role or ""):
            its = [dump for (its_run, _), dump in sorted(dumps.items()) if its_run == run]
            silent = [rank for rank in range(first.world_size) if (run, rank) not in dumps]
            found.append(Stacks(run, _group(its), silent))
            if has_roles(job):
                found[-1].role, found[-1].pid = (
                    first.role,
                    first.pid if first.world_size == 1 else None,
                )
    return found


def _ask(control: ControlFolder) -> str:
    def write(home: Path) -> str:
        content = json.dumps({"version": stacks.VERSION, "time": time.time()}).encode()
        write_atomically(home / stacks.REQUEST, content)
        return read_snapshot(home / stacks.REQUEST, 1000).id

    try:
        (control.path / stacks.FOLDER).mkdir(exist_ok=True)
        return write(control.path)
    except OSError:
        control.make_fallback(stacks.FOLDER)
        return write(control.fallback)


def _answer(
    control: ControlFolder, status: Status, request: str | None, *, frozen: bool
) -> StackDump | None:
    dump = stacks.read_dump(control, status.files_run, status.rank, "asked.json")
    if dump is not None and dump["cause"] == request:
        return dump
    dump = (
        stacks.read_dump(control, status.files_run, status.rank, "frozen.txt") if frozen else None
    )
    return dump if dump is not None and dump["time"] >= status.updated else None


def _group(dumps: list[StackDump]) -> list[StackGroup]:
    """Groups the dumps by the training thread's stack. The rarest comes first."""
    by_stack = defaultdict(list)
    for dump in dumps:
        frames = next((thread["frames"] for thread in dump["threads"] if thread["training"]), [])
        cause = dump["cause"] if dump["cause"] in ("hang", "frozen") else "asked"
        cause = "frozen" if dump.get("holds_the_gil") else cause
        by_stack[cause, tuple(frames)].append(dump)
    groups = [
        StackGroup(
            ranks=[dump["rank"] for dump in same],
            steps=sorted({dump["step"] for dump in same if dump["step"] is not None}),
            cause=cause,
            time=same[0]["time"],
            frames=list(frames),
            other_threads=[thread for thread in same[0]["threads"] if not thread["training"]],
        )
        for (cause, frames), same in by_stack.items()
    ]
    return sorted(groups, key=lambda group: (len(group["ranks"]), _in_a_collective(group)))


def _in_a_collective(group: StackGroup) -> bool:
    # Of two groups of one size, this one is more likely waiting for the other.
    stack = classify.with_modules(map(stacks.frame_of, group["frames"]))
    return classify.may_wait_for_ranks(stack)
