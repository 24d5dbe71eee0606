"""How the report's merging grows with the ranks, and how fast a hang among many ranks is judged.

The digests are of one made-up trace with 1,000 collectives a step, and one rank is slow. The peer
is the time that it takes only to read them.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec
from common import HERE, cost, print_machine, print_table

from stepscope.analysis.digests import digests_of
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.incidents import RankState, StalledRanks
from stepscope.analysis.read import torch_dumps
from stepscope.analysis.rules import registry

sys.path.insert(0, str(HERE.parent / "tests/support"))
import traces

CALLS, STEPS, SLOW_RANK = 1000, 3, 5
READ = """
import pathlib, sys
from stepscope.analysis.digests import digests_of
kept = [digests_of(path) for path in pathlib.Path(sys.argv[1]).glob("*.digest")]
"""


def digest(folder, ranks, compute_us):
    events = []
    for step in range(STEPS):
        events.append(traces.step(step, 1000 + step * 200 * CALLS, 200 * CALLS))
        for at in range(1000 + step * 200 * CALLS, 1000 + (step + 1) * 200 * CALLS, 200):
            call, kernel = traces.launch(
                "ncclDevKernel", at + 5, at + compute_us, 199 - compute_us, 20
            )
            kernel["args"] |= {"Collective name": "allreduce", "Process Group Name": "0"}
            kernel["args"] |= {"In msg nelems": 1 << 20, "dtype": "Float", "Group size": ranks}
            events += [*traces.launch("gemm", at, at, compute_us), call, kernel]
    (found,) = digests_of(path := traces.write(folder / "made.json", events))
    path.unlink()
    return found


def write_digests(folder, ranks):
    usual, slow = (digest(folder, ranks, compute_us) for compute_us in (100, 180))
    for rank in range(ranks):
        own = msgspec.structs.replace(slow if rank == SLOW_RANK else usual, rank=rank)
        (folder / f"rank{rank}.digest").write_bytes(msgspec.json.encode(own))


def merging(ranks):
    with tempfile.TemporaryDirectory() as name:
        write_digests(folder := Path(name), ranks)
        seconds, megabytes, said = cost("-m", "stepscope", "report", folder)
        reading = cost("-c", READ, folder)[0]
    return ranks, f"{seconds:.1f}", f"{megabytes:.0f}", f"{seconds / reading:.1f}", said[:40]


def hang(ranks):
    """Groups of eight wait for one rank, and the rest for those in the default group."""
    everyone = json.dumps(list(range(ranks)))

    def dump(rank):
        own = str(1 + rank // 8)
        config = {
            "0": {"ranks": everyone},
            own: {"ranks": str(list(range(rank // 8 * 8, rank // 8 * 8 + 8)))},
        }
        calls = [(group, number, True) for number in range(1, 100) for group in (own, "0")]
        if rank != SLOW_RANK:
            calls += [(own, 100, rank >= 8), *[("0", 100, False)] * (rank >= 8)]
        entries = [
            {"process_group": (group, ""), "collective_seq_id": number, "retired": retired}
            | {"profiling_name": "nccl:all_reduce", "input_sizes": [[8]]}
            for group, number, retired in calls
        ]
        return {"pg_config": config, "entries": entries}

    dumps, began = list(map(dump, range(ranks))), time.perf_counter()
    states = {r: RankState(record=torch_dumps.flight_record(d)) for r, d in enumerate(dumps)}
    (finding,) = registry.apply(Evidence("traces", standstills=[StalledRanks(states, ranks)]))
    return ranks, f"{time.perf_counter() - began:.1f}", finding.ranks


if __name__ == "__main__":
    print_machine()
    print_table(("Ranks", "s", "MB", "Of reading alone", "Verdict"), map(merging, (128, 512, 1024)))
    print_table(("Ranks in a hang", "s", "Named"), map(hang, (1024, 4096)))
