"""Two groups of Ray actors, each with a rank 0. It ends once there is a file `stop`.

The trainers get their ranks as verl gives them, and the rollout workers as OpenRLHF does.
"""

import itertools
import os
import socket
import tempfile

import local_ray
import ray
import rl_parts
import torch


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@ray.remote
class Trainer:
    def __init__(self):
        torch.distributed.init_process_group("gloo")
        self.model = rl_parts.policy()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def update(self, samples):
        rl_parts.learn(self.model, self.optimizer, samples)
        torch.distributed.barrier()


@ray.remote
class Rollout:
    def __init__(self, rank, port):
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        os.environ["MASTER_PORT"] = port
        torch.distributed.init_process_group("gloo")
        self.rank, self.model = rank, rl_parts.policy()

    async def generate(self, iteration):
        return rl_parts.roll_out(self.model, self.rank, 2, iteration)


@ray.remote
def score(samples):
    return rl_parts.grade(samples)


with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    local_ray.start(folder, num_cpus=5)
    group = {"WORLD_SIZE": "2", "RAY_LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    group["MASTER_PORT"], port = free_port(), free_port()
    trainers = [
        Trainer.options(runtime_env={"env_vars": group | {"RANK": str(rank)}}).remote()
        for rank in range(2)
    ]
    workers = [Rollout.remote(rank, port) for rank in range(2)]
    for iteration in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
        samples = ray.get([worker.generate.remote(iteration) for worker in workers])
        ray.get(score.remote(samples))
        ray.get([trainer.update.remote(samples) for trainer in trainers])
    ray.shutdown()
