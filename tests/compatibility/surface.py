"""The public surface of the stepscope that is installed, as plain data."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

import stepscope
from stepscope.cli import _COMMANDS
from stepscope.config.loader import schema

ELSEWHERE = (
    "stepscope.analysis:analyse",
    "stepscope.analysis:compare",
    "stepscope.analysis:Report",
    "stepscope.analysis:Diff",
    "stepscope.errors:StepscopeError",
    "stepscope.cli:main",
    "stepscope.boot:arm",
)


def surface():
    sources = "".join(path.read_text() for path in Path(stepscope.__file__).parent.rglob("*.py"))
    sections = {"": schema(), **schema()["$defs"]}
    return {
        "python": dict(python_names()),
        "flags": dict(pair for command in _COMMANDS for pair in flags_of(command)),
        "config_defaults": {
            f"{name}.{key}": about.get("default") if "$ref" not in about else None
            for name, section in sections.items()
            for key, about in section["properties"].items()
        },
        "variables": sorted(
            set(re.findall(r'"((?:STEPSCOPE|PROF|MSMONITOR|KINETO)_[A-Z_]+)"', sources))
        ),
    }


def python_names():
    for path in (*(f"stepscope:{name}" for name in stepscope._HOMES), *ELSEWHERE):
        module, name = path.split(":")
        yield from described(path, getattr(import_module(module), name))
    yield from described("stepscope:Timers()(name)", type(stepscope.Timers()("name")))


def described(path, thing):
    if not inspect.isclass(thing):
        yield path, parameters(thing)
        return
    for kind in reversed(thing.__mro__):
        for name, member in vars(kind).items() if kind.__module__.startswith("stepscope") else ():
            if not name.startswith("_") or name in ("__init__", "__call__", "__enter__"):
                yield f"{path}.{name}", parameters(member) if inspect.isfunction(member) else []
    yield path, []


def parameters(function):
    def default(value):
        return "a function" if callable(value) else repr(value)

    return [
        [p.name, p.kind.name, None if p.default is p.empty else default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flags_of(command, parser=None):
    if parser is None:
        parser = argparse.ArgumentParser()
        import_module(f"stepscope.cli.{command}").add_arguments(parser)
    yield command, sorted(flag for action in parser._actions for flag in action.option_strings)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags_of(f"{command} {name}", inner)
