"""A healthy script whose NPU is always busy. It reads its loss only now and then, in two ways."""

import itertools

import torch
import torch_npu  # noqa: F401 - it adds the device

model, batch = torch.nn.Linear(4096, 4096).npu(), torch.ones(16384, 4096, device="npu")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in itertools.count():
    loss = model(batch).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 40 == 0:
        last = loss.item()
    if step % 40 == 20 and loss > 1e30:
        last = None
