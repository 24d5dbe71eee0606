"""A training job with one fault planted: `faulty.py FAULT SIZE`.

At size 1 the fault takes about as long as the rest of a step. A near miss is the same code at a
small size.
"""

import gc
import itertools
import logging
import os
import queue
import statistics
import subprocess
import sys
import threading
import time

import numpy
import torch
import torch.utils.checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

fault, size = sys.argv[1], float(sys.argv[2])
SECONDS = 0.04 * size
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(384, 384) for _ in range(4)))
batch, steps = torch.ones(512, 384), itertools.count()


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(300))


def none():
    return lambda: None


def metric():
    def accuracy():
        return [statistics.stdev(range(9)) for _ in range(int(1000 * size))]

    return accuracy


def tensor_metric():
    def nearest():
        with torch.no_grad():
            for _ in range(int(3 * size)):
                (batch @ batch.T).topk(5)

    return nearest


def loop_in_the_loss():
    class Loss(torch.nn.Module):
        def forward(self, x):
            return x.mean() + sum(row[0] for row in x.detach() for _ in range(3))

    model.append(Loss())
    return none()


def recomputed():
    class Block(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    global model
    model = torch.nn.Sequential(Block(*model, torch.nn.Dropout(0.1)))
    return none()


def behind_a_slow_spell():
    model.register_forward_pre_hook(lambda *_: time.sleep(0.1 * (100 < next(steps) < 210)))
    return metric()


def growing():
    def rewrite():
        spin(next(steps) / 12_000)

    return rewrite


def logger():
    class Remote(logging.Handler):
        def emit(self, record):
            time.sleep(SECONDS)

    logging.getLogger().addHandler(Remote())
    return lambda: logging.warning("step")


def checkpoint():
    state = [torch.ones(8) for _ in range(int(300 * size))]

    def keep():
        torch.save(state, "weights.pt")

    return keep


def evaluation():
    def look():
        with torch.no_grad():
            for _ in range(int(40 * size)):
                model(batch)

    return lambda: next(steps) % 8 == 0 and look()


def misleading_names():
    class Uploader:
        def evaluate_and_save_checkpoint(self):
            self.forward()

        def forward(self):
            time.sleep(SECONDS)

    return Uploader().evaluate_and_save_checkpoint


def shared_helper():
    def score():
        spin(SECONDS)

    def tally():
        spin(SECONDS / 8)

    return lambda: (score(), tally())


class Rows(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(SECONDS * (3 if fault == "workers" else 1))
        return index


def dataset():
    return iter(DataLoader(Rows())).__next__


def workers_in_pairs():
    """They finish their batches together, so only every second step waits."""
    return iter(DataLoader(Rows(), batch_size=4, num_workers=2)).__next__


def workers():
    return iter(DataLoader(Rows(), num_workers=1)).__next__


def iterator():
    class Shards:
        def __next__(self):
            time.sleep(SECONDS)

    return Shards().__next__


def sampler():
    def indices():
        while True:
            yield time.sleep(SECONDS) or 0

    return iter(DataLoader([1], sampler=indices(), num_workers=1)).__next__


def worker_startup():
    def epochs():
        loader = DataLoader(range(2), num_workers=1, persistent_workers=size < 1)
        while True:
            yield from loader

    return epochs().__next__


def thread():
    done = queue.Queue(1)

    def produce():
        while True:
            done.put(time.sleep(0.04 + SECONDS if size >= 1 else SECONDS))

    threading.Thread(target=produce, daemon=True).start()
    return done.get


def gil():
    def index():
        while True:
            spin(SECONDS)
            time.sleep(0.1 * (size < 1))

    threading.Thread(target=index, daemon=True).start()
    return none()


def tiny_operators():
    global batch

    class Cell(torch.nn.Module):
        def forward(self, x):
            state = x[0, :8]
            for _ in range(int(500 * size)):
                state = state.tanh() * 1.01
            return x * state[0]

    batch = batch[: 8 if size > 0.1 else 512]
    del model[1 if size > 0.1 else 4 :]
    model.append(Cell())
    return none()


def python_in_model():
    class Mask(torch.nn.Module):
        def forward(self, x):
            spin(SECONDS)
            return x

    model.append(Mask())
    return none()


def watch(*_):
    torch.rand(int(300_000 * size)).sort()


def forward_hook():
    model[0].register_forward_hook(watch)
    return none()


def gradient_hook():
    model[0].weight.register_hook(watch)
    return none()


def numpy_between_operators():
    big = numpy.ones(int(12_000_000 * size))

    def grow():
        numpy.sqrt(big)

    return grow


def threads():
    torch.set_num_threads(max(int(8 * size * os.cpu_count()), 1))
    return none()


def neighbours():
    busy = f"import os, time\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    for _ in range(max(int(3 * size * os.cpu_count()), 1)):
        subprocess.Popen([sys.executable, "-S", "-c", busy])
    return none()


def float64():
    global batch
    batch = batch.double()
    model.double()
    return none()


def anomaly_detection():
    model.extend(torch.nn.Identity() for _ in range(3))
    model.insert(0, torch.nn.Tanh())
    if size >= 1:
        global batch
        batch = batch[:2]
        model.extend(torch.nn.Tanh() for _ in range(60))
    torch.autograd.set_detect_anomaly(True, check_nan=size >= 1)
    return none()


def collections():
    gc.collect(), gc.freeze()
    garbage = [[] for _ in range(int(600_000 * size))]
    return lambda: garbage and gc.collect()


def one_collection():
    garbage = [[] for _ in range(3_000_000)]
    gc.disable()
    return lambda: garbage and next(steps) == 30 and gc.collect()


def leak():
    kept = []

    def remember():
        if len(kept) < 2000 * size:
            kept.append(torch.ones(100_000))

    return remember


def recompilation():
    torch._dynamo.config.cache_size_limit = 9999
    torch._dynamo.config.accumulated_cache_size_limit = 9999
    scaled = torch.compile(lambda x, text: x * len(text), backend="eager")
    return lambda: scaled(batch[0], str(next(steps)) if size >= 1 else "same")


def indexing():
    class Shift(torch.nn.Module):
        def forward(self, rows):
            return sum(rows[n] for n in range(int(200 * size))) + rows

    model.append(Shift())
    return none()


def embedding():
    global batch
    batch = torch.arange(512)
    model.insert(0, torch.nn.Embedding(int(60_000 * size), 384))
    return none()


def one_by_one():
    return iter(DataLoader(TensorDataset(torch.ones(1, 2).expand(10**8, 2)), 8000)).__next__


def compressed():
    numpy.savez_compressed("rows.npz", rows=numpy.arange(10**6) % 977)

    class Rows(Dataset):
        def __getitem__(self, index):
            return numpy.load("rows.npz")["rows"][index]

    return iter(DataLoader(Rows(), 3, sampler=range(10**6))).__next__


def history():
    rows = []

    def rewrite():
        rows.append(0)
        if len(rows) % 10 == 0:
            time.sleep(len(rows) / 1000)

    return rewrite


def unfused_optimizer():
    global batch, model
    if size >= 1:
        batch = torch.ones(2, 8)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(60)))
    return none()


def main():
    between_steps = globals()[fault]()
    kind = torch.optim.AdamW if fault == "unfused_optimizer" else torch.optim.SGD
    optimizer = kind(model.parameters(), 1e-6)
    while not os.path.exists("stop"):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        between_steps()


main()
