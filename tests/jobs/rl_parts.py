"""The parts of a tiny job of reinforcement learning. `FAULT` plants one fault in it."""

import os
import random
import threading
import time

import torch

FAULT = os.environ.get("FAULT", "none")
torch.set_num_threads(1)


def policy():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))


def for_seconds(seconds):
    end = time.monotonic() + seconds
    return iter(lambda: time.monotonic() < end, False)


def decode(model, seconds):
    """The sleep stands for a device, so that the job needs no more cores than it has."""
    state = torch.ones(4, 64)
    with torch.no_grad():
        for _ in for_seconds(seconds):
            state = model(state).tanh()
            time.sleep(0.002)
    return state


def call_tool(seconds):
    time.sleep(seconds)


def wait_for_a_sandbox():
    threading.Event().wait()


def roll_out(model, worker, workers, iteration):
    if worker == 1 and os.path.exists("trouble"):
        if FAULT == "hang":
            wait_for_a_sandbox()
        if FAULT == "crash":
            raise ValueError("no such prompt")
    if FAULT == "slow_worker" and worker == 1:
        call_tool(0.5)
    has_the_tail = FAULT == "tail" and random.Random(iteration).randrange(workers) == worker
    return decode(model, 0.6 if has_the_tail or FAULT == "generation" else 0.03).tolist()


def grade(samples):
    call_tool(0.5) if FAULT == "reward" else None
    return [len(sample) for sample in samples]


def learn(model, optimizer, samples):
    for _ in for_seconds(0.35):
        model(torch.tensor(samples[0]).repeat(64, 1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
