"""A job for `attach`: `unarmed.py FAULT`. It writes `ready`, and ends once there is a `stop`."""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault = sys.argv[1]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
torch.set_num_threads(1)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(500))


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if fault == "data" and rank == size - 1:
            time.sleep(0.15)
        return torch.full((512, 256), 1 / (1 + index % 7))


def score():
    spin(0.05)


def hold_a_lock():
    threading.Event().wait()


def index_forever():
    while True:
        spin(1)


model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
if size > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.99)
if fault == "data":  # A helper that is always blocked, as a fork server is.
    multiprocessing.get_context("fork").Process(target=hold_a_lock, daemon=True).start()
if fault == "gil":
    threading.Thread(target=index_forever, daemon=True).start()
options = {"num_workers": 1, "multiprocessing_context": "fork"} if fault == "data" else {}
with open(f"losses{rank}", "w", buffering=1) as losses:
    for step, batch in enumerate(torch.utils.data.DataLoader(Tokens(), None, **options)):
        if step == 2:
            Path(f"ready{rank}").touch()
        if step == 2 and fault == "hang" and rank == size - 1:
            hold_a_lock()
        optimizer.zero_grad()
        loss = model(batch).pow(2).mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        print(loss.item().hex(), file=losses)
        if fault == "metric":
            score()
        if os.path.exists("stop"):
            break
