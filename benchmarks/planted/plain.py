"""Jobs with a loop of their own."""

import copy
import gc
import io
import itertools
import json
import logging
import os
import queue
import random
import re
import subprocess
import sys
import threading
import time

import numpy as np
import torch
import torch.nn.functional as F
from cases import FIXED, case, each_step, main
from material import VOCABULARY, Cached, TextModel, image_model, jpeg, text, tokenizer, tokens
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms


def train(batches=None, model=None, after=None, optimizer=torch.optim.SGD):
    model = TextModel() if model is None else model
    optimizer = optimizer(model.parameters(), lr=1e-4)
    step = 0
    while True:
        for batch in [tokens()] if batches is None else batches:
            with each_step(model):
                if isinstance(batch, torch.Tensor):
                    output = model(batch)
                    loss = F.cross_entropy(output.flatten(0, 1), batch.flatten())
                else:
                    output = model(batch[0])
                    loss = F.cross_entropy(output, batch[1])
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                step += 1
                if after is not None and not FIXED:
                    after(step, model, batch, output)


# The loop.


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        previous, row[0] = row[0], i
        for j, b in enumerate(second, 1):
            previous, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, previous + (a != b))
    return row[-1]


def error_rate(step, model, batch, output):
    guesses = output.argmax(-1).tolist()
    return sum(map(edit_distance, guesses * 3, batch.tolist() * 3))


@case("edit_distance")
def python_metric():
    train(after=error_rate)


class RemoteHandler(logging.Handler):
    def emit(self, record):
        time.sleep(0.03)


@case("RemoteHandler.emit")
def blocking_logger():
    logging.getLogger().addHandler(RemoteHandler())
    train(after=lambda step, *_: logging.warning("step %d", step))


def histograms(step, model, *_):
    return [np.histogram(p.detach().numpy(), 64, (-3, 3)) for p in list(model.parameters()) * 4]


@case("histograms")
def numpy_statistics():
    train(after=histograms)


def spectral_norms(step, model, *_):
    with torch.no_grad():
        return [torch.linalg.svdvals(p)[0] for p in model.parameters() if p.dim() == 2]


@case("spectral_norms")
def torch_statistics():
    train(after=spectral_norms)


def keep_best(step, model, *_):
    model.zero_grad()
    return [copy.deepcopy(model) for _ in range(6)]


@case("keep_best")
def copies_of_the_model():
    train(after=keep_best)


def ask_the_shell(*_):
    subprocess.run([sys.executable, "-S", "-c", "import json"], check=True)


@case("ask_the_shell")
def subprocess_each_step():
    train(after=ask_the_shell)


HISTORY = [{"step": n, "loss": random.random()} for n in range(20_000)]


def write_history(*_):
    with open("history.json", "w") as file:
        file.write(json.dumps(HISTORY))


@case("write_history")
def rewriting_a_log():
    train(after=write_history)


def save_checkpoint(step, model, *_):
    if step % 10 == 0:
        torch.save([model.state_dict(), torch.ones(40_000_000)], "checkpoint.pt")


@case("save_checkpoint")
def frequent_checkpoints():
    train(after=save_checkpoint)


def score(step, model, *_):
    if step % 15 == 0:
        with torch.no_grad():
            return [model(batch).mean() for batch in DataLoader(Cached(400), 8)]
    return None


@case("score")
def frequent_evaluation():
    train(after=score)


def free_memory(*_):
    gc.collect()


@case("free_memory")
def collecting_each_step():
    train(after=free_memory)


# The input.


class Texts(Dataset):
    def __init__(self):
        self.tokenizer, self.text = tokenizer(), text(12 if FIXED else 900)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        encoded = self.tokenizer(self.text, truncation=True, max_length=64, padding="max_length")
        return torch.tensor(encoded["input_ids"]) % VOCABULARY


@case("Texts.__getitem__")
def tokenizing_in_the_loop():
    train(DataLoader(Texts(), 8))


class Photos(Dataset):
    def __init__(self, side, *more):
        self.file = jpeg(side)
        self.transform = transforms.Compose(
            [*more, transforms.RandomResizedCrop(32), transforms.ToTensor()]
        )

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.file)).convert("RGB")), index % 10


@case("Photos.__getitem__")
def large_images():
    train(DataLoader(Photos(32 if FIXED else 500), 16), image_model())


class Speckle:
    def __call__(self, image):
        for x, y in itertools.product(range(image.width), range(image.height)):
            if random.random() < 0.5:
                image.putpixel((x, y), (0, 0, 0))
        return image


@case("Speckle.__call__")
def python_transform_in_a_worker():
    photos = Photos(96) if FIXED else Photos(96, Speckle())
    train(DataLoader(photos, 16, num_workers=1), image_model())


@case("Speckle.__call__")
def python_transform_in_a_spawned_worker():
    photos = Photos(96) if FIXED else Photos(96, Speckle())
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    train(DataLoader(photos, 16, num_workers=1, **options), image_model())


def pad_one_by_one(rows):
    batch = torch.zeros(len(rows), 64, dtype=torch.long)
    for _, (i, row), j in itertools.product(range(12), enumerate(rows), range(64)):
        batch[i, j] = row[j]
    return batch


@case("pad_one_by_one")
def slow_collate():
    train(DataLoader(Cached(), 8, collate_fn=None if FIXED else pad_one_by_one))


class Remote(Cached):
    def __getitem__(self, index):
        time.sleep(0.012)
        return super().__getitem__(index)


@case("Remote.__getitem__")
def too_few_workers():
    train(DataLoader(Remote(), 8, num_workers=8 if FIXED else 1))


def open_shards(_):
    time.sleep(0.25)


@case(kind="worker_startup")
def workers_that_restart():
    options = {"worker_init_fn": open_shards, "persistent_workers": FIXED}
    train(DataLoader(Cached(48), 8, num_workers=2, **options))


class Lines(IterableDataset):
    def __iter__(self):
        corpus = text(70 if FIXED else 8000)
        while True:
            words = re.findall(r"\w+", corpus)
            yield torch.tensor([hash(word) % VOCABULARY for word in sorted(words)][:64])


@case("Lines.__iter__")
def iterable_dataset():
    train(DataLoader(Lines(), 8))


def get_batch():
    corpus = np.arange(1000 if FIXED else 1_500_000)
    while True:
        np.random.shuffle(corpus)
        yield torch.from_numpy(corpus[:512] % VOCABULARY).view(8, 64)


@case("get_batch")
def hand_written_loader():
    train(get_batch())


def download(batches):
    while True:
        time.sleep(0 if FIXED else 0.07)
        batches.put(tokens())


@case("download")
def prefetching_thread():
    batches = queue.Queue(2)
    threading.Thread(target=download, args=[batches], daemon=True).start()
    train(iter(batches.get, None))


# Threads and cores.


def watch_metrics():
    while not FIXED:
        sum(n * n for n in range(100_000))


@case("watch_metrics")
def thread_with_the_gil():
    threading.Thread(target=watch_metrics, daemon=True).start()
    train()


@case(kind="too_many_threads")
def too_many_threads():
    torch.set_num_threads(os.cpu_count() * (1 if FIXED else 32))
    train()


@case(kind="cpu_contention")
def shared_cores():
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    for _ in range(0 if FIXED else 2 * os.cpu_count()):
        subprocess.Popen([sys.executable, "-S", "-c", spin])
    train()


# The model.


class Smooth(nn.Module):
    def forward(self, x):
        rows = []
        for row in x[:, :, :4].flatten(0, 1).unbind():
            rows.append((row * 0.9 + row.tanh() * 0.1).clamp(-3, 3))
        return x + torch.stack(rows).mean()


@case("Smooth.forward")
def tiny_operators():
    train(model=TextModel(None if FIXED else Smooth()))


class Positions(nn.Module):
    def forward(self, x):
        table = [[np.sin(p / 10000 ** (i / 128)) for i in range(128)] for p in range(256)]
        return x + torch.tensor(table[:64], dtype=x.dtype)


@case("Positions.forward")
def python_in_a_module():
    train(model=TextModel(None if FIXED else Positions()))


@case(kind="costly_dtype")
def double_precision():
    train(model=TextModel(width=256).to(torch.float32 if FIXED else torch.float64))


@case(kind="debug_mode")
def anomaly_detection():
    torch.autograd.set_detect_anomaly(not FIXED)
    train()


# Healthy jobs.


@case()
def healthy_text():
    train(DataLoader(Cached(), 8), optimizer=torch.optim.AdamW)


@case()
def healthy_images_from_a_worker():
    train(DataLoader(Photos(48), 16, num_workers=1), image_model())


@case()
def healthy_with_all_cores():
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    train(model=TextModel(width=256))


@case()
def healthy_compiled():
    train(model=torch.compile(TextModel(), backend="aot_eager"))


@case()
def healthy_with_a_heartbeat():
    def beat():
        while True:
            time.sleep(0.05)
            json.dumps(HISTORY[:20])

    threading.Thread(target=beat, daemon=True).start()
    train(after=lambda step, model, batch, output: print(step, output.mean().item()))


@case()
def healthy_with_a_large_loss():
    """The loss, in no module, is most of the forward pass."""
    encoder, words = nn.Linear(64, 128), nn.Parameter(torch.randn(8000, 128))
    optimizer = torch.optim.SGD([*encoder.parameters(), words], lr=1e-4)
    while True:
        with each_step(encoder):
            logits = encoder(torch.randn(256, 64)) @ words.T
            (logits.logsumexp(1) - logits[:, 0]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


@case()
def healthy_with_accumulation():
    model = TextModel()
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        with each_step(model):
            for batch in [tokens(random.choice([2, 4, 16])) for _ in range(3)]:
                F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
