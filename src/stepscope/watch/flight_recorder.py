"""The collectives that this rank has entered, from torch's flight recorder."""

import json
import sys
from typing import Any

from stepscope.runtime.identity import process_group
from stepscope.store import trouble

_DUMPERS = {
    "torch": ("_dump_fr_trace_json", "_dump_nccl_trace_json"),
    "torch_npu": ("_dump_hccl_trace_json",),
}
_LAST_ENTRIES = 200


def dump() -> dict[str, Any] | None:
    """In the form of torch's own dumps. It may block, since NCCL's asks the device."""
    if (distributed := process_group()) is None:
        return None
    entries = []
    for package, names in _DUMPERS.items():
        native = getattr(getattr(sys.modules.get(package), "_C", None), "_distributed_c10d", None)
        for dumper in filter(None, (getattr(native, name, None) for name in names)):
            entries += _telling(json.loads(dumper()).get("entries", []))
    # gloo's own dump does not say which ranks a group has.
    world = distributed.distributed_c10d._world
    groups = {world.pg_names.get(group): list(r) for group, r in list(world.pg_group_ranks.items())}
    config = {name: {"ranks": json.dumps(ranks)} for name, ranks in groups.items() if name}
    return {"version": trouble.VERSION, "pg_config": config, "entries": entries}


def _telling(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last ones, the unfinished ones, and the last of each group."""
    last = {(e["process_group"][0], e.get("is_p2p")): index for index, e in enumerate(entries)}
    kept = {*last.values(), *range(len(entries))[-_LAST_ENTRIES:]}
    return [e for index, e in enumerate(entries) if index in kept or not e.get("retired")]
