"""Plants one cost in a program from outside, and measures what taking it out saves.

Each backward pass adds a fixed time to what the fault owes, and the fault works that off when the
program next reaches it. So all faults cost alike, wherever they stand.
"""

import functools
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch

FAULT, SECONDS = os.environ.get("YARDSTICK_FAULT"), float(os.environ.get("YARDSTICK_SECONDS", 0))
# The fault is on and off in turns, for this many blocks of backward passes.
BLOCKS = 20
# The program may leave it.
FOLDER = Path.cwd()
owed_s, passes, is_on, marks, plan = 0.0, 0, True, [], None
progress = os.open(f"passes{os.environ.get('RANK', 0)}", os.O_WRONLY | os.O_CREAT)
values, square, device = np.linspace(0, 1, 40_000), torch.ones(160, 160), torch.device("cpu")


def due():
    """Gives the time on the thread's clock until which the fault is to work."""
    global owed_s
    seconds, owed_s = owed_s, 0.0
    return time.thread_time() + seconds


def tally(*_):
    until = due()
    while time.thread_time() < until:
        sorted(str(number) for number in range(100))


def upload(*_):
    time.sleep(max(due() - time.thread_time(), 0))


def histograms(*_):
    until = due()
    while time.thread_time() < until:
        np.histogram(values, 30)


def similarity(*_):
    until = due()
    with torch.no_grad():
        if device.type == "cpu":
            while time.thread_time() < until:
                (square @ square).sort()
        elif (seconds := until - time.thread_time()) > 0:
            # The simulated device takes a nanosecond for each FLOP.
            rows = torch.ones(max(round(seconds * 1e9 / 2 / 64**2), 1), 64, device=device)
            rows @ torch.ones(64, 64, device=device)


def after_the_update(fault):
    from torch.optim import Optimizer

    initialise = Optimizer.__init__

    def __init__(self, *arguments, **options):
        initialise(self, *arguments, **options)
        if not hasattr(inner := type(self).step, "is_planted"):

            def step(*arguments, **options):
                result = inner(*arguments, **options)
                fault()
                return result

            vars(step).update(vars(inner), is_planted=True)
            type(self).step = step

    Optimizer.__init__ = __init__


def before_backward(fault):
    before.append(fault)


def in_a_hook(fault):
    torch.nn.modules.module.register_module_forward_hook(fault)


def in_the_loader(fault):
    from torch.utils.data import DataLoader

    initialise = DataLoader.__init__

    # A framework that rebuilds a loader reads from the signature which arguments to pass on.
    @functools.wraps(initialise)
    def __init__(self, *arguments, **options):
        initialise(self, *arguments, **options)
        collate = self.collate_fn

        def join(items):
            fault()
            return collate(items)

        self.collate_fn = join

    DataLoader.__init__ = __init__


def in_a_lightning_callback(fault):
    import lightning

    class Planted(lightning.Callback):
        def on_train_batch_end(self, *_):
            fault()

    fit = lightning.Trainer.fit

    def with_a_callback(self, *arguments, **options):
        self.callbacks.append(Planted())
        return fit(self, *arguments, **options)

    lightning.Trainer.fit = with_a_callback


def in_a_trainer_callback(fault):
    import transformers

    class Planted(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            fault()

    initialise = transformers.Trainer.__init__

    def __init__(self, *arguments, **options):
        initialise(self, *arguments, **options)
        self.add_callback(Planted())

    transformers.Trainer.__init__ = __init__


def saving_s(block):
    """Of a pass. Medians leave out the pauses, and the machine slows neighbouring blocks alike."""
    gaps = np.diff(marks).reshape(BLOCKS, block)
    if device.type == "cpu":
        lengths = np.median(gaps.reshape(BLOCKS, -1, passes_in_a_step).mean(axis=2), axis=1)
    else:  # The host runs ahead within a block.
        lengths = gaps.mean(axis=1)
    return statistics.median(np.diff(lengths) * np.resize([-1, 1], BLOCKS - 1))


def count(loss):
    global owed_s, passes, device, plan, is_on
    passes, device = passes + 1, loss.device
    os.pwrite(progress, b"%20d" % passes, 0)
    if plan is None and (FOLDER / "measure.json").exists():
        plan = json.loads((FOLDER / "measure.json").read_text())
    if plan and passes >= plan["first"] and len(marks) <= BLOCKS * plan["block"]:
        if (passes - plan["first"]) % plan["block"] == 0:
            loss.detach().sum().item()  # A block ends when the device has done its work.
            is_on = (passes - plan["first"]) // plan["block"] % 2 == 0
        marks.append(time.perf_counter())
        if len(marks) > BLOCKS * plan["block"] and os.environ.get("RANK", "0") == "0":
            (FOLDER / "saving.part").write_text(str(saving_s(plan["block"])))
            (FOLDER / "saving.part").rename(FOLDER / "saving")
    owed_s += SECONDS * is_on


def backward(loss, *arguments, **options):
    count(loss)
    for fault in before:
        fault()
    return torchs_backward(loss, *arguments, **options)


def plant(about):
    global passes_in_a_step
    passes_in_a_step = about.get("passes_in_a_step", 1)
    torch.Tensor.backward = backward
    if FAULT:
        what, _, where = FAULT.partition(" ")
        globals()[where](globals()[what])


before, torchs_backward, passes_in_a_step = [], torch.Tensor.backward, 1
