"""`stepscope report` on a simulated month of 100 ms steps, with a step log that is at its cap.

The peer is Python's `json`, which only parses the same files.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import HERE, cost, print_machine, print_table

sys.path.insert(0, str(HERE.parent / "tests/support"))
import simulated_run

PARSE = """
import json, pathlib, sys
paths = pathlib.Path(sys.argv[1]).glob("*/*.jsonl")
kept = [json.loads(line) for path in paths for line in path.open() if line.strip()]
"""


def main():
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first_slow = simulated_run.write(folder, 30, (27.9, 28.2))
        (log,) = folder.glob("samples/*")
        last_step = sum(json.loads(x).get("steps", 0) for x in log.read_bytes().splitlines() if x)
        simulated_run.write_steps(
            folder, last_step + 1, 1_100_000, simulated_run.START + 30 * 86_400
        )
        ours = cost("-m", "stepscope", "report", folder, "--json", "--html", folder / "page.html")
        peer = cost("-c", PARSE, folder)
        sizes = {
            path.parent.name: round(path.stat().st_size / 1e6, 1) for path in folder.glob("*/*")
        }
    rows = [("stepscope", *ours[:2]), ("json alone", *peer[:2])]
    print_table(("", "s", "MB"), [(who, f"{s:.1f}", f"{mb:.0f}") for who, s, mb in rows])
    print(f"\nMB on disk: {sizes}. The slow night began at step {first_slow}, and the report says:")
    findings = json.loads(ours[2])["findings"]
    print(*[f["summary"] for f in findings if f["kind"] == "slowdown"] or ["nothing"], sep="\n")


if __name__ == "__main__":
    main()
