"""A trainer and three rollout workers, one of which calls a slow tool."""

import multiprocessing
import time

import torch


def call_tool():
    time.sleep(0.4)


def rollout(number, prompts, samples):
    policy = torch.nn.Linear(256, 256)
    while True:
        state = torch.full((64, 256), prompts.get())
        with torch.no_grad():
            for _ in range(200):
                state = policy(state).tanh()
        if number == 1:
            call_tool()
        samples.put(state.tolist())


def main():
    torch.set_num_threads(1)
    queues, samples = [multiprocessing.Queue() for _ in range(3)], multiprocessing.Queue()
    for number, prompts in enumerate(queues):
        multiprocessing.Process(
            target=rollout, args=(number, prompts, samples), daemon=True
        ).start()
    policy = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(policy.parameters(), lr=1e-4)
    for _ in range(60):
        for prompts in queues:
            prompts.put(1.0)
        batch = torch.tensor([samples.get() for _ in queues]).repeat(100, 1, 1)
        policy(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
