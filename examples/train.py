"""An ordinary training script that knows nothing of stepscope. Each option plants one fault."""

import argparse
import itertools
import os
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--slow-data", action="store_true", help="read slowly, on the last rank")
parser.add_argument("--slow-after", type=int, metavar="STEP", help="read slowly from that step")
parser.add_argument("--hang", action="store_true", help="the last rank hangs after step 100")
parser.add_argument("--crash", action="store_true", help="raise an error after step 100")
parser.add_argument("--leak", action="store_true", help="keep a tensor from every step")
options = parser.parse_args()
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
history = []


class Images(Dataset):
    is_slow = options.slow_data and rank == ranks - 1

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.is_slow:
            time.sleep(0.001)
        return torch.full((512,), index % 7 / 7), index % 10


def upload_metrics():
    threading.Event().wait()


def log_accuracy(metrics):
    print(metrics["accuracy"])


def main():
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 10)]
    model = torch.nn.Sequential(*layers)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    epochs = itertools.repeat(DataLoader(Images(), batch_size=64))
    for step, (inputs, labels) in enumerate(itertools.chain.from_iterable(epochs)):
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        Images.is_slow |= step == options.slow_after
        if options.leak:
            history.append(inputs.clone())
        if options.hang and step == 100 and rank == ranks - 1:
            upload_metrics()
        if options.crash and step == 100:
            log_accuracy({"loss": loss.item()})


main()
