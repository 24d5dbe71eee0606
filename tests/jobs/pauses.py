"""Trains, and then takes no step for the reason that it is given, until the file `go` exists."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gzip
import itertools
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

torch.set_num_threads(1)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
GO = Path("go")


def train(steps):
    for _ in range(steps):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        time.sleep(0.02)


def until_go():
    return iter(GO.exists, True)


def scores_in_python():
    for _ in until_go():
        total = 0
        for number in range(200_000):
            total += number * number


def evaluates_with_long_waits():
    for _ in until_go():
        model(torch.ones(4, 8))
        time.sleep(0.7)


def scores_on_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(scores_in_python).result()


def scores_in_a_child():
    subprocess.run(["sh", "-c", "until [ -e go ]; do :; done"])


def compresses():
    with gzip.open(os.devnull, "wb") as file:
        file.writelines(map(bytes, itertools.repeat(1 << 20)))


def fills_a_buffer():
    steps = 0
    while steps < 10**12:
        steps += 1


def awaits_many_calls():
    async def judge():
        await asyncio.gather(*(asyncio.sleep(0.3 * n) for n in range(999)))

    asyncio.run(judge())


def writes_slowly():
    with open("weights", "wb", buffering=0) as file:
        while not GO.exists():
            file.write(bytes(100_000))
            time.sleep(0.2)


def waits_for_input():
    os.dup2(os.pipe()[0], 0)
    input()


def sits_in_a_debugger():
    os.dup2(os.pipe()[0], 0)
    breakpoint()


def starts_workers():
    next(iter(torch.utils.data.DataLoader([0], num_workers=1, worker_init_fn=polls)))


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, second_takes):
        self.second_takes = second_takes

    def __iter__(self):
        yield 0
        yield self.second_takes()


def waits_for_an_old_worker(second_takes=scores_in_python):
    batches = iter(torch.utils.data.DataLoader(Shards(second_takes), num_workers=1))
    train(20)
    list(batches)


def spins_in_a_worker():
    waits_for_an_old_worker(spins)


def spins():
    while not GO.exists():
        pass


def spins_on_a_queue():
    results = queue.Queue()
    while not any(each.exists() for each in [GO, GO]):
        with contextlib.suppress(queue.Empty):
            results.get_nowait()


class Spins(torch.nn.Module):
    def forward(self):
        spins()


def spins_in_the_model():
    Spins()()


def spins_in_native_code():
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))


def spins_on_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(spins).result()


def polls(*_):
    while not GO.exists():
        print("still waiting", Path(__file__).read_text()[:9])
        time.sleep(0.1)


def blocks_in_a_loop():
    for _ in range(3):
        threading.Event().wait()


if __name__ == "__main__":
    train(60)
    globals()[sys.argv[1]]()
    train(10_000)
