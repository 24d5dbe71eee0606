"""What the always-on values, the cheap numerics watch and a full numerics window cost a step.

Each figure is from one process, in which the part is switched on and off in turn.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext

from common import child, fake_cann, print_machine, print_table, simulated_device


def median_and_error(values):
    """The error is half of the median's 95% interval, from the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4)
    return middle, 1.57 * (high - low) / len(values) ** 0.5


def compared(step, ways, rounds, steps):
    """Gives the seconds of a step in the first way, and what each other way adds to them."""
    times = {name: [] for name in ways}
    for number in range(rounds):
        for name in list(ways)[:: 1 if number % 2 else -1]:
            with ways[name]() as after_step:
                # To switch makes Python specialise its bytecode anew, as a long watch never does.
                step()
                after_step and after_step()
                began = time.perf_counter()
                for _ in range(steps):
                    step()
                    after_step and after_step()
                times[name].append((time.perf_counter() - began) / steps)
    plain, *others = times.values()
    added = [[b - a for a, b in zip(plain, its, strict=True)] for its in others]
    return statistics.median(plain), list(map(median_and_error, added))


def always_on(device, reads, step_s):
    import torch

    from stepscope.protocol.shared_memory import Word

    if device == "npu":
        __import__("torch_npu")
    torch.set_num_threads(1)
    model = torch.nn.Linear(8, 1).to(device)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 8).to(device)
    scaler = torch.amp.GradScaler(device, enabled=False)
    scaler._scale = torch.ones(()).to(device) if reads == "3" else None

    def step():
        optimizer.zero_grad()
        model(batch).mean().backward()
        if reads != "1":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        scaler.step(optimizer) if reads == "3" else optimizer.step()

    meter = sys.modules["stepscope.job.step_counter"].meter
    while meter.values is None:
        step()
    values = meter.values
    values.install = lambda undo: None

    if float(step_s):
        # It then reads every step, as it does those of that length.
        sys.modules["stepscope.job.watch.step_values"]._FREE_S = 0.0025 * float(step_s)

    @contextmanager
    def switched(to):
        meter.values = to
        yield

    ways = {"off": lambda: switched(None), "on": lambda: switched(values)}
    plain, [added] = compared(step, ways, 1000, 20)
    waits = None
    if device != "cpu":
        # With the device seconds behind, one wait for it would take as long.
        meter.values, waits = values, waits_behind_a_slow_device(device, step)
    return {
        "plain": plain,
        "added": added,
        "waits": waits,
        "read": meter.words[Word.VALUES_WRITTEN],
    }


def waits_behind_a_slow_device(device, step):
    import torch

    getattr(torch, device).synchronize()
    if device == "sim":
        torch.sim.set_slowdown(10**6)
    else:
        __import__("fake_cann.control").control.set_kernel_ns(20_000_000)
    began = time.perf_counter()
    for _ in range(3):
        step()
    host_s = time.perf_counter() - began
    getattr(torch, device).synchronize()
    return host_s / (time.perf_counter() - began)


def inside_a_step(width):
    import torch

    from stepscope.job.numerics.inspector import Inspector

    torch.set_num_threads(1)
    width = int(width)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(2000, width),
        torch.nn.TransformerEncoder(layer, 4),
        torch.nn.Linear(width, 2000),
    )
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(2000, (8, 128))

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    inspectors = [
        Inspector(checks_all=on, saves_tensors=False, measures=on) for on in (False, True)
    ]

    @contextmanager
    def inspected(is_full):
        inspector = inspectors[is_full]
        inspector.start()
        yield inspector.end_step
        inspector.stop()
        assert inspector.judge.passes and not inspector.notes, inspector.notes

    @contextmanager
    def anomaly_mode():
        with torch.autograd.set_detect_anomaly(True):
            yield

    rounds = int(os.environ["ROUNDS"])
    plain, cheap = compared(
        step, {"plain": nullcontext, "watch": lambda: inspected(False)}, rounds, 2
    )
    ways = {"plain": nullcontext, "full": lambda: inspected(True), "anomaly": anomaly_mode}
    return {"plain": plain, "added": cheap + compared(step, ways, rounds // 8, 1)[1]}


def spread(estimate, scale, unit):
    middle, error = (scale * each for each in estimate)
    return f"{middle:.1f}{unit} ± {error:.1f}"


def print_always_on(folder):
    rows = []
    for device, variables in {"cpu": dict, "sim": simulated_device, "npu": fake_cann}.items():
        environ = variables() | {"PROF_CONFIG_PATH": folder}
        for reads, what in ((1, "loss"), (3, "loss, norm and scale")):
            short = child("numerics.py", "always_on", device, reads, 0, **environ)
            every = short
            if device != "cpu":
                every = child("numerics.py", "always_on", device, reads, 1, **environ)
            assert every["read"] > 1000
            added = [spread(each["added"], 1e6, " us") for each in (short, every)]
            waits = "-" if every["waits"] is None else f"{every['waits']:.1%}"
            rows.append((device, what, f"{1e6 * short['plain']:.0f} us", *added, waits))
    header = ["Device", "Reads", "Step", "Added", "With every step read", "Wait for a slow device"]
    print_table(header, rows)


def print_windows(folder, rounds):
    rows = []
    for width in (128, 256):
        found = child("numerics.py", "inside_a_step", width, PROF_CONFIG_PATH=folder, ROUNDS=rounds)
        added = [spread(each, 100 / found["plain"], "%") for each in found["added"]]
        rows.append((width, f"{1e3 * found['plain']:.0f} ms", *added))
    print_table(["Width", "Step", "Cheap watch", "Full window", "Anomaly mode"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["always-on", "windows"])
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if options.part != "windows":
            print_always_on(folder)
        if options.part != "always-on":
            print_windows(folder, options.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] in (["always_on"], ["inside_a_step"]):
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
