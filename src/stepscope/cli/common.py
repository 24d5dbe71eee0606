"""Arguments and output that several commands share."""

import argparse
import json
import math
import os

from stepscope.boot.environment import CONFIG_PATH
from stepscope.errors import StepscopeError
from stepscope.store.control import ControlFolder


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", help=f"the control folder (default: ${CONFIG_PATH})"
    )


def control_folder(arguments: argparse.Namespace) -> ControlFolder:
    folder = arguments.folder or os.environ.get(CONFIG_PATH)
    if not folder:
        arguments.usage_error(f"name the control folder, or set {CONFIG_PATH}")
    control = ControlFolder(os.path.expanduser(str(folder)))
    if not any(home.is_dir() for home in control.homes):
        raise StepscopeError(f"{control.path} is not a folder. Name the job's {CONFIG_PATH}.")
    return control


def print_json(document: dict[str, object]) -> None:
    print(json.dumps({"version": 1, **document}, indent=2))


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
