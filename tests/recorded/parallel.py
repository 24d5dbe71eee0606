"""Gloo ranks whose compute is a sleep, so that two cores are enough: `parallel.py FAULT`.

The fault holds until the file `mended` exists.
"""

import itertools
import logging
import os
import random
import sys
import time

import torch
import torch.distributed as dist

fault = sys.argv[1]
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weight = torch.nn.Parameter(torch.ones(32, 32))
optimizer = torch.optim.SGD([weight], 1e-6)
chance, steps, pending = random.Random(0), itertools.count(), []


class Compute(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seconds):
        context.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None


def log_metrics():
    logging.getLogger().debug(time.sleep(0.06))


def data_parallel(faulty):
    rows, long = 64, chance.randrange(size)
    rows *= 3 if faulty and fault == "more" and rank == 1 else 1
    seconds = 0.02 * rows / 64 * (3 if faulty and fault == "slower" and rank == 1 else 1)
    if fault == "unlucky" and torch.autograd._profiler_enabled():
        long = 1  # Chance does that in one of nine windows of three steps.
    if fault in ("moving", "unlucky"):
        seconds = 0.01 + 0.06 * (rank == long if faulty else 1 / size)
    Compute.apply(torch.ones(rows, 32) @ weight, seconds).sum().backward()
    if faulty and fault == "logging" and rank == 1:
        log_metrics()
    if fault == "now and then" and rank == 1 and next(steps) % 5 == 0:
        time.sleep(0.25)
    if fault == "prefetch":
        prefetch()
    if fault == "any source":
        sending = dist.isend(torch.ones(4), (rank + 1) % size)
        dist.recv(torch.ones(4), (rank - 1) % size if rank else None)
        sending.wait()
    if faulty and fault == "small":
        reduce_each(weight.grad.repeat(5, 1))
    dist.all_reduce(weight.grad)


def prefetch():
    for work in pending:
        work.wait()
    pending[:] = [
        dist.isend(torch.ones(4), (rank + 1) % size),
        dist.irecv(torch.ones(4), (rank - 1) % size),
    ]


def reduce_each(rows):
    for row in rows:
        dist.all_reduce(row)


def pipelined(faulty):
    """All forward passes, and then all backward ones."""
    seconds = (0.008, 0.008, 0.026)[rank] if faulty else 0.014
    passes = []
    for _ in range(6):
        x = torch.ones(32, 32)
        if rank:
            dist.recv(x, rank - 1)
        passes.append(Compute.apply(x.requires_grad_() @ weight, seconds))
        if rank < size - 1:
            dist.send(passes[-1].detach(), rank + 1)
    for y in passes:
        gradient = torch.ones(32, 32)
        if rank < size - 1:
            dist.recv(gradient, rank + 1)
        y.backward(gradient)
        if rank:
            dist.send(gradient, rank - 1)


mended = torch.zeros(1)
while True:
    (pipelined if fault == "stage" else data_parallel)(not mended.item())
    optimizer.step()
    optimizer.zero_grad()
    mended = torch.tensor([float(os.path.exists("mended"))])
    dist.all_reduce(mended)
