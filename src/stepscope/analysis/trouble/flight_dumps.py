"""One rank's flight-recorder dump, cut down to what tells who waits for whom."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from stepscope.analysis.trouble import places
from stepscope.errors import StepscopeError
from stepscope.store.samples import Frame

_PEERS = re.compile(r"(\d+) ?(?:->|<-) ?(\d+)")
# Every rank must give these the same sizes.
_EQUAL_SIZES = re.compile(r"all_?reduce|broadcast|reduce_scatter|gather_base|into_tensor|^reduce$")


class Operation(NamedTuple):
    group: str
    description: str
    number: int
    name: str
    # Of a send or a receive: the other rank's number within the group.
    peer: int | None
    sizes: str
    frames: list[Frame]

    @property
    def signature(self) -> tuple[str, str]:
        return self.name, self.sizes if _EQUAL_SIZES.search(self.name) else ""

    def __str__(self) -> str:
        named = self.description not in ("", "undefined")
        return (
            f"{self.name} number {self.number} of group {self.description if named else self.group}"
        )


@dataclass
class RankRecord:
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The oldest first.
    unfinished: list[Operation] = field(default_factory=list)
    # By group: the number of the last collective that it entered, and of the last send or receive.
    entered: dict[str, int] = field(default_factory=dict)
    exchanged: dict[str, int] = field(default_factory=dict)
    # By group, of either kind, for groups of which the dump has no entry.
    enqueued: dict[str, int] = field(default_factory=dict)
    finished: Counter[tuple[str, str]] = field(default_factory=Counter)
    last_frames: list[Frame] = field(default_factory=list)


def is_a_dump(document: Any) -> bool:
    return isinstance(document, dict) and bool(
        {"pg_config", "entries", "pg_status"} & set(document)
    )


def record_of(dump: dict[str, Any]) -> RankRecord:
    try:
        return _record(dump)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise StepscopeError(
            f"it is not a flight-recorder dump as we know them ({error!r})"
        ) from None


def _record(dump: dict[str, Any]) -> RankRecord:
    config, entries = dump.get("pg_config") or {}, dump.get("entries") or []
    record = RankRecord({str(n): _ranks(str(group["ranks"])) for n, group in config.items()})
    ids = {}
    for index, entry in enumerate(entries):
        group = str(entry["process_group"][0])
        ids[group] = str(entry.get("pg_id"))
        counts, number = _counts(record, entry)
        counts[group] = max(counts.get(group, 0), number)
        if not entry.get("retired") and entry.get("state") != "completed":
            record.unfinished.append(_operation(entry, number))
        elif index > len(entries) - 200:
            record.finished[_operation(entry | {"frames": []}, number).signature] += 1
    record.last_frames = places.of_torchs_frames(entries[-1].get("frames")) if entries else []
    # The counters go by a number of the rank's own. Both rise in the order of the groups' making.
    status = {str(number): each for number, each in (dump.get("pg_status") or {}).items()}
    if len(status) == len(config) and all(map(str.isdecimal, [*status, *record.members])):
        paired = dict(zip(sorted(record.members, key=int), sorted(status, key=int), strict=True))
        ids = paired if all(paired.get(group) == n for group, n in ids.items()) else ids
    record.enqueued = {
        group: int(status[n]["last_enqueued_collective"]) for group, n in ids.items() if n in status
    }
    return record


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
    frames = places.of_torchs_frames(entry.get("frames"))
    return Operation(
        str(group[0]), str(group[1]), number, name.split()[0].strip("_"), peer, sizes, frames
    )


@lru_cache(4096)
def _ranks(text: str) -> tuple[int, ...]:
    return tuple(map(int, json.loads(text)))
