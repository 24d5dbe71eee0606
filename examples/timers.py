"""Time the phases of a training loop."""

import time

import torch

from stepscope import Timers

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
timers = Timers()

for _ in range(3):
    began = time.perf_counter()
    for _ in range(50):
        with timers("forward"):
            loss = model(torch.randn(64, 256)).square().mean()
        with timers("backward"):
            loss.backward()
        timers("optimizer").start()
        optimizer.step()
        optimizer.zero_grad()
        timers("optimizer").stop()
    print(timers.log(e2e_cost=time.perf_counter() - began, unit="s"))
