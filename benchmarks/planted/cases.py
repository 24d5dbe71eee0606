"""How a job states what is wrong with it, and how it is run: `python FILE NAME`.

With FIXED=1 the fault is left out. A job notes the time of each step in `steps`, and ends when
there is a file `stop`.
"""

import os
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

FIXED = bool(os.environ.get("FIXED"))
CASES = {}


@dataclass
class Case:
    run: object
    # The first finding must begin its `where` with this function, or else be of this kind.
    function: str | None = None
    kind: str | None = None

    @property
    def healthy(self):
        return self.function is None and self.kind is None


def case(function=None, *, kind=None):
    def register(run):
        CASES[run.__name__] = Case(run, function, kind)
        return run

    return register


def each_step(model):
    """TraceML needs this in a plain loop."""
    if not os.environ.get("WITH_TRACEML"):
        return nullcontext()
    import traceml_ai

    return traceml_ai.trace_step(model)


def main():
    steps = os.open("steps", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def note_step(*_):
        os.write(steps, f"{time.time()}\n".encode())
        if os.path.exists("stop"):
            sys.exit()

    if os.environ.get("WITH_TRACEML") == "plain":
        import traceml_ai

        traceml_ai.init(mode="auto")
    register_optimizer_step_post_hook(note_step)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    CASES[sys.argv[1]].run()
