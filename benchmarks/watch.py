"""What the step watch adds to a step, beside TraceML, and its memory over ten million steps.

Needs `pip install traceml-ai`. The step is as small as a real one can be, and each figure is the
fastest of many short runs, since the differences are far below the machine's noise.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
from common import CLEAN, ask, child, print_machine, print_table
from idle import empty_optimizer


def fastest_us(step, steps=50, seconds=8):
    best, until = float("inf"), time.perf_counter() + seconds
    while (began := time.perf_counter()) < until:
        for _ in range(steps):
            step()
        best = min(best, time.perf_counter() - began)
    return best / steps * 1e6


def measure_step(traceml=""):
    import torch

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(lambda: batch, None)

    torch.set_num_threads(1)
    model, batch, around = torch.nn.Linear(2, 1), torch.ones(2), nullcontext
    if traceml:
        import traceml_ai

        traceml_ai.init(mode="auto")
        around = traceml_ai.trace_step
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batches = iter(torch.utils.data.DataLoader(Endless(), batch_size=None))

    def step():
        inputs = next(batches)
        with around(model):
            model(inputs).backward()
            optimizer.step()

    took = fastest_us(step)
    if traceml:
        Path(traceml).write_text(str(took))
    return took


def with_traceml(folder):
    launcher = Path(sys.executable).with_name("traceml")
    command = [launcher, "run", Path(__file__).absolute(), "--args", "measure_step", folder / "us"]
    subprocess.run(command, cwd=folder, env=CLEAN, check=True, capture_output=True)
    return float((folder / "us").read_text())


def measure_hooks():
    """The same three hooks, around calls that do nothing."""
    import torch

    loader = torch.utils.data.dataloader._BaseDataLoaderIter
    loader.__next__ = torch.autograd.backward = lambda _: None
    optimizer, _ = empty_optimizer()

    def step():
        loader.__next__(None)
        torch.autograd.backward(None)
        optimizer.step()

    return fastest_us(step, 2000, 3)


def measure_memory():
    optimizer, sizes = empty_optimizer()[0], []
    for _ in range(10):
        for _ in range(1_000_000):
            optimizer.step()
        sizes.append(round(psutil.Process().memory_info().rss / 2**20))
    logs = Path(os.environ["PROF_CONFIG_PATH"]).glob("steps/*")
    return sizes, sum(log.stat().st_size for log in logs) / 2**20


def main():
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ask(folder, start_step=0)
        armed, runs = {"PROF_CONFIG_PATH": folder}, []
        for _ in range(3):
            plain, ours = (child("watch.py", "measure_step", **e) for e in ({}, armed))
            runs.append((plain, ours, with_traceml(folder)))
        plain, ours, peer = map(min, zip(*runs, strict=True))
        hooks = child("watch.py", "measure_hooks", **armed) - child("watch.py", "measure_hooks")
        rows = [
            ("stepscope's hooks, around empty calls", hooks),
            (f"stepscope, on a real step of {plain:.0f} µs", ours - plain),
            ("TraceML, on that step", peer - plain),
        ]
        header = ("Added to a step", "µs", "Of TraceML's")
        print_table(header, [(n, f"{us:.1f}", f"{us / (peer - plain):.2f}") for n, us in rows])
    with tempfile.TemporaryDirectory() as folder:
        sizes, log_mb = child("watch.py", "measure_memory", PROF_CONFIG_PATH=folder)
    print(f"\nResident MB after each million steps: {sizes}. Step log: {log_mb:.0f} MB.")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))) if sys.argv[1:] else main()
