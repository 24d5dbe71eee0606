"""Many ranks: `ranks.py align SECONDS_A_STEP [WINDOWS]`, or `ranks.py load`.

align asks 4 gloo ranks under torchrun for windows at random moments. load counts what the monitors
of two nodes do to the control folder and the store.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import HERE, print_machine, print_table

sys.path.insert(0, str(HERE.parent / "tests/support"))
from harness import TESTS, Job, Ranks, warm_parent
from monitor_harness import with_monitor
from rank_harness import aligned, forked_ranks, outcomes, stop, torchrun, until_ranks


def align(folder, step_s, windows="50"):
    generator, delays, misaligned = random.Random(0), [], 0
    job = Job(folder / "job", torchrun(4, setup=f"pause = {step_s}"), {})
    try:
        until_ranks(job, 4)
        for _ in range(int(windows)):
            time.sleep(generator.uniform(0, 1))
            asked, request = time.time(), job.ask(active=2)
            found = outcomes(job, request, 4)
            delays.append(outcomes(job, request, 4, ["opened"])[0]["time"] - asked)
            try:
                aligned(found, 2)
            except AssertionError:
                misaligned += 1
        stop(job)
    finally:
        job.kill()
    print(f"{len(delays) - misaligned} of {len(delays)} windows aligned at {step_s} s a step")
    print(f"opened after {statistics.median(delays):.2f} s (median), {max(delays):.2f} at most")
    return misaligned


COUNTING = """
from stepscope.monitor.cluster import DistributedStore
from stepscope.monitor.requests import ConfigFile
counts, call = os.path.abspath("counts"), DistributedStore._call
def count(kind):
    with open(counts, "a") as file:
        print(kind, file=file)
def audit(event, arguments):
    on_files = event in ("open", "os.rename", "os.link", "os.mkdir", "os.scandir", "os.remove")
    if on_files and "/control" in str(arguments[0]):
        count("folder")
sys.addaudithook(audit)
DistributedStore._call = lambda *arguments: count("store") or call(*arguments)
ConfigFile._is_untouched = lambda _: False  # As on a network file system.
"""


def idle_load(folder, per_node, is_shared, seconds=20):
    ranks = 2 * per_node
    environs = forked_ranks(ranks).environs
    for rank, environ in enumerate(environs):
        node = rank // per_node
        environ |= {"GROUP_RANK": str(node), "LOCAL_WORLD_SIZE": str(per_node)}
        environ["PROF_CONFIG_PATH"] = str(folder / f"control{'' if is_shared or not node else 2}")
    command = with_monitor(folder, COUNTING, "pause = 0.2", TESTS / "jobs/ddp.py")
    job = Job(folder, Ranks(command, environs), {}, warm_parent())
    try:
        until_ranks(job, ranks)
        time.sleep(10)
        (folder / "counts").write_text("")
        time.sleep(seconds)
        counts = Counter((folder / "counts").read_text().split())
        stop(job)
    finally:
        job.kill()
    return [f"{counts[kind] / seconds / 2:.1f}" for kind in ("folder", "store")]


def load(folder):
    rows = [
        (
            ranks,
            "shared" if shared else "its own",
            *idle_load(folder / f"{ranks}{shared}", ranks, shared),
        )
        for ranks, shared in ((1, True), (4, True), (4, False))
    ]
    header = ["Ranks on a node", "Its folder", "Folder operations a second", "Store calls a second"]
    print_table(header, rows)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        os.environ["STEPSCOPE_LOCAL_DIR"] = name
        sys.exit({"align": align, "load": load}[sys.argv[1]](Path(name), *sys.argv[2:]))
