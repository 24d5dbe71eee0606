"""Faults for a training job to bring on itself."""

import torch
from failing import fail_once


def break_backend(stage):
    from stepscope.job.backends import kineto_recorder, ranges

    if stage in ("prepare", "enable"):
        fail_once(torch._C._autograd, f"_{stage}_profiler")
    elif stage == "step":
        fail_once(ranges, "begin")
    elif stage == "stop":
        fail_once(ranges, "end")
    else:
        fail_once(kineto_recorder.KinetoRecorder, "export", after_working=True)


def busy(count=1500):
    """Enough operators in a step for the close to take a while."""
    x = torch.ones(2)
    for _ in range(count):
        x = x + 1


def phase():
    from stepscope.job.agent import lifecycle

    return lifecycle.agent and lifecycle.agent.runner.phase


def once_in(wanted, action, operators=1500):
    """For `between_steps`: keeps the job busy, and acts once when the agent is in that phase."""
    done = []

    def between_steps():
        if not done and phase() == wanted:
            done.append(True)
            action()
        busy(operators)

    return between_steps
