"""The operations of a real pipeline-parallel job, as the Kineto traces that it would have left."""

import csv
import gzip
from collections import defaultdict

import traces

_COLLECTIVES = {
    "params-all-gather": ("_allgather_base", "data"),
    "grads-reduce-scatter": ("_reduce_scatter_base", "data"),
    "embedding-grads-all-reduce": ("allreduce", "ends"),
    # It reduces the gradients' norm across the stages.
    "optimizer-clip-main-grad": ("allreduce", "stages"),
}


def write(source, folder, steps=12, clock_apart_us=0):
    with gzip.open(source, "rt") as file:
        rows = list(csv.DictReader(file))
    kept = sorted({int(row["step"]) for row in rows})[:steps]
    rows = [row for row in rows if int(row["step"]) in kept]
    ranks = {(int(row["dp_rank"]), int(row["stage"])): int(row["rank"]) for row in rows}
    lengths, starts, now = defaultdict(float), {}, 1e7
    for row in rows:
        end = 1e6 * (float(row["start_ts"]) + float(row["duration"]))
        lengths[int(row["step"])] = max(lengths[int(row["step"])], end + 10)
    for step in kept:
        starts[step], now = now, now + lengths[step]
    events = defaultdict(list)
    for row in rows:
        at = (
            starts[int(row["step"])]
            + 1e6 * float(row["start_ts"])
            + clock_apart_us * int(row["rank"])
        )
        events[int(row["rank"])] += _events(row, at, ranks, len(events[int(row["rank"])]))
    for rank, own in events.items():
        marks = [traces.step(n, starts[n] + clock_apart_us * rank, lengths[n]) for n in kept]
        traces.write(folder / f"rank{rank}.json", marks + own, rank)


def _events(row, at, ranks, number):
    kind, length = row["optype"], 1e6 * float(row["duration"])
    data, stage = int(row["dp_rank"]), int(row["stage"])
    last = max(each for _, each in ranks)
    name, stream, arguments = "gemm", 7, {}
    if kind in _COLLECTIVES:
        collective, across = _COLLECTIVES[kind]
        stages = {"data": [stage], "ends": [0, last], "stages": range(last + 1)}[across]
        members = sorted(
            r for (d, s), r in ranks.items() if s in stages and (across == "data" or d == data)
        )
        name, stream = "ncclDevKernel_Generic", 20
        arguments = {
            "Collective name": collective,
            "Process Group Name": across,
            "Process Group Ranks": str(members),
        }
    elif kind.endswith(("send", "recv")):
        onwards = kind in ("forward-send", "backward-recv")
        peer = {
            "Dst Rank" if kind.endswith("send") else "Src Rank": ranks[
                data, stage + (1 if onwards else -1)
            ]
        }
        name, stream = "ncclDevKernel_SendRecv", 21 + kind.endswith("send")
        arguments = {"Collective name": kind[-4:], **peer}
    elif not length or "all-reduce" in kind:
        return []
    return [
        traces.event("cuda_runtime", "cudaLaunchKernel", at, 0.001, correlation=number),
        traces.event("kernel", name, at, length, stream, correlation=number, **arguments),
    ]
