"""Loops that the report must tell apart by what they do: `by_hand.py CASE`, until a file `stop`."""

import itertools
import os
import sys
import time

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
batch = torch.ones(256, 256)


def steps():
    return itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count())


def update_by_hand():
    model.zero_grad()
    model(batch).sum().backward()
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-1e-9)


def no_optimizer():
    for _ in steps():
        update_by_hand()


def unused_optimizer():
    optimizer = torch.optim.SGD(model.parameters())
    for _ in steps():
        optimizer.zero_grad()
        update_by_hand()


def late_optimizer():
    for _ in range(20):
        model(batch).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(7):
        for _ in range(12):
            model(batch).sum().backward()
        time.sleep(0.3)
        optimizer.step()


def long_accumulation():
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(120):
        model(batch).sum().backward()
        time.sleep(0.1)
    optimizer.step()


def play(rounds):
    state = batch
    with torch.no_grad():
        for _ in range(rounds):
            output = model(state)
            state = output.tanh()
    return state


def judge(state, seconds):
    time.sleep(seconds)
    return state


def collect(every):
    return judge(play(20 * every), 0.02 * every)


def reinforce(every):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in steps():
        if step % every == 0:
            state = collect(every)
        model(state).sum().backward()
        optimizer.step()


globals()[sys.argv[1]](*map(int, sys.argv[2:]))
