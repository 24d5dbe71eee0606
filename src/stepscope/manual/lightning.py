"""Plugs an action profiler into Lightning's `Trainer(profiler=...)`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stepscope.manual.profilers import BaseProfiler


def _base_class() -> Any:
    # Lightning comes under two names. The job's own goes first.
    names = sorted(("lightning", "pytorch_lightning"), key=lambda name: name not in sys.modules)
    for name in filter(find_spec, names):
        package = "lightning.pytorch" if name == "lightning" else name
        return import_module(f"{package}.profilers").Profiler
    raise ImportError("LightningProfiler needs Lightning: pip install lightning")


class LightningProfiler(_base_class()):  # type: ignore[misc]
    """The Trainer has `profiler` describe itself at the end of each fit, test or prediction."""

    def __init__(self, profiler: BaseProfiler) -> None:
        if not isinstance(profiler, BaseProfiler):
            raise TypeError(f"got {profiler!r}, expected a profiler such as stepscope.Profiler()")
        super().__init__()
        self.profiler = profiler

    def start(self, action_name: str) -> None:
        self.profiler.start(action_name)

    def stop(self, action_name: str) -> None:
        self.profiler.stop(action_name)

    def summary(self) -> str:
        return self.profiler.summary()

    def describe(self) -> None:
        self.profiler.describe()
