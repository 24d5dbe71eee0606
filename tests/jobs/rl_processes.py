"""A driver, a trainer, three rollout workers and a reward worker: `rl_processes.py METHOD`.

They are children of multiprocessing. It ends once there is a file `stop`.
"""

import itertools
import multiprocessing
import os
import sys

import rl_parts
import torch

WORKERS = 3


def rollout(worker, pipe):
    model = rl_parts.policy()
    while True:
        pipe.send(rl_parts.roll_out(model, worker, WORKERS, pipe.recv()))


def reward(pipe):
    while True:
        pipe.send(rl_parts.grade(pipe.recv()))


def trainer(pipe):
    model = rl_parts.policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    while samples := pipe.recv():
        rl_parts.learn(model, optimizer, samples)
        pipe.send(None)


def start(function, *arguments):
    ours, theirs = context.Pipe()
    context.Process(target=function, args=(*arguments, theirs), daemon=True).start()
    return ours, theirs


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    pipes = [start(trainer), start(reward), *(start(rollout, n) for n in range(WORKERS))]
    (learner, _), (grader, _), *workers = pipes
    for iteration in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
        for worker, _ in workers:
            worker.send(iteration)
        samples = [worker.recv() for worker, _ in workers]
        grader.send(samples)
        grader.recv()
        learner.send(samples)
        learner.recv()
    learner.send(None)
    next(child for child in context.active_children() if child.name.endswith("-1")).join()
