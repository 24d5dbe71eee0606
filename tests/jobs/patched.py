"""Prints the name of each function or hook in any module that is no longer what it was."""

import cProfile  # noqa: F401
import faulthandler  # noqa: F401
import json
import os
import pickle
import sys
import time

import torch
import torch._dynamo
import torch.autograd.profiler_legacy
import torch.distributed.fsdp.sharded_grad_scaler


def attributes():
    found, seen = {}, set()
    for name, module in list(sys.modules.items()):
        if not name.startswith(("stepscope", "__main__")) and isinstance(module, type(sys)):
            for key, value in list(vars(module).items()):
                found[f"{name}.{key}"] = value
                if issubclass(type(value), type) and id(value) not in seen:
                    seen.add(id(value))
                    home = f"{value.__module__}.{value.__name__}"
                    found |= {f"{home}.{n}": each for n, each in vars(value).items()}
    return found


def changed():
    now, plain = attributes(), (bool, int, float, str, tuple, list, dict, set, type(None))
    return sorted(
        name
        for name, value in now.items()
        if before.get(name) is not None and before[name] is not value and type(value) not in plain
    )


def step():
    model(torch.ones(2)).backward()
    optimizer.step()
    time.sleep(0.01)


torch.optim.SGD([torch.ones(1)], 0.1)  # torch then wraps the class's step by itself.
before = attributes()
os.environ["PROF_CONFIG_PATH"] = sys.argv[1]
__import__("stepscope.boot").boot.arm(again=True)
stages = {"start-up": changed()}
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    step()
stages["idle"] = changed()
for name, value in attributes().items():
    if name in stages["idle"] and callable(value):
        assert pickle.loads(pickle.dumps(value)) is value, name
agent = sys.modules["stepscope.job.agent.lifecycle"].agent
while agent.runner.phase != "recording":
    step()
step()
stages["window"] = changed()
while agent.runner.phase != "idle" or agent.runner.unfinished:
    step()
stages["after"] = changed()
print(json.dumps(stages))
