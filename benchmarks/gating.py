"""How often `diff --fail-above 5%` fails equal and slower code: `gating.py [ROUNDS [FOLDER]]`.

A round launches one small job twice as it is, and once with a fifth more work in its loop. Every
other round has a restless neighbour. The trials are drawn from those launches, so they overlap.
A FOLDER keeps the launches, and those that it has already are judged again.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import permutations, product
from pathlib import Path

from common import CLEAN, HERE, print_machine, print_table, transformer_step

SECONDS, LAUNCHES, TRIALS = 4, 5, 300
VERDICTS = ("slower", "inconclusive", "within")


def job(more):
    step, end = transformer_step(layers=2), time.time() + SECONDS
    while time.time() < end:
        began = time.thread_time()
        step()
        until = (now := time.thread_time()) + more * (now - began)
        while time.thread_time() < until:
            sorted(map(str, range(20)))


def launch(folder, more):
    from stepscope.analysis.run_diff import side

    environ = CLEAN | {"PROF_CONFIG_PATH": str(folder), "OMP_NUM_THREADS": "1"}
    if not folder.exists():
        subprocess.run([sys.executable, __file__, "job", str(more)], env=environ, check=True)
        time.sleep(1)  # The monitor writes the last period after the job has ended.
    return side(folder, None, None)


def one_round(folder, is_loaded):
    command = [sys.executable, HERE / "yardstick/neighbour.py"]
    neighbour = is_loaded and not folder.exists() and subprocess.Popen(command)
    try:
        return [launch(folder / str(n), more) for n, more in enumerate((0, 0, 0.2))]
    finally:
        if neighbour:
            neighbour.kill()
            neighbour.wait()


def trials(rounds):
    equal, slower = [e for each in rounds for e in each[:2]], [each[2] for each in rounds]
    yield "Equal", 1, [([old], [new]) for old, new in permutations(equal, 2)]
    yield "20% slower", 1, [([old], [new]) for old, new in product(equal, slower)]
    chance, pairs = random.Random(0), {"Equal": [], "20% slower": []}
    for _ in range(TRIALS):
        chosen = [[*chance.sample(r[:2], 2), r[2]] for r in chance.sample(rounds, LAUNCHES)]
        first, second, slow = zip(*chosen, strict=True)
        pairs["Equal"].append((first, second))
        pairs["20% slower"].append((first, slow))
    yield from ((code, LAUNCHES, its) for code, its in pairs.items())


def rows(rounds):
    from stepscope.analysis.run_diff import compare_runs

    for code, launches, pairs in trials(rounds):
        verdicts = Counter(compare_runs(*pair).verdict(5) for pair in pairs)
        yield code, launches, len(pairs), *(f"{verdicts[v] / len(pairs):.1%}" for v in VERDICTS)


def main():
    print_machine()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        count = int(sys.argv[1]) if sys.argv[1:] else 12
        folder = sys.argv[2] if sys.argv[2:] else temporary
        rounds = [one_round(Path(folder, str(n)), n % 2) for n in range(count)]
        print_table(["Code", "Launches a side", "Trials", *VERDICTS], rows(rounds))


if __name__ == "__main__":
    job(float(sys.argv[2])) if sys.argv[1:2] == ["job"] else main()
