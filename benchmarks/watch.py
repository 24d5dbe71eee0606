"""What the step watch adds to a step, beside TraceML, and its memory over ten million steps.

Needs `pip install traceml-ai`. The step is as small as a real one can be, and each figure is the
least CPU time of many short runs, since the differences are far below the machine's noise.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
from common import CLEAN, ask, child, print_machine, print_table
from idle import empty_optimizer

BLOCK_S, BLOCKS = 2, 20


def fastest_us(step, steps=50, seconds=8):
    best, until = float("inf"), time.perf_counter() + seconds
    while time.perf_counter() < until:
        began = time.thread_time()
        for _ in range(steps):
            step()
        best = min(best, time.thread_time() - began)
    return best / steps * 1e6


def tiny_training():
    import torch

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(lambda: batch, None)

    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(2, 1), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return model, optimizer, iter(torch.utils.data.DataLoader(Endless(), batch_size=None))


def measure_step(traceml=""):
    (model, optimizer, batches), around = tiny_training(), nullcontext
    if traceml:
        import traceml_ai

        traceml_ai.init(mode="auto")
        around = traceml_ai.trace_step

    def step():
        inputs = next(batches)
        with around(model):
            model(inputs).backward()
            optimizer.step()

    took = fastest_us(step)
    if traceml:
        Path(traceml).write_text(str(took))
    return took


def with_traceml(folder, *call):
    launcher = Path(sys.executable).with_name("traceml")
    command = [launcher, "run", Path(__file__).absolute(), "--args", *call, folder / "us"]
    subprocess.run(command, cwd=folder, env=CLEAN, check=True, capture_output=True)
    return (folder / "us").read_text()


def measure_blocks(step_ms, traceml=""):
    """Watched and plain blocks in turns. The step needs the GIL throughout, the worst case."""
    from stepscope.job.step_counter import meter

    model, optimizer, batches = tiny_training()
    around = [nullcontext]
    if traceml:
        import traceml_ai

        traceml_ai.init(mode="auto")

    def step():
        inputs = next(batches)
        with around[0](model):
            model(inputs).backward()
            # Counts only the time in which it ran, so that the processor's speed does not matter.
            left, last = float(step_ms) / 1000, time.perf_counter()
            while left > 0:
                now = time.perf_counter()
                left, last = left - min(now - last, 2e-6), now
            optimizer.step()

    def block(*, watched):
        if traceml:
            around[0] = traceml_ai.trace_step if watched else nullcontext
        else:
            ask(os.environ["PROF_CONFIG_PATH"], start_step=0, watch=watched)
            while meter.on != watched:
                step()
        for seconds in (0.2, BLOCK_S):
            began, count = time.perf_counter(), 0
            while time.perf_counter() < began + seconds:
                step()
                count += 1
        return (time.perf_counter() - began) / count

    step()
    added = [100 * (block(watched=True) / block(watched=False) - 1) for _ in range(BLOCKS)]
    error = 1.25 * statistics.stdev(added) / BLOCKS**0.5
    result = f"{statistics.median(added):.2f}% (±{error:.2f})"
    if traceml:
        Path(traceml).write_text(result)
    return result


def measure_hooks():
    """The same three hooks, around calls that do nothing."""
    import torch

    loader = torch.utils.data.dataloader._BaseDataLoaderIter
    loader.__next__ = torch.autograd._engine_run_backward = lambda _, **__: None
    optimizer, _ = empty_optimizer()

    def step():
        loader.__next__(None)
        torch.autograd._engine_run_backward(None, accumulate_grad=True)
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
            runs.append((plain, ours, float(with_traceml(folder, "measure_step"))))
        shares = [
            (
                f"{ms} ms",
                child("watch.py", "measure_blocks", ms, **armed),
                with_traceml(folder, "measure_blocks", ms),
            )
            for ms in ("5", "50")
        ]
        ask(folder, start_step=0)
        print_table(("Step", "The whole watch adds", "TraceML adds"), shares)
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
