"""Runs a model and never steps: `serve.py HOW FAULT`. It ends once there is a file `stop`."""

import asyncio
import os
import queue
import sys
import threading
import time

import torch

how, fault = sys.argv[1:3]
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).eval()
batch, answers, requests = torch.ones(512, 256), set(), queue.Queue()


def tokenize():
    until = time.thread_time() + 0.04
    while time.thread_time() < until:
        sum(range(500))


def fetch_features():
    time.sleep(0.06)


def handle():
    if fault == "fetch_features":
        fetch_features()
    if fault == "tokenize":
        tokenize()
    with torch.no_grad():
        answers.add(model(batch).sum().item())


async def listen():
    while not os.path.exists("stop"):
        await asyncio.sleep(0.05)
        handle()


def work():
    while requests.get():
        handle()


def receive():
    while not os.path.exists("stop"):
        time.sleep(0.1)
        if how == "threads":
            (thread := threading.Thread(target=handle)).start()
            thread.join()
        elif how == "loop":
            handle()
        elif how == "queue" and requests.empty():
            requests.put(True)
    requests.put(False)


if __name__ == "__main__":
    handle()
    (receiver := threading.Thread(target=receive)).start()
    work() if how in ("queue", "idle") else None
    asyncio.run(listen()) if how == "asyncio" else None
    receiver.join()
    print("answers", answers)
