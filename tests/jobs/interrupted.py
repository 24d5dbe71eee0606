"""Takes a window for each point of its opening and closing at which a signal's handler can run."""

import dis
import json
import signal
import sys
import time
from pathlib import Path

import torch

import stepscope
from stepscope.config.loader import from_data
from stepscope.config.model import Request
from stepscope.job.agent import lifecycle
from stepscope.job.backends import kineto_recorder
from stepscope.job.capture import runner, window
from stepscope.job.native import gate, python_tracer

action, options = sys.argv[1], json.loads(sys.argv[2])
FILES = {each.__file__ for each in (kineto_recorder, gate, python_tracer, window, runner)}
visited, sent, handled = set(), [], []


def profile():
    with torch.autograd.profiler.profile() as theirs:
        torch.ones(2).cos()
    assert [event.name for event in theirs.function_events].count("aten::cos") == 1


def handler(*_):
    if action == "raise":
        raise TimeoutError
    profile()
    handled.append(True)


def trace(frame, event, _):
    """Handlers run as a function begins, and after a call."""
    code = frame.f_code
    if code.co_filename not in FILES:
        return None
    frame.f_trace_opcodes, after_call = True, True

    def each_instruction(frame, event, _):
        nonlocal after_call
        if event == "opcode":
            point = code, frame.f_lasti, frame.f_back.f_code
            due, after_call = after_call, "CALL" in dis.opname[code.co_code[frame.f_lasti]][:4]
            if due and point not in visited and len(visited) == before:
                visited.add(point)
                sent.append(True)
                signal.raise_signal(signal.SIGUSR1)
        return each_instruction

    return each_instruction


signal.signal(signal.SIGUSR1, handler)
stepscope.step()
runner, before = lifecycle.agent.runner, -1
config = {"active": 1, "prof_dir": "traces", "sample_s": 0} | options
request = Request("sweep", from_data(config), "", -1)
while len(visited) > before:
    before = len(visited)
    runner.submit(request)
    for _ in range(3):
        try:
            sys.settrace(trace)
            stepscope.step()
        except TimeoutError:
            handled.append(True)
        sys.settrace(None)
        torch.ones(2).sin()
    while runner.phase != "idle" or runner.unfinished:
        stepscope.step()
        time.sleep(0.002)
    assert len(handled) == len(sent)
    assert not torch.autograd._profiler_enabled() and sys.getprofile() is None
    assert not torch.autograd.profiler._is_profiler_enabled
profile()
Path("points").write_text(str(len(visited)))
