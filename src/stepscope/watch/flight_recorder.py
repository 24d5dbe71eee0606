"""The collectives that this rank has entered, from torch's flight recorder.

The recorder of a device keeps a raw pointer to each collective's events until the watchdog retires
it, and a dump queries them. So where a collective has passed the watchdog by, a dump reads freed
memory.
"""

import json
import pickle
import sys
from typing import Any

from stepscope.base import graph_capture
from stepscope.channel.messages import Collectives
from stepscope.runtime.identity import process_group

_NOTHING_ENQUEUED = -1


def dump() -> Collectives | None:
    """It may block, since it asks the device."""
    if (distributed := process_group()) is None:
        return None
    with graph_capture.held_back() as is_free:
        if not is_free:
            return None
        dumps = [*_of_torch(), *_of_hccl()]
    # gloo's own dump does not say which ranks a group has.
    world = distributed.distributed_c10d._world
    groups = {world.pg_names.get(group): list(r) for group, r in list(world.pg_group_ranks.items())}
    return Collectives(dumps, {name: ranks for name, ranks in groups.items() if name})


def _of_torch() -> list[str]:
    gloo, nccl = (_dumper("torch", f"_dump_{name}_trace_json") for name in ("fr", "nccl"))
    dumps = [] if gloo is None else [_text(gloo())]
    if nccl is not None and _has_a_watchdog(nccl):
        dumps.append(_text(nccl()))
    return dumps


def _of_hccl() -> list[str]:
    """Unlike NCCL, it also records the collectives of a graph, which no watchdog ever sees."""
    as_json = _dumper("torch_npu", "_dump_hccl_trace_json")
    if as_json is None or graph_capture.has_happened or not _has_a_watchdog(as_json):
        return []
    # It names no collective, and only its pickle has the stacks that do.
    unfinished = pickle.loads(_dumper("torch_npu", "_dump_hccl_trace")(True, True, True))
    return [_text(as_json()), json.dumps({"entries": unfinished.get("entries", [])})]


def _has_a_watchdog(dumper: Any) -> bool:
    """By each group's counters, whichever setting has turned it off. To read them is safe."""
    groups = json.loads(dumper(False)).get("pg_status") or {}
    return all(int(g["last_enqueued_collective"]) != _NOTHING_ENQUEUED for g in groups.values())


def _dumper(package: str, name: str) -> Any:
    native = getattr(sys.modules.get(package), "_C", None)
    return getattr(getattr(native, "_distributed_c10d", None), name, None)


def _text(dumped: str | bytes) -> str:
    return dumped if isinstance(dumped, str) else dumped.decode(errors="replace")
