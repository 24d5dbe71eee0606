"""A job on a device, healthy or with a known fault: `planted_job.py CASE`.

The self-test runs a copy, since the report leaves out stepscope's own functions. The job notes in
`rank0.jsonl` how much faster it is without its fault.
"""

import json
import os
import sys
import time

import torch

from stepscope.selftest.job import find_device, width_for

_TIMED_STEPS = 20


def summarise(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(500))


def retrieval_score(output: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return (output.repeat(8, 1) @ output).mean()


def main(case: str) -> None:
    device = find_device()
    width = width_for(device)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model, batch = torch.nn.Sequential(*layers).to(device), torch.randn(width, width).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def mean_step_s(case: str, plain_s: float = 0) -> float:
        began = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            output = model(batch)
            loss = output.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if case == "device_work":
                retrieval_score(output)
            if case == "hidden":
                summarise(plain_s / 2)
            loss.item()
            if case == "starving":
                summarise(plain_s)
        return (time.perf_counter() - began) / _TIMED_STEPS

    plain_s = min(mean_step_s("") for _ in range(2))
    with open("rank0.jsonl", "w", buffering=1) as notes:
        while not os.path.exists("stop"):
            saving_us = 1e6 * (mean_step_s(case, plain_s) - plain_s)
            print(json.dumps({"saving_us": saving_us}), file=notes)


if __name__ == "__main__":
    main(sys.argv[1])
