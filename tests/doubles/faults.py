"""Faults for a training job to bring on itself."""

import errno
import os
import sys

import torch

_broken = {}
_WRITING = os.O_WRONLY | os.O_RDWR


def break_folder(folder, how):
    """Make a folder "full", "read-only" or "hung", as its file system would. Root is not spared."""
    _broken[os.path.abspath(folder)] = how
    if how == "hung" and not os.path.exists("dead-mount"):
        os.mkfifo("dead-mount")


def mend():
    hung = "hung" in _broken.values()
    _broken.clear()
    if hung:
        os.open("dead-mount", os.O_RDWR)


def _audit(event, arguments):
    if not _broken or event not in ("open", "os.mkdir") or isinstance(arguments[0], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    for folder, how in list(_broken.items()):
        if not path.startswith(folder):
            continue
        if how == "hung":
            os.close(os.open("dead-mount", os.O_RDONLY))
        elif arguments[2] & _WRITING if event == "open" else not os.path.exists(path):
            number = errno.ENOSPC if how == "full" else errno.EROFS
            raise OSError(number, os.strerror(number), path)


sys.addaudithook(_audit)


def fail_once(owner, name, *, after_working=False):
    original = getattr(owner, name)

    def fail(*args, **kwargs):
        setattr(owner, name, original)
        if after_working:
            original(*args, **kwargs)
        raise RuntimeError(f"planted in {name}")

    setattr(owner, name, fail)


def break_backend(stage):
    from stepscope.backends import ranges
    from stepscope.backends.kineto import recorder

    if stage in ("prepare", "enable"):
        fail_once(torch._C._autograd, f"_{stage}_profiler")
    elif stage == "step":
        fail_once(ranges, "begin")
    elif stage == "stop":
        fail_once(ranges, "end")
    else:
        fail_once(recorder.KinetoRecorder, "export", after_working=True)


def busy(count=1500):
    """Enough operators in a step for the close to take a while."""
    x = torch.ones(2)
    for _ in range(count):
        x = x + 1


def phase():
    from stepscope.agent import lifecycle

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
