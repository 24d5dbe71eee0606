"""How soon `jobs` lists many jobs, and how soon an alert follows a hang or a crash.

The jobs are copies of recorded ones, and a tenth of them have crashed or hung. The peer is a script
that only loads their status files.
"""

import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from common import CLEAN, HERE, cost, print_machine, print_table

JOBS = 200
READ = "import glob, json, sys; [json.load(open(p)) for p in glob.glob(sys.argv[1])]"
TRAIN = """
import pathlib, sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(200):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
pathlib.Path("began").write_text(str(time.time()))
time.sleep(600) if sys.argv[1] == "hang" else 1 / 0
"""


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


def alert(fault):
    """Gives the seconds from the fault to the message."""
    arrived = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()
            arrived.set()

    with tempfile.TemporaryDirectory() as name, HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (script := Path(name, "train.py")).write_text(TRAIN)
        environ = CLEAN | {"PROF_CONFIG_PATH": f"{name}/control", "no_proxy": "127.0.0.1"}
        environ["STEPSCOPE_ALERT_URL"] = f"http://127.0.0.1:{server.server_port}/"
        command = [sys.executable, script, fault]
        with subprocess.Popen(command, cwd=name, env=environ, stderr=subprocess.DEVNULL) as job:
            has_arrived, at = arrived.wait(60), time.time()
            job.kill()
        assert has_arrived, "no message came"
        time.sleep(8)  # The monitor still writes how the job has ended.
        server.shutdown()
        return at - float(Path(name, "began").read_text())


if __name__ == "__main__":
    print_machine()
    print_table(("Command", "Analysed", "s", "Of only reading the statuses"), listing())
    delays = {fault: sorted(alert(fault) for _ in range(3)) for fault in ("hang", "crash")}
    rows = ((fault, f"{each[1]:.1f}", f"{each[-1]:.1f}") for fault, each in delays.items())
    print_table(("From the fault to its message", "Median s", "Longest s"), rows)
