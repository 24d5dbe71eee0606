"""What arming adds to a spawned child and to a training process, beside TraceML.

Needs `pip install traceml-ai`. Times are CPU times of the process itself, and the least of many
runs that take turns, since the differences are far below the machine's noise.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import CLEAN, print_machine, print_table

TURNS, CHILDREN = 12, 8
SPAWNS = f"""
import json, multiprocessing, pathlib, sys, time

def tell(pipe):
    pipe.send(time.process_time())

if __name__ == "__main__":
    context, times = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    for _ in range({CHILDREN}):
        (child := context.Process(target=tell, args=(theirs,))).start()
        times.append(ours.recv())
        child.join()
    pathlib.Path("result").write_text(json.dumps([min(times)]))
"""
TRAINS = """
import contextlib, json, pathlib, sys, time
import torch

torch.set_num_threads(1)
model, around = torch.nn.Linear(8, 8), contextlib.nullcontext
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if sys.argv[1] == "TraceML":
    import traceml_ai
    traceml_ai.init(mode="auto")
    around = traceml_ai.trace_step
for _ in range(20):
    with around(model):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
size = pages * __import__("mmap").PAGESIZE / 1e6
pathlib.Path("result").write_text(json.dumps([time.process_time(), size]))
"""


def run(script, tool):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        (path := Path(name, "job.py")).write_text(script)
        command = [sys.executable, path, tool]
        if tool == "TraceML":
            command = [Path(sys.executable).with_name("traceml"), "run", path, "--args", tool]
        armed = {"PROF_CONFIG_PATH": f"{name}/control"} if tool == "stepscope" else {}
        subprocess.run(command, cwd=name, env=CLEAN | armed, check=True, capture_output=True)
        return json.loads(Path(name, "result").read_text())


def least(script):
    tools = ("unarmed", "stepscope", "TraceML")
    runs = [{tool: run(script, tool) for tool in tools} for _ in range(TURNS)]
    return [list(map(min, zip(*(each[tool] for each in runs), strict=True))) for tool in tools]


def row(name, unit, scale, plain, *others):
    added = (f"{scale * (each - plain):+.1f} {unit} ({each / plain:.2f})" for each in others)
    return name, f"{scale * plain:.1f} {unit}", *added


if __name__ == "__main__":
    print_machine()
    children, trainers = least(SPAWNS), least(TRAINS)
    rows = [
        row("A spawned child, until its function", "ms", 1e3, *(each[0] for each in children)),
        row("A training process, until step 20", "ms", 1e3, *(each[0] for each in trainers)),
        row("Its resident memory", "MB", 1, *(each[1] for each in trainers)),
    ]
    print_table(("", "Unarmed", "stepscope (ratio)", "TraceML (ratio)"), rows)
