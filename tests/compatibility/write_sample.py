"""Writes what the installed release stores, prints and offers: `write_sample.py FOLDER`.

Run it once for each format version, on the released commit. The sample has the paths of FOLDER and
of Python, and the host's name, so run it in a container where those say nothing.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from surface import surface

JOB = """
import ctypes, multiprocessing, os, time, torch
import torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield time.sleep(0.03 + 0.06 * dist.get_rank()) or torch.ones(1, 2)
def reward():
    time.sleep(999)
multiprocessing.Queue()
multiprocessing.Process(target=reward, daemon=True).start()
kept = []
for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), batch_size=None)):
    model(batch).sum().backward()
    optimizer.step()
    kept.append(torch.ones(500_000))
    if step == 60:
        time.sleep(6)
    if step == 90:
        ctypes.PyDLL(None).sleep(4)
    if step == 130:
        torch.ones(10**15) if dist.get_rank() else dist.barrier()
"""
CONFIG = {"start_step": 5, "active": 2, "gzip": True, "analyse": True, "cprofile": True}
CONFIG |= {"profile_memory": True, "hang_s": 2, "prof_dir": "captures"}
COMMANDS = {
    "report": ["report", "captures"],
    "report_of_the_run": ["report", "control"],
    "diff": ["diff", "captures", "captures"],
    "report_of_the_bundle": ["report", "bundle.zip"],
    "jobs": ["jobs", "control"],
    "status": ["status", "control"],
    "top": ["top", "control"],
    "stacks": ["stacks", "control"],
    "check": ["check", "control"],
    "doctor": ["doctor", "control"],
}


def printed(arguments):
    command = [sys.executable, "-m", "stepscope", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True).stdout)


def main(folder):
    (folder / "control").mkdir(parents=True)
    os.chdir(folder)
    Path("control/profiler_config.json").write_text(json.dumps(CONFIG))
    Path("train.py").write_text(JOB)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    with subprocess.Popen(launcher, env=os.environ | {"PROF_CONFIG_PATH": "control"}):
        while len(list(folder.glob("captures/*/*.digest"))) < 2:
            time.sleep(0.1)
        printed(["stacks", "control"])
    Path("train.py").unlink()
    with subprocess.Popen(
        [sys.executable, "-m", "stepscope", "alert", "control", "--exec", "true"]
    ) as alert:
        time.sleep(15)
        alert.terminate()
    printed(["bundle", "control", "-o", "bundle.zip"])
    outputs = {name: printed(arguments) for name, arguments in COMMANDS.items()}
    Path("printed.json").write_text(json.dumps(outputs))
    Path("surface.json").write_text(json.dumps(surface()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
