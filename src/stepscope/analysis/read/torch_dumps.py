"""Finds and reads torch's own dumps and snapshots, from any job."""

import json
import os
import pickle
import re
import resource
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from stepscope import classify
from stepscope.analysis.model.incidents import (
    UNNAMED,
    Operation,
    RankRecord,
    RankState,
    StalledRanks,
)
from stepscope.classify import Place
from stepscope.errors import StepscopeError, describe
from stepscope.store.samples import Frame


def frames_of(frames: Any) -> list[Frame]:
    """Stacks as torch's dumps and snapshots have them: the innermost first, with some of C++."""
    python = [
        Frame(str(each.get("name")), each["filename"], each["line"], "")
        for each in (frames if isinstance(frames, list) else ())
        if isinstance(each, dict)
        and isinstance(each.get("line"), int)
        and isinstance(each.get("filename"), str)
        and each["filename"].endswith(".py")
    ]
    return list(classify.with_modules(python[::-1]))


_MOST_BYTES = 2 << 30
# A byte of a pickle can make an empty set, but real dumps grow about tenfold as they are loaded.
_MOST_GROWTH, _FOR_ANY_SIZE = 60, 128 << 20


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise StepscopeError(f"it refers to code ({module}.{name}), which is never loaded")


def load_plain_pickle(path: Path) -> Any:
    """Reads pickles that hold only plain data."""
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise StepscopeError("it is larger than 2 GiB")
    with open(path, "rb") as file:
        try:
            with _growing_by_at_most(_FOR_ANY_SIZE + _MOST_GROWTH * size):
                return _PlainData(file).load()
        except MemoryError:
            raise StepscopeError("it is damaged, or needs more memory than there is") from None
        except StepscopeError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise StepscopeError(f"it is damaged or cut short ({type(error).__name__})") from None


@contextmanager
def _growing_by_at_most(added: int) -> Iterator[None]:
    # The unpickler fills a table as large as any index that the file names.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(AttributeError):  # Only Linux tells the size of the data.
        limit = psutil.Process().memory_info().data + added
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


# One rank's flight-recorder dump, cut down to what tells who waits for whom.


_PEERS = re.compile(r"(\d+) ?(?:->|<-) ?(\d+)")


def is_a_flight_dump(document: Any) -> bool:
    return isinstance(document, dict) and bool(
        {"pg_config", "entries", "pg_status"} & set(document)
    )


def flight_record(dump: dict[str, Any]) -> RankRecord:
    try:
        return _record(dump)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise StepscopeError(
            f"it is not a flight-recorder dump as we know them ({error!r})"
        ) from None


def _record(dump: dict[str, Any]) -> RankRecord:
    config, entries = dump.get("pg_config") or {}, _with_batches_resolved(dump.get("entries") or [])
    record = RankRecord({str(n): _ranks(str(group["ranks"])) for n, group in config.items()})
    ids = {}
    for index, entry in enumerate(entries):
        group = str(entry["process_group"][0])
        ids[group] = str(entry.get("pg_id"))
        counts, number = _counts(record, entry)
        counts[group] = max(counts.get(group, 0), number)
        if not _has_finished(entry):
            record.unfinished.append(_operation(entry, number))
        elif index > len(entries) - 200:
            record.finished[_operation(entry | {"frames": []}, number).signature] += 1
    record.last_frames = frames_of(entries[-1].get("frames")) if entries else []
    # The counters go by a number of the rank's own. Both rise in the order of the groups' making.
    status = {str(number): each for number, each in (dump.get("pg_status") or {}).items()}
    if len(status) == len(config) and all(map(str.isdecimal, [*status, *record.members])):
        paired = dict(zip(sorted(record.members, key=int), sorted(status, key=int), strict=True))
        ids = paired if all(paired.get(group) == n for group, n in ids.items()) else ids
    record.enqueued = {
        group: int(status[n]["last_enqueued_collective"]) for group, n in ids.items() if n in status
    }
    return record


def _has_finished(entry: dict[str, Any]) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _with_batches_resolved(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # NCCL records each member of a batch and then the batch, and only that last one ever ends.
    #
    # HCCL records a batch of sends and receives with no members, as if it were a collective.
    resolved: list[dict[str, Any]] = []
    for entry in entries:
        name, count = str(entry["profiling_name"]), len(resolved)
        if not name.endswith("coalesced"):
            resolved.append(entry)
            continue
        while count and _launch(resolved[count - 1]) == _launch(entry):
            count -= 1
        if members := resolved[count:]:
            resolved[count:] = [each | {"retired": _has_finished(entry)} for each in members]
        else:
            resolved.append(entry | {"is_p2p": True} if name == "hccl:coalesced" else entry)
    return resolved


def _launch(entry: dict[str, Any]) -> tuple[object, ...]:
    # The members of a batch share their group and both of their numbers.
    numbers = (entry.get(key) for key in ("collective_seq_id", "p2p_seq_id", "seq_id"))
    return entry["process_group"][0], *numbers


def _counts(record: RankRecord, entry: dict[str, Any]) -> tuple[dict[str, int], int]:
    if entry.get("is_p2p"):
        return record.exchanged, int(entry.get("p2p_seq_id", 0))
    return record.entered, int(entry.get("collective_seq_id", entry.get("seq_id", 0)))


def _operation(entry: dict[str, Any], number: int) -> Operation:
    group, name = entry["process_group"], str(entry["profiling_name"]).rpartition(":")[2]
    peers = _PEERS.search(name)
    peer = int(peers[2]) if peers else -1 if entry.get("is_p2p") else None
    sizes = (
        f"{entry.get('input_sizes')} of {'/'.join(dict.fromkeys(entry.get('input_dtypes') or ()))}"
    )
    frames = frames_of(entry.get("frames"))
    # HCCL leaves the name empty, so the function of torch's that was called stands for it.
    called = (frame.function for frame in frames if frame.file.endswith("distributed_c10d.py"))
    name = next(iter(name.split() or called), UNNAMED).strip("_")
    return Operation(str(group[0]), str(group[1]), number, name, peer, sizes, frames)


@lru_cache(4096)
def _ranks(text: str) -> tuple[int, ...]:
    return tuple(map(int, json.loads(text)))


# torch's allocator snapshots: the peak by stack, and what is reserved but unused.


_MOST_STACKS = 50


class StackBytes(Struct):
    # Empty for what was allocated with no stack on record.
    where: list[Place]
    bytes: int


class Snapshot(Struct):
    """Sums up the allocator's state on one device."""

    source: str
    device: int
    reserved_bytes: int
    allocated_bytes: int
    unused_bytes: int
    largest_free_bytes: int
    # Of the recorded history, or with none of the moment of the snapshot.
    peak_bytes: int
    has_history: bool
    peak_by_stack: list[StackBytes]
    refused_bytes: int | None = None


def is_a_snapshot(document: Any) -> bool:
    """Tells whether a document is an allocator snapshot.

    Before torch 2.0, and from `torch.cuda.memory_snapshot`, it is only the list of segments.
    """
    if isinstance(document, list):
        return bool(document) and isinstance(document[0], dict) and "blocks" in document[0]
    return isinstance(document, dict) and "segments" in document


def summarise_snapshot(document: Any, source: str) -> list[Snapshot]:
    document = {"segments": document} if isinstance(document, list) else document
    try:
        traces, segments = document.get("device_traces") or [], defaultdict(list)
        for segment in document["segments"]:
            segments[int(segment.get("device", 0))].append(segment)
        devices = sorted({*segments, *(index for index, events in enumerate(traces) if events)})
        return [
            _of_device(source, d, segments[d], traces[d] if d < len(traces) else [])
            for d in devices
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StepscopeError(
            f"it is not an allocator snapshot as we know them ({error!r})"
        ) from None


def _of_device(source: str, device: int, segments: list[Any], events: list[Any]) -> Snapshot:
    live, free = {}, [0]
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                free.append(block["size"])
            else:
                # The history's events have the size that was asked for.
                # Up to torch 2.0, a block keeps its stack in a history of its own.
                owner = (block.get("history") or [{}])[0]
                asked = block.get("requested_size") or owner.get("real_size") or block["size"]
                live[address] = int(asked), block.get("frames") or owner.get("frames")
            address += block["size"]
    reserved = sum(int(segment["total_size"]) for segment in segments)
    at_peak = _at_the_peak(live, events)
    by_stack: Counter[tuple[Place, ...]] = Counter()
    for count, frames in at_peak.values():
        by_stack[tuple(classify.where(frames_of(frames)))] += count
    refused = [int(event["size"]) for event in events if event["action"] == "oom"]
    return Snapshot(
        source=source,
        device=device,
        reserved_bytes=reserved,
        allocated_bytes=reserved - int(sum(free)),
        unused_bytes=int(sum(free)),
        largest_free_bytes=int(max(free)),
        peak_bytes=by_stack.total(),
        has_history=any(event["action"] != "snapshot" for event in events),
        peak_by_stack=[StackBytes(list(w), n) for w, n in by_stack.most_common(_MOST_STACKS)],
        refused_bytes=refused[-1] if refused else None,
    )


def _at_the_peak(live: dict[int, tuple[int, Any]], events: list[Any]) -> dict[int, tuple[int, Any]]:
    # The history may begin anywhere, so it is undone from the snapshot's own state.
    live = dict(live)
    events = [event for event in events if event["action"] in ("alloc", "free", "free_completed")]
    for event in events[::-1]:
        if event["action"] == "alloc":
            live.pop(event["addr"], None)
        else:
            live[event["addr"]] = int(event["size"]), None
    change, highest, count = 0, 0, 0
    for index, event in enumerate(events, 1):
        change += event["size"] if event["action"] == "alloc" else -event["size"]
        if change > highest:
            highest, count = change, index
    for event in events[:count]:
        if event["action"] == "alloc":
            live[event["addr"]] = int(event["size"]), event.get("frames")
        else:
            live.pop(event["addr"], None)
    return live


_RANK = re.compile(r"(\d{1,7})(\.(json|pkl|pickle|pk|dump))?$")
_WEIGHTS = re.compile(r"\.(pt|pth|bin|ckpt|distcp|npy)$")
_KEYS = re.compile(
    rb"pg_config|pg_status|entries|segments|segment_type|device_traces|nccl_comm_state|comm_lib_version"
)
_HEAD_BYTES = 2048


@dataclass
class Dumps:
    paths: set[Path] = field(default_factory=set)
    standstill: StalledRanks | None = None
    snapshots: list[Snapshot] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read(path: Path) -> Dumps:
    """Reads that file, or the dumps in that folder, or else those one folder further down."""
    found, folders = Dumps(), [path] if path.is_dir() else []
    paths = _candidates(path) if folders else ([path] if _may_be_one(path, named=True) else [])
    if folders and not paths:
        below = [
            each for each in map(_candidates, filter(Path.is_dir, sorted(path.iterdir()))) if each
        ]
        paths = [file for files in below for file in files]
    records: dict[int, RankRecord] = {}
    for each in paths:
        found.paths.add(each)
        try:
            _add(found, records, each, _load(each))
        except (OSError, StepscopeError) as error:
            found.problems.append(f"{each}: {describe(error).rstrip('.')}.")
    if records:
        found.standstill = _standstill(records)
    return found


def _candidates(folder: Path) -> list[Path]:
    if folder.name in ("stacks", "status", "steps", "samples") or not os.access(folder, os.R_OK):
        return []
    return [path for path in sorted(folder.iterdir()) if _may_be_one(path, named=False)]


def _may_be_one(path: Path, *, named: bool) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK) or _WEIGHTS.search(path.name):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head[:1] == b"\x80":
        is_numbered = "." not in path.name and _RANK.search(path.name)
        return named or bool(is_numbered or _KEYS.search(head))
    is_a_trace = any(key in head for key in (b"traceEvents", b"distributedInfo", b"schemaVersion"))
    is_a_dump = re.search(rb'"(pg_config|collective_seq_id|nccl_comm_state)"', head)
    return head.lstrip()[:1] == b"{" and bool(is_a_dump) and not is_a_trace


def _load(path: Path) -> Any:
    with open(path, "rb") as file:
        if file.read(1) == b"\x80":
            return load_plain_pickle(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise StepscopeError("it is damaged or cut short") from None


def _add(found: Dumps, records: dict[int, RankRecord], path: Path, document: Any) -> None:
    if is_a_snapshot(document):
        found.snapshots += summarise_snapshot(document, path.name)
    elif not is_a_flight_dump(document):
        raise StepscopeError("it is neither a flight-recorder dump nor an allocator snapshot")
    elif (match := _RANK.search(path.name)) is None:
        raise StepscopeError("its name does not end in its rank's number")
    elif int(match[1]) in records:
        raise StepscopeError(f"another dump is also of rank {match[1]}. Name one job's folder")
    else:
        records[int(match[1])] = flight_record(document)


def _standstill(records: dict[int, RankRecord]) -> StalledRanks:
    groups = {id(ranks): ranks for record in records.values() for ranks in record.members.values()}
    size = max((max(ranks) + 1 for ranks in groups.values() if ranks), default=0)
    return StalledRanks({rank: RankState(record=record) for rank, record in records.items()}, size)
