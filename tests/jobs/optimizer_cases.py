"""Ways of using optimizers. Prints what each case saw, and how many steps stepscope counted."""

import copy
import gc
import inspect
import json
import pickle
import sys
import warnings

import torch
from torch.optim import SGD, Adam


def weights():
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(3))
    parameter.grad = torch.ones(3)
    return [parameter]


def step(*optimizers, times):
    for _ in range(times):
        for optimizer in optimizers:
            optimizer.step()
    return [optimizer.param_groups[0]["params"][0].tolist() for optimizer in optimizers]


def signature_and_result():
    optimizer = Adam(weights())
    return (
        str(inspect.signature(optimizer.step)),
        Adam.step.__doc__,
        optimizer.step(closure=lambda: 7),
    )


def pickled():
    optimizer = Adam(weights())
    step(optimizer, times=2)
    clone = pickle.loads(pickle.dumps(optimizer))
    clone.param_groups[0]["params"][0].grad = torch.ones(3)
    return sorted(vars(optimizer)), step(clone, times=3)


def resumed_by_dcp():
    """It steps a fresh optimizer once, so that there is a state to load into."""
    from torch.distributed.checkpoint.state_dict import get_state_dict

    torch.manual_seed(0)
    optimizer = Adam((model := torch.nn.Linear(2, 2)).parameters())
    get_state_dict(model, optimizer)
    model(torch.ones(2)).sum().backward()
    return step(optimizer, times=2)


def warmed_up_from_zero():
    optimizer = Adam(parameters := weights(), lr=0)
    parameters[0].sum().backward()
    return step(optimizer, times=1)


def idle_deep_copy():
    optimizer = Adam(weights())
    step(optimizer, times=2)
    backup = copy.deepcopy(optimizer)
    return step(optimizer, times=3), type(backup).__name__


def loaded_state():
    older, newer = Adam(weights()), SGD(weights(), lr=0.1)
    older.load_state_dict(older.state_dict())
    return [step(older, older, newer, times=1) for _ in range(5)]


def scheduled():
    optimizer = SGD(weights(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            optimizer.step()
            scheduler.step()
    return scheduler.get_last_lr()


def scaled():
    (parameter,) = parameters = weights()
    optimizer = Adam(parameters)
    scaler = torch.amp.GradScaler("cpu") if hasattr(torch.amp, "GradScaler") else None
    for factor in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        if scaler:
            scaler.scale(parameter.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        elif factor == 1:
            optimizer.step()
    return parameter.tolist()


def subclass():
    class Twice(SGD):
        def step(self, closure=None, *, extra=1):
            super().step()
            super().step()
            return extra

    SGD(weights(), lr=0.1)
    optimizer = Twice(weights(), lr=0.1)
    return [optimizer.step(extra=extra) for extra in range(4)]


def failing_step():
    optimizer = SGD(weights(), lr=0.1)
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError as error:
        return str(error), step(optimizer, times=1)


def gan():
    return step(Adam(weights()), Adam(weights()), times=12)


def gan_with_five_critic_steps():
    critic, generator = Adam(weights()), SGD(weights(), lr=0.1)
    return step(*[critic] * 5, generator, times=6)


def last_never_steps():
    used, _unused = Adam(weights()), SGD(weights(), lr=0.1)
    return step(used, times=4)


def last_stops_stepping():
    older, newer = Adam(weights()), SGD(weights(), lr=0.1)
    return step(older, newer, times=5), step(older, times=20)


def one_after_another():
    return [step(Adam(weights()), times=3) for _ in range(3)]


def in_backward():
    model = torch.nn.Linear(2, 2)
    optimizers = {parameter: SGD([parameter], lr=0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for _ in range(12):
        model(torch.ones(2)).sum().backward()
    return len(optimizers)


def compiled():
    from torch._dynamo.testing import CompileCounter

    optimizer, backend = Adam(weights()), CompileCounter()
    compiled_step = torch.compile(lambda: optimizer.step(), backend=backend)
    frames = []
    for _ in range(12):
        compiled_step()
        frames.append(backend.frame_count)
    return frames, step(optimizer, times=0)


def compiled_method():
    optimizer = Adam(weights())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return step(optimizer, times=12)


def compiled_as_one_graph():
    class Plain(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)

    optimizer = Plain(weights(), {})
    try:
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    except Exception as error:
        return type(error).__name__
    return "ran"


def counted():
    module = sys.modules.get("stepscope.job.step_counter")
    return module.counter.count if module else 0


results = {}
for name in sys.argv[1:]:
    gc.collect()
    before = counted()
    seen = globals()[name]()
    driver = getattr(sys.modules.get("stepscope.job.step_selection"), "selection", None)
    results[name] = {"seen": seen, "steps": counted() - before, "driver": driver and driver.name}
    torch._dynamo.reset()
print(json.dumps(results))
