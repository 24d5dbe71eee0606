"""Time every hook of a Lightning Trainer."""

import lightning
import torch

from stepscope import LightningProfiler, Profiler


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    profiler=LightningProfiler(Profiler()), max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(list(torch.randn(160, 32)), batch_size=8))
