"""Profile step 10 into ./profiles, and exit."""

import torch

from stepscope import Profile

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
profile = Profile(start_step=10, save_path="profiles", profile_type="TORCH", profile_memory=True)

while True:
    profile.start()
    model(torch.randn(64, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    profile.end()
