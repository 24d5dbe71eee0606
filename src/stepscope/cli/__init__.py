"""The `stepscope` command. Exit 0: done; 1: failed; 2: bad usage."""

import argparse
import gc
import io
import os
import sys
from importlib import import_module
from types import ModuleType

from stepscope._version import __version__
from stepscope.errors import StepscopeError, describe
from stepscope.util.stderr import say

_PURPOSE = """\
Says why a PyTorch job is slow, hangs, crashes or runs out of memory, down to
your own function, line or rank. Launch the job with PROF_CONFIG_PATH=DIR, and
change no code. Then run: stepscope report DIR"""
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_TASKS = {
    "Find out what is wrong": {
        "report": "say why a job is slow, hangs or has crashed, and what to do",
        "capture": "profile the next steps of a running job",
        "attach": "look at a job that was not armed, or arm it",
        "stacks": "show where every rank is right now",
        "diff": "say what changed between two captures or runs",
    },
    "Keep an eye on jobs": {
        "status": "show what a job's processes are doing",
        "top": "show every rank's last steps, live",
        "jobs": "list all jobs below some folders, the worst first",
        "alert": "watch folders, and tell someone about each incident",
    },
    "Share and tidy up": {
        "bundle": "pack what a colleague needs into one zip file",
        "cut": "write one step of a trace as a trace of its own",
        "clean": "remove old runs and captures",
        "dump": "convert or inspect Ascend tensor dumps",
    },
    "Get started": {
        "demo": "start a training script, capture it live and show the result",
        "run": "run a command with stepscope armed",
        "doctor": "find out why nothing is happening",
        "check": "check a config file",
        "selftest": "prove stepscope on this machine's own device",
    },
}
_COMMANDS = {name: summary for commands in _TASKS.values() for name, summary in commands.items()}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has every character.
    parser = argparse.ArgumentParser(
        prog="stepscope", description=_overview(), formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"stepscope {__version__}")
    commands = parser.add_subparsers(
        dest="name",
        required=True,
        metavar="COMMAND",
        prog="stepscope",
        help="add --help for its options",
    )
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.")
        # Only the command in use pays for its imports.
        if argv[:1] == [name]:
            module = _import_command(name)
            module.add_arguments(command)
            command.set_defaults(run=module.run, usage_error=command.error)
    try:
        arguments = parser.parse_args(argv)
        code: int = arguments.run(arguments)
        if locations := sys.modules.get("stepscope.cli.locations"):
            locations.deliver()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (StepscopeError, OSError) as error:
        say(describe(error))
        return 1
    except MemoryError:
        say("there is too little memory to go on")
        return 1
    except KeyboardInterrupt:
        return 130
    return code


def _overview() -> str:
    lines = [_PURPOSE]
    for task, commands in _TASKS.items():
        lines += [f"\n{task}:", *(f"  {name:10}{text}" for name, text in commands.items())]
    return "\n".join(lines)


def _import_command(name: str) -> ModuleType:
    """Keeps the start short: no collections, and no thread for each core in NumPy's BLAS."""
    gc.set_threshold(100_000)
    is_the_users = _BLAS_THREADS in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    module = import_module(f"stepscope.cli.{name}")
    if not is_the_users:
        del os.environ[_BLAS_THREADS]  # A job that a command starts must not inherit it.
    gc.freeze()
    return module
