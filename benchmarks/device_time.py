"""What the watch's device time costs the host in a step, beside the bare events that it records.

The device is idle, which is when all of that time counts.
"""

import argparse
import json
import sys
import time
from statistics import median

from common import child, print_machine, print_table, simulated_device

PHASES, STEPS = ("other", "data", "forward", "backward"), 200


def measure(device):
    import torch

    from stepscope.job.backends.registry import current_backend
    from stepscope.job.watch.device_times import DeviceTimes

    torch.ones(1, device=device)
    times = DeviceTimes(current_backend(), sys.exit)
    events = [getattr(torch, device).Event(enable_timing=True) for _ in range(len(PHASES) + 1)]

    def ours():
        for step in range(STEPS):
            for phase in PHASES:
                times.mark(phase)
            times.step_ended(step)
        times.read(at_any_cost=True)

    def bare():
        for _ in range(STEPS):
            for event in events:
                event.record()
            events[-1].synchronize()
            for event in events:
                events[0].elapsed_time(event)

    def step_us(run):
        began = time.perf_counter()
        run()
        return (time.perf_counter() - began) / STEPS * 1e6

    rounds = [(step_us(ours), step_us(bare)) for _ in range(30)]
    print(json.dumps([median(column) for column in zip(*rounds, strict=True)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="sim")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return measure(options.device)
    print_machine()
    environ = simulated_device() if options.device == "sim" else {}
    ours, bare = child("device_time.py", "--device", options.device, "--child", **environ)
    row = [round(ours), round(bare), round(ours / bare, 1)]
    return print_table(["Device time, µs a step", "Bare events", "Ratio"], [row])


if __name__ == "__main__":
    main()
