"""What the monitor takes after its first minute: beside eight ranks, or a trainer with 64 workers.

The peer is TraceML's aggregator, with the same job. That needs `pip install traceml-ai`.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
from common import CLEAN, print_machine, print_table

RANKS, WORKERS, STEP_S, SETTLE_S, MEASURE_S = 8, 2, 0.25, 65, 120
ROLE_WORKERS = 64


class Rows:
    """Training waits for these for half of each step, so the workers are sampled too."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(WORKERS * STEP_S)
        return 0


def grade(pipe):
    while pipe.recv():
        time.sleep(STEP_S / 2)
        pipe.send(None)


def grades():
    """Every worker takes part in every step, so none is ever found as it was last seen."""
    pipes = [multiprocessing.Pipe() for _ in range(ROLE_WORKERS)]
    for _, theirs in pipes:
        multiprocessing.Process(target=grade, args=(theirs,), daemon=True).start()
    while True:
        for ours, _ in pipes:
            ours.send(True)
        yield [ours.recv() for ours, _ in pipes]


def train(folder, tool, job):
    import torch

    torch.set_num_threads(1)
    model, batches = torch.nn.Linear(8, 8), grades()
    if job == "ranks":
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        batches = torch.utils.data.DataLoader(Rows(), num_workers=WORKERS)
    optimizer, around = torch.optim.SGD(model.parameters(), 0.01), nullcontext
    if tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around = traceml_ai.trace_step
    for step, _ in enumerate(batches):
        with around(model):
            model(torch.ones(8)).sum().backward()
            time.sleep(STEP_S / 2)
            optimizer.step()
        if step == (5 if tool == "none" else SETTLE_S / STEP_S):
            Path(folder, f"{os.getpid()}.pid").touch()
        if step == (SETTLE_S + MEASURE_S + 10) / STEP_S:
            return


def helpers_of(folder, launcher, tool):
    if tool == "traceml":
        below = launcher.children(recursive=True)
        return [each for each in below if "aggregator" in " ".join(each.cmdline())]
    statuses = [json.loads(path.read_text()) for path in folder.glob("control/status/*.json")]
    return [psutil.Process(pid) for pid in {status["monitor"] for status in statuses}]


def use(helpers):
    """With their children, whether those live or have ended."""
    seconds = resident = proportional = 0
    for each in [*helpers, *(child for helper in helpers for child in helper.children())]:
        with suppress(psutil.NoSuchProcess, OSError):
            times, memory = each.cpu_times(), each.memory_full_info()
            tasks = Path(f"/proc/{each.pid}/task").glob("*/schedstat")
            own_s = sum(int(path.read_text().split()[0]) for path in tasks) / 1e9
            seconds += max(own_s, times.user + times.system)
            seconds += times.children_user + times.children_system
            resident, proportional = resident + memory.rss, proportional + memory.pss
    return seconds, resident / 1e6, proportional / 1e6


def measure(tool, job):
    count = RANKS if job == "ranks" else 1
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(__file__).absolute()
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={count}", script, name, tool, job]
        if tool == "traceml":
            command = [Path(sys.executable).with_name("traceml"), "run", script]
            command += [f"--nproc-per-node={count}", "--args", name, tool, job]
        armed = {"PROF_CONFIG_PATH": f"{name}/control"} if tool == "stepscope" else {}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        launcher = psutil.Popen(command, cwd=folder, env=CLEAN | armed, **quiet)
        while len(pids := [int(path.stem) for path in folder.glob("*.pid")]) < count:
            assert launcher.poll() is None, f"the job with {tool} has failed"
            time.sleep(0.2)
        ranks = list(map(psutil.Process, pids))
        size = sum(rank.memory_info().vms for rank in ranks) / count / 1e6
        threads = max(rank.num_threads() for rank in ranks)
        if tool == "none":
            for each in [*launcher.children(recursive=True), launcher]:
                each.kill()
            return size, threads, None
        helpers, began = helpers_of(folder, launcher, tool), time.perf_counter()
        readings = [time.sleep(MEASURE_S / 10 * bool(n)) or use(helpers) for n in range(11)]
        share = (readings[-1][0] - readings[0][0]) / (time.perf_counter() - began)
        launcher.wait()
        return size, threads, (share, *map(max, list(zip(*readings, strict=True))[1:]))


def main(jobs=("ranks", "workers"), tools=("stepscope", "traceml")):
    print_machine()
    rows = []
    for job in jobs:
        plain_size, plain_threads, _ = measure("none", job)
        for tool in tools:
            size, threads, (share, *memory) = measure(tool, job)
            added = f"{size - plain_size:.0f} MB", threads - plain_threads
            rows.append((job, tool, f"{share:.2%}", *(f"{mb:.0f} MB" for mb in memory), *added))
    header = ["Of a core", "Resident", "Proportional", "A rank's address space", "Its threads"]
    print_table(["Job", "Tool", *header], rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if "RANK" in os.environ else main(*map(str.split, sys.argv[1:]))
