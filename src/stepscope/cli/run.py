import argparse
import os
import sys

from stepscope.control.launch import armed_environment
from stepscope.store.control import ControlFolder
from stepscope.util.environment import CONFIG_PATH, USE_DAEMON
from stepscope.util.stderr import say

_DEFAULT_FOLDER = "stepscope-control"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", help=f"the control folder (default: ${CONFIG_PATH}, else ./{_DEFAULT_FOLDER})"
    )
    parser.add_argument("command", metavar="-- CMD", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.usage_error("name the command, as in: stepscope run -- python train.py")
    folder = arguments.dir or os.environ.get(CONFIG_PATH)
    control = None
    if folder or os.environ.get(USE_DAEMON) != "1":
        control = ControlFolder(os.path.expanduser(folder or _DEFAULT_FOLDER))
        control.create()
        say(f"to profile this job, run: stepscope capture {control.path} --steps 3")
    sys.stdout.flush()
    try:
        os.execvpe(command[0], command, armed_environment(control))
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
        return 1
