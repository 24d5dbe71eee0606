"""An ordinary script for an NPU, whose dataset is slow. It knows nothing of stepscope."""

import time

import torch
import torch_npu  # noqa: F401 - it adds the device


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.zeros(256)


layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.Sequential(*layers).npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Samples(), batch_size=4):
    loss = model(batch.npu()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
