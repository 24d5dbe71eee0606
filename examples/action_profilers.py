"""See how long each action takes, and then which functions it spends that time in."""

import torch

from stepscope import AdvancedProfiler, Profiler

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(list(torch.randn(3200, 256)), batch_size=64)

for profiler in (Profiler(), AdvancedProfiler(line_count_restriction=5)):
    for batch in profiler.profile_iterable(loader, "data"):
        with profiler.profile("step"):
            with profiler.profile("forward"):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    profiler.describe()
