"""The long form of the differential test. It fails if any job ends differently when armed.

The folder of a job that differs is kept.
"""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from common import HERE, print_machine, simulated_device

sys.path.insert(0, str(HERE.parent / "tests"))
sys.path.insert(0, str(HERE.parent / "tests/support"))
from differential.comparison import compare, guarded_parent
from differential.composition import compose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=200, help="compositions to run")
    parser.add_argument("--seed", type=int, default=0, help="of the first one")
    parser.add_argument("--device", choices=["cpu", "cuda", "sim"], default="cpu")
    parser.add_argument("--parallel", type=int, default=os.cpu_count() + 1)
    options = parser.parse_args()
    print_machine()
    if options.device == "sim":
        simulated_device()  # It compiles now, and not within a job's time limit.
    root, parents = Path(tempfile.mkdtemp(prefix="soak-")), SimpleQueue()
    for index in range(options.parallel):
        (root / f"parent{index}").mkdir()
        parents.put(guarded_parent(root / f"parent{index}"))

    def one(seed):
        parent, folder = parents.get(), root / str(seed)
        try:
            armed, differences = compare(compose(seed, options.device), folder, parent)
        except AssertionError as error:
            print(f"seed {seed}: {error}", flush=True)
            return 0, 0, 1, 0
        finally:
            parents.put(parent)
        if differences:
            print(f"seed {seed}, in {folder}: {'; '.join(differences)}", flush=True)
        else:  # A monitor outlives its job by a moment, and may still write there.
            print(f"seed {seed}: the same", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
        return armed.windows, armed.saved, bool(differences), armed.longest_step_s

    with ThreadPoolExecutor(options.parallel) as pool:
        seeds = range(options.seed, options.seed + options.count)
        windows, saved, failed, stalls = zip(*pool.map(one, seeds), strict=True)
    print(
        f"{options.count} compositions, {sum(windows)} windows, {sum(saved)} traces, "
        f"longest step {max(stalls):.1f} s: {sum(failed)} differ or are unsound"
    )
    if not any(failed):
        shutil.rmtree(root, ignore_errors=True)
    sys.exit(any(failed))


if __name__ == "__main__":
    main()
