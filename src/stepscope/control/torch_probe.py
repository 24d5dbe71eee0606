"""The program by which `doctor` loads torch, which may crash or hang, in another process."""

import json
from importlib import import_module

from stepscope.config.loader import from_data
from stepscope.job.backends.registry import best_available
from stepscope.job.native import gate_trust
from stepscope.store.files import local_root


def main(argument: str) -> None:
    """Prints torch's version, the device, the profiler and the close path, as JSON."""
    torch = import_module("torch")
    backend = best_available()
    if backend.needs_the_gate and gate_trust.needs_a_check():
        gate_trust.check(local_root())
    choice = backend.choose(from_data({}))
    print(json.dumps([torch.__version__, backend.device, choice.profiler, choice.close]))
