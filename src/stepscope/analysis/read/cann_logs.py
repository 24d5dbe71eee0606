"""Reads CANN's `plog` files, from a folder of them or as a run has kept them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stepscope.analysis.model.ascend import Failure, ProcessLog
from stepscope.errors import StepscopeError, describe
from stepscope.store import cann_log, stacks
from stepscope.store.cann_log import CannLogLine
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.status import Status

# The first match counts. Healthy jobs log errors too, so any other is passed over.
_FAILURES = {
    "memory": r"(?i:multi.?bit ecc|\becc error|\buce error|device mem error)",
    "network": r"(?i:error cqe|cqe error)",
    "mismatch": r"CMD information .* check fail",
    "copy": r"(?i:sdma (task )?error)",
    "time-out": r"hccl fftsplus task timeout|Task run failed|(?i:wait socket establish timeout)"
    r"|Cluster Exception Location|Notify register|Transport init error",
    "kernel": r"(?i:(ai ?core|aivec|aicpu|vector core) (error|exception|timeout|trap))"
    r"|(?i:kernel execute failed)",
}
_FAILURE = re.compile(
    "|".join(f"(?P<{kind.replace('-', '_')}>{p})" for kind, p in _FAILURES.items())
)
# A collective that runs as a kernel reports its time-out as that kernel's failure.
_COLLECTIVE_KERNEL = re.compile(r"aiv_(all|reduce|broadcast)|hccl|RunAicpuRpcSrv", re.IGNORECASE)
_JOINS = re.compile(r"ranks\[(\d{1,7})\], rank\[(\d{1,7})\].*identifier\[([^]]+)\]")
_IN_A_GROUP = re.compile(r"group:\[([^]]+)\].*rankSize\[(\d{1,7})\], rankId\[(\d{1,7})")
_HEARTBEAT = re.compile(r"Location\[IP/ID\]:\[([^]]+)/(\d+)\].*ExceptionType:\[([^]]+?) Occurred")
# The lines of one failure come within this time, and a job's processes begin within that.
_ONE_FAILURE_S, _ONE_JOB_S = 10, 7200
_DEEPEST = 6


def of_a_run(control: ControlFolder, statuses: Sequence[Status]) -> list[ProcessLog]:
    found = []
    for status in statuses:
        for home in control.homes:
            with suppress(OSError, StepscopeError):
                path = home / stacks.file_name(status.files_run, status.rank, cann_log.KEPT)
                if lines := read_document(path, cann_log.VERSION, cann_log.KeptLines).lines:
                    found.append(_process(lines, status.rank))
                    break
    return found


def in_folder(path: Path, notes: list[str], problems: list[str]) -> list[ProcessLog]:
    """Reads the last launch that has failed, of the many that a folder of logs holds."""
    by_process = defaultdict(list)
    for file in files(path):
        node = tuple(part for part in file.parent.parts if part not in ("debug", "run", "plog"))
        try:
            for line in cann_log.telling_lines(file):
                by_process[node, line.pid].append(line)
        except OSError as error:
            problems.append(f"{describe(error)}.")
    jobs = _jobs([_process(each) for lines in by_process.values() for each in _by_launch(lines)])
    job = next((each for each in jobs if any(log.failure for log in each)), [])
    if job and len(jobs) > 1:
        notes.append(f"CANN's logs hold {len(jobs)} launches. This is the last one that failed.")
    elif not job and any(files(path)):
        notes.append("CANN's logs show no device error and no time-out of HCCL that we know.")
    return job


def files(path: Path) -> Iterable[Path]:
    if path.is_file() and cann_log.FILE_NAME.match(path.name):
        yield path
    for where, folders, names in os.walk(path):
        is_too_deep = len(Path(where).parts) - len(path.parts) >= _DEEPEST
        folders[:] = [name for name in folders if not (is_too_deep or name.endswith("_ascend_pt"))]
        found = (Path(where, name) for name in sorted(filter(cann_log.FILE_NAME.match, names)))
        yield from filter(Path.is_file, found)


def _by_launch(lines: Sequence[CannLogLine]) -> list[list[CannLogLine]]:
    # In a container each launch has the same ids. A new one joins the same group again.
    launches: list[list[CannLogLine]] = [[]]
    joined: dict[str, float] = {}
    for line in sorted(lines, key=lambda line: line.time):
        joins = _JOINS.search(line.text)
        if joins and line.time - joined.setdefault(joins[3], line.time) > _ONE_FAILURE_S:
            launches.append([])
            joined = {joins[3]: line.time}
        launches[-1].append(line)
    return launches


def _jobs(logs: list[ProcessLog]) -> list[list[ProcessLog]]:
    """Gives the newest first. A launch ends where a rank of a group comes a second time."""
    jobs: list[list[ProcessLog]] = []
    taken: set[tuple[str, int, int]] = set()
    for log in sorted(logs, key=lambda each: -each.began):
        places = {(name, *place) for name, place in log.groups.items()}
        # The groups within one pipeline stage may share their names with those of another.
        widest = {max(places, key=lambda place: place[2])} if places else set()
        later = jobs[-1] if jobs else []
        had_begun = [
            each.began for each in later if each.groups and each.began < each.ended - _ONE_FAILURE_S
        ]
        is_earlier = not places and log.failure and log.ended < min(had_begun, default=0)
        if not later or widest & taken or is_earlier or later[-1].began - log.began > _ONE_JOB_S:
            jobs.append([])
            taken = set()
        jobs[-1].append(log)
        taken |= widest
    for job in jobs:
        world = max((size for log in job for _, size in log.groups.values()), default=0)
        for log in job:
            log.rank = next((rank for rank, size in log.groups.values() if size == world), None)
        ranks = [log.rank for log in job if log.rank is not None]
        if len(set(ranks)) < len(ranks):  # Then no group that was logged is the whole job.
            for log in job:
                log.rank = None
    return jobs


def _process(lines: Sequence[CannLogLine], rank: int | None = None) -> ProcessLog:
    lines = sorted(lines, key=lambda line: line.time)
    log = ProcessLog(lines[0].pid, lines[0].time, lines[-1].time, rank)
    for line in lines:
        if joins := _JOINS.search(line.text):
            log.groups[joins[3]] = int(joins[2]), int(joins[1])
        elif member := _IN_A_GROUP.search(line.text):
            log.groups[member[1]] = int(member[3]), int(member[2])
        if log.failure is None and (known := _FAILURE.search(line.text)):
            near = [each.text for each in lines if 0 <= each.time - line.time <= _ONE_FAILURE_S]
            log.failure = _failure(line, str(known.lastgroup).replace("_", "-"), "\n".join(near))
    return log


def _failure(line: CannLogLine, kind: str, text: str) -> Failure:
    def first(pattern: str) -> str:
        return found[1] if (found := re.search(pattern, text)) else ""

    kernel = re.sub(r"_[0-9a-f]{32}.*", "", first(r"fault (?:kernel|op)_name=([^,\s]+)"))
    peer, heartbeat = first(r"remote ?[rR]ank:? ?\[(\d{1,7})\]"), _HEARTBEAT.search(text)
    call, size = first(r"tag\[([A-Za-z]+)_"), first(r"\bcount\[(\d+)\]")
    return Failure(
        time=line.time,
        kind="time-out" if kind == "kernel" and _COLLECTIVE_KERNEL.match(kernel) else kind,
        text=re.sub(r"^(\[[^]]*\]\s*|\d+ )+", "", line.text),
        kernel=kernel,
        reason=first(r"errorStr: ([^.\n]+)"),
        call=call
        + (f" of {size} {first(r'dataType.([a-z0-9]+)')}".rstrip() if call and size else ""),
        group=first(r"group:\[([^]]+)\]") or first(r"tag\[[A-Za-z]+_(group_name_\d+)"),
        peer=int(peer) if peer else None,
        heartbeat=heartbeat.expand(r"device \2 of \1 (\3)") if heartbeat else "",
    )
