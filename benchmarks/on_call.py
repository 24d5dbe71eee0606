"""How soon `jobs` lists many jobs.

The jobs are copies of recorded ones, and a tenth of them have crashed or hung. The peer is a script
that only loads their status files.
"""

import json
import statistics
import tarfile
import tempfile

from common import HERE, cost, print_machine, print_table

JOBS = 200
READ = "import glob, json, sys; [json.load(open(p)) for p in glob.glob(sys.argv[1])]"


def listing():
    with tempfile.TemporaryDirectory() as folder:
        for number in range(JOBS):
            name = {0: "crash", 10: "hang"}.get(number % 20, "night")
            with tarfile.open(HERE.parent / f"tests/recorded/evidence/{name}.tar.xz") as archive:
                archive.extractall(f"{folder}/{number}", filter="data")

        def seconds(*arguments):
            return statistics.median(cost(*arguments)[0] for _ in range(5))

        peer = seconds("-c", READ, f"{folder}/*/control/status/*.json")
        for options in ([], ["--all"]):
            command = "-m", "stepscope", "jobs", folder, *options
            rows, ours = json.loads(cost(*command, "--json")[2])["jobs"], seconds(*command)
            analysed = f"{sum(row['is_analysed'] for row in rows)} of {len(rows)}"
            yield " ".join(["jobs", *options]), analysed, f"{ours:.2f}", f"{ours / peer:.0f}"


if __name__ == "__main__":
    print_machine()
    print_table(("Command", "Analysed", "s", "Of only reading the statuses"), listing())
