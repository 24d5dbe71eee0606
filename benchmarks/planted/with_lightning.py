"""Jobs under Lightning."""

import difflib
import io

import lightning
import torch
import torch.nn.functional as F
from cases import FIXED, case, main
from material import Cached, TextModel, image_model, jpeg
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms


class Task(lightning.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.model = model or TextModel()

    def training_step(self, batch, _):
        logits = self.model(batch)
        loss = F.cross_entropy(logits.flatten(0, 1), batch.flatten())
        self.log("loss", loss)
        self.report(logits, batch)
        return loss

    def validation_step(self, batch, _):
        return self.model(batch).mean()

    def report(self, logits, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(task, loader=None, validation=None, **options):
    usual = {"logger": False, "enable_checkpointing": False, "max_epochs": -1}
    trainer = lightning.Trainer(accelerator="cpu", **usual | options)
    trainer.fit(task, loader or DataLoader(Cached(), 8), validation)


class ScoredTask(Task):
    def report(self, logits, batch):
        for guess, truth in zip(logits.argmax(-1).tolist(), batch.tolist(), strict=True):
            difflib.SequenceMatcher(None, str(guess) * 2, str(truth) * 2, autojunk=False).ratio()


@case("ScoredTask.report")
def lightning_metric():
    fit(Task() if FIXED else ScoredTask())


class Samples(lightning.Callback):
    def on_train_batch_end(self, *_):
        Image.effect_noise((500, 500), 50).save("sample.png")


@case("Samples.on_train_batch_end")
def lightning_callback():
    fit(Task(), callbacks=[] if FIXED else [Samples()])


@case("Task.validation_step")
def lightning_validation():
    often = {"limit_val_batches": 0} if FIXED else {"val_check_interval": 10}
    fit(Task(), validation=DataLoader(Cached(320), 8), **often)


class Classifier(Task):
    def training_step(self, batch, _):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class Warped(Cached):
    def __init__(self, *warps):
        super().__init__()
        self.file = jpeg(32)
        self.transform = transforms.Compose([transforms.ToTensor(), *warps])

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.file))), index % 10


@case("Warped.__getitem__")
def lightning_transform():
    warps = [] if FIXED else [transforms.ElasticTransform(sigma=3.0)]
    fit(Classifier(image_model()), DataLoader(Warped(*warps), 16))


@case()
def healthy_lightning():
    fit(Task())


@case()
def healthy_lightning_images():
    fit(Classifier(image_model()), DataLoader(Warped(), 32, num_workers=1, persistent_workers=True))


if __name__ == "__main__":
    main()
