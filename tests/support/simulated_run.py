"""A long run's control folder, made with the job's own code for periods and logs."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from stepscope.monitor.watch.run_log import RunFile
from stepscope.store import run_log, step_log
from stepscope.store.run_log import BUCKETS_PER_E, Header, Period, SampleKind
from stepscope.store.samples import Frame, Settings, ThreadState

RUN, START, DAY = "20260101-000000-abcdef", 1_767_225_600.0, 86_400
STEP_US, SLOW_US, EVALUATION_S = 100_000, 170_000, 6
LOOP = (
    Frame("<module>", "/job/train.py", 90, "__main__"),
    Frame("main", "/job/train.py", 50, "__main__"),
)
CALL = Frame(
    "Module._call_impl", "/site-packages/torch/nn/modules/module.py", 1, "torch.nn.modules.module"
)
BACKWARD = (
    *LOOP,
    Frame("backward", "/site-packages/torch/autograd/__init__.py", 1, "torch.autograd"),
)
FETCH = (
    *LOOP,
    Frame(
        "__next__",
        "/site-packages/torch/utils/data/dataloader.py",
        1,
        "torch.utils.data.dataloader",
    ),
    Frame("Shards.__getitem__", "/job/data.py", 17, "data"),
)
EVALUATE = (*LOOP, Frame("evaluate", "/job/train.py", 20, "__main__"))


def in_the_model(outer, line):
    layers = [
        Frame(f"Layer{n}.forward", "/job/model.py", 10 * n + line % (n + 2), "model")
        for n in range(8)
    ]
    return (*outer, *(frame for layer in layers for frame in (CALL, layer)))


def write(control, days, slow, period_s=60):
    """Steps of 100 ms, and a tenth of the time in evaluation. Storage is slow in the span `slow`.

    Returns the first slow step.
    """
    for folder in (run_log.FOLDER, step_log.FOLDER):
        Path(control, folder).mkdir(parents=True)
    header = Header(1, 0, 1, "host", 1, "train.py", START - 30, START, START, loop=list(LOOP))
    file, step, first_slow = RunFile(RUN, header), 1, None
    for start in np.arange(START, START + days * DAY, period_s).tolist():
        is_slow = slow[0] * DAY <= start - START < slow[1] * DAY
        first_slow = first_slow or (step if is_slow else None)
        period = _period(file.tree, start, period_s, step, SLOW_US if is_slow else STEP_US)
        step += period.steps
        file.add(period)
        file.write(Path(control))
    return first_slow


def _period(tree, start, length_s, first_step, step_us):
    pauses = length_s // 60
    steps = round((length_s - pauses * EVALUATION_S) * 1e6 / step_us)
    times = {
        "wall_us": step_us,
        "data_us": step_us - 95_000,
        "forward_us": 35_000,
        "backward_us": 60_000,
    }
    samples = [
        (FETCH, SampleKind.ORDINARY_STEP, ThreadState.BLOCKED, steps * times["data_us"]),
        (BACKWARD, SampleKind.ORDINARY_STEP, ThreadState.NATIVE, steps * 60_000),
        *(
            (in_the_model(LOOP, n), SampleKind.ORDINARY_STEP, ThreadState.NATIVE, steps * 875)
            for n in range(40)
        ),
        *(
            (in_the_model(EVALUATE, n), SampleKind.LONG_STEP, ThreadState.NATIVE, pauses * 300_000)
            for n in range(20)
        ),
    ]
    buckets = Counter(round(BUCKETS_PER_E * math.log(step_us)) + n % 7 - 3 for n in range(70))
    return Period(
        start=start,
        end=start + length_s,
        first_step=first_step,
        steps=steps,
        last_step_at=start + length_s,
        histogram={bucket: steps * count // 70 for bucket, count in buckets.items()},
        long_steps=pauses,
        long_us=pauses * EVALUATION_S * 10**6,
        ordinary_steps=steps - pauses,
        ordinary_us={name: (steps - pauses) * us for name, us in times.items()},
        samples=[
            (tree.node(stack), int(kind), int(state), us) for stack, kind, state, us in samples
        ],
        sample_count=10 * length_s,
        calls={tree.node(EVALUATE): pauses},
    )


def write_steps(control, end_step, count, end):
    generator = np.random.default_rng(0)
    with open(Path(control, step_log.FOLDER, f"{RUN}-host-1.jsonl"), "wb") as file:
        for first in range(end_step - count, end_step, 20):
            walls = STEP_US * generator.lognormal(0, 0.03, 20)
            shares = (1, 0.05, 0.35, 0.6, 0.01, 0, 0.9, 0.5, 0.01, 0)
            columns = [
                range(first, first + 20),
                *((share * walls).astype(int).tolist() for share in shares),
            ]
            line = {"kind": "steps", "rank": 0, "time": end - (end_step - first - 20) * 0.11}
            file.write(
                step_log.encode(line | dict(zip(step_log.COLUMNS, map(list, columns), strict=True)))
            )


def stored_run(control, fill, *, ranks=1, device="CPU", late_us=STEP_US, busy=1, settings=None):
    """Twenty minutes in the model and in backward. The later ten have `late_us` a step.

    `fill(period, file, is_late)` adds what the test is about, and `settings(rank)` changes those.
    """
    Path(control, run_log.FOLDER).mkdir(parents=True)
    for rank in range(ranks):
        own = Settings(device, 1, 1, None, 1, {}, [], [])
        own = replace(own, **settings(rank)) if settings else own
        times = START - 30, START, START
        header = Header(1, rank, ranks, f"node{rank}", 1, "train.py", *times, None, own, list(LOOP))
        file, step = RunFile(RUN, header), 1
        for number in range(20):
            step_us = late_us if number >= 10 else STEP_US
            period = _plain_period(file.tree, START + 60 * number, step, step_us)
            if device != "CPU":
                period.device_steps = period.steps
                for phase, share in (("forward", 0.3), ("backward", 0.6), ("optimizer", 0.1)):
                    period.device_us[f"{phase}_us"] = int(share * 60e6)
                    period.device_us[f"{phase}_busy_us"] = int(busy * share * 60e6)
            fill(period, file, number >= 10)
            step += period.steps
            file.add(period)
            file.write(Path(control))
    return control


def _plain_period(tree, start, first_step, step_us):
    steps, stacks = round(60e6 / step_us), ((in_the_model(LOOP, 0), 20), (BACKWARD, 40))
    kind = int(SampleKind.ORDINARY_STEP), int(ThreadState.NATIVE)
    return Period(
        start=start,
        end=start + 60,
        first_step=first_step,
        steps=steps,
        last_step_at=start + 60,
        histogram={round(BUCKETS_PER_E * math.log(step_us)): steps},
        ordinary_steps=steps,
        ordinary_us={"wall_us": 60 * 10**6, "forward_us": 20 * 10**6, "backward_us": 40 * 10**6},
        samples=[(tree.node(stack), *kind, seconds * 10**6) for stack, seconds in stacks],
        sample_count=600,
    )
