"""One step of several ranks, as one trace."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stepscope.analysis.cut import Step, write
from stepscope.analysis.model.trace import Numbering
from stepscope.analysis.readers.chrome import exact_time
from stepscope.analysis.trace_files import TraceFile
from stepscope.errors import StepscopeError

MOST_RANKS = 64


def join(
    traces: Sequence[TraceFile], step: int, target: Path, on_progress: Callable[[float], None]
) -> int:
    """Returns the number of events written."""
    if len(traces) > MOST_RANKS:
        raise StepscopeError(f"a viewer cannot show {len(traces)} ranks. Choose some with --ranks")
    return write({"displayTimeUnit": "ms"}, _events(traces, step, on_progress), target)


def _events(
    traces: Sequence[TraceFile], step: int, on_progress: Callable[[float], None]
) -> Iterator[bytes]:
    """Ranks on different hosts have the same pids, and all ranks have the same ids for flows."""
    processes, flows, origin_ns = Numbering(), Numbering(), None
    for index, trace in enumerate(traces):
        on_progress(index / len(traces))
        its, names = Step(Path(trace.path), step, lambda share: None), dict[int, list[str]]()
        shift_ns = its.base_ns - trace.clock_offset_ns
        origin_ns = shift_ns + its.start_ns if origin_ns is None else origin_ns
        for event in map(json.loads, its.events()):
            pid = event["pid"] = 1 + processes[index, str(event.get("pid"))]
            if event.get("ph") == "M" and str(event.get("name")).startswith("process_"):
                details: dict[str, Any] = event.get("args") or {}
                names.setdefault(pid, []).extend(
                    str(details[k]) for k in ("name", "labels") if k in details
                )
                continue
            if "id" in event:
                event["id"] = flows[index, str(event["id"])]
            # A second of room keeps the times of ranks that began earlier above zero.
            moment_ns = exact_time(event.get("ts", 0)) + shift_ns - origin_ns + 10**9
            event["ts"] = 0 if event.get("ph") == "M" else moment_ns / 1000
            names.setdefault(pid, [])
            yield json.dumps(event).encode()
        for pid, given in names.items():
            name = {"name": " ".join([f"rank {trace.rank}", *dict.fromkeys(given)])}
            yield json.dumps({"ph": "M", "name": "process_name", "pid": pid, "args": name}).encode()
