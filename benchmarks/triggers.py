"""How well `"slowdown": 1.5` catches a lasting slowdown of 1.5 times, and how often it cries wolf.

The real jobs run under the agent. Each trial replays their step log through the detector, so that
one slowdown does not hide the next behind a window or a cool-down.
"""

import random
import sys
import tempfile
from pathlib import Path

from common import HERE, child, print_machine, print_table

from stepscope.store.control import ControlFolder
from stepscope.store.step_log import Reader, latest_run

sys.path.insert(0, str(HERE.parent / "tests/watch"))
from test_detectors import alarms_in, healthy

HEALTHY, SLOW, TRIALS = 80, 15, 100


def caught(series, onset):
    return any(onset <= alarm.step < onset + 10 for alarm in alarms_in(series, slowdown=1.5))


def synthetic(noise):
    generator, hits = random.Random(0), 0
    for _ in range(1000):
        onset = generator.randrange(60, 300)
        walls = enumerate(healthy(generator, onset + 20, noise))
        hits += caught([wall * (1.5 if n >= onset else 1) for n, wall in walls], onset)
    false = alarms_in(healthy(generator, 1_000_000, noise), slowdown=1.5)
    return f"synthetic, {noise:.0%} noise", f"{hits / 10:.1f}% of 1000", f"{len(false)} in 1000000"


def job(kind, steps, planted):
    """A paced job waits for a clock, as a host waits for its device. The other is bound by CPU."""
    import time

    import torch

    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(128, 128), torch.ones(64, 128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(int(steps) + 1):
        slow = planted == "True" and step % (HEALTHY + SLOW) >= HEALTHY
        began = time.perf_counter()
        for _ in range(1 if kind == "paced" else 9 if slow else 6):
            model(batch).sum().backward()
        while kind == "paced" and time.perf_counter() < began + (0.003 if slow else 0.002):
            pass
        optimizer.step()
    print("null")


def recorded(kind, steps, planted):
    with tempfile.TemporaryDirectory() as folder:
        child("triggers.py", kind, steps, planted, PROF_CONFIG_PATH=folder)
        control = ControlFolder(Path(folder))
        lines = [x for x in Reader(control, latest_run(control)).new_lines() if "wall_us" in x]
    return {
        s: w
        for x in lines
        if x["kind"] == "steps"
        for s, w in zip(x["step"], x["wall_us"], strict=True)
    }


def real(kind):
    period = HEALTHY + SLOW
    walls = recorded(kind, period * (TRIALS + 1), True)
    trials = ([walls[n * period + i] for i in range(period)] for n in range(1, TRIALS + 1))
    hits = sum(caught(series, HEALTHY) for series in trials)
    walls = recorded(kind, 100_000, False)
    false = alarms_in(walls.values(), slowdown=1.5)
    return f"real, {kind}", f"{hits / TRIALS:.0%} of {TRIALS}", f"{len(false)} in {len(walls)}"


if __name__ == "__main__":
    if sys.argv[1:]:
        job(*sys.argv[1:])
    else:
        print_machine()
        rows = [*map(synthetic, (0.02, 0.05, 0.1, 0.2)), *map(real, ("paced", "compute"))]
        print_table(("Series", "Caught within 10 steps", "Alarms with nothing planted"), rows)
