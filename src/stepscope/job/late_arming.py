"""Arms a process that is already running. It runs on a thread of its own, for `attach --arm`."""

import gc
import os
import threading
from typing import Any

from stepscope.job import arming
from stepscope.util import environment


def arm(folder: str) -> str:
    """Returns the answer for the command."""
    torch = __import__("torch")  # Waits, if the job is just importing it.
    if torch.utils.data.get_worker_info() is not None:
        from stepscope.job.sampling import worker_hook

        worker_hook.listen_in_this_worker()
        return "helper: a DataLoader worker"
    from stepscope.job.agent import lifecycle
    from stepscope.job.hooks import optimizer
    from stepscope.job.step_counter import meter

    if mode := lifecycle.mode or environment.armed:
        result = "armed" if mode.folder == folder else "failed"
        return f"{result}: it was armed already, with {mode.folder or 'the daemon'}"
    if environment.disabled(os.environ):
        return f"failed: it was launched with {environment.DISABLE}"
    os.environ[environment.CONFIG_PATH] = folder
    arming.arm(again=True)
    optimizers, has_a_model = _instances(torch)
    if has_a_model or optimizers:
        lifecycle.watch_start_up(will_train=bool(optimizers))
        meter.trains_on(threading.main_thread().ident or 0, os.getpid())
    for each in optimizers:
        optimizer.hook_existing(each)
    if optimizers:
        return f"armed: with {', '.join(type(each).__name__ for each in optimizers)}"
    return "armed: with a model and no optimizer" if has_a_model else "helper: it has no model yet"


def _instances(torch: Any) -> tuple[list[Any], bool]:
    """Finds optimizers and parameters by their references to their classes.

    `gc.get_objects` would expose half-made tuples.
    """
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = gc.get_referrers(torch.nn.Parameter, *kinds)
    # A framework's wrapper is of such a class too, but torch has never set it up.
    optimizers = [
        each for each in found if type(each) in kinds and getattr(type(each).step, "hooked", False)
    ]
    return optimizers, any(type(each) is torch.nn.Parameter for each in found)
