"""Arguments and output that several commands share."""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepscope.cli import locations
from stepscope.errors import StepscopeError
from stepscope.store import remote
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder, encode_document
from stepscope.util.environment import CONFIG_PATH, read_mode


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        help=f"the control folder (default: ${CONFIG_PATH}, else daemon mode's)",
    )


def add_roots(parser: argparse.ArgumentParser, *, needed: bool = True) -> None:
    text = "control folders, or folders or URLs with such below them"
    parser.add_argument("roots", metavar="ROOT", nargs="+" if needed else "*", help=text)


def named_folder(arguments: argparse.Namespace) -> str | None:
    """Returns the folder that was named, or else that of this host's jobs in daemon mode."""
    mode = read_mode(os.environ)[0]
    if folder := arguments.folder or (mode and mode.folder):
        return str(folder)
    return str(daemon_folder()) if mode is not None or daemon_folder().is_dir() else None


def future_control_folder(arguments: argparse.Namespace) -> ControlFolder:
    folder = named_folder(arguments)
    if not folder:
        arguments.usage_error(f"name the control folder, or set {CONFIG_PATH}")
    if remote.is_url(str(folder)):
        raise StepscopeError(
            "a job takes no requests from its mirror. Name its own control folder."
        )
    return ControlFolder(os.path.expanduser(str(folder)))


def control_folder(arguments: argparse.Namespace) -> ControlFolder:
    """Opens the control folder for reading. Each call brings the copy of a mirror up to date."""
    if remote.is_url(named := named_folder(arguments) or "") or named.endswith(".zip"):
        return ControlFolder(locations.without_captures(named))
    control = future_control_folder(arguments)
    if control.path != daemon_folder() and not any(home.is_dir() for home in control.homes):
        raise StepscopeError(f"{control.path} is not a folder. Name the job's {CONFIG_PATH}.")
    return control


def print_json(document: dict[str, object]) -> None:
    print(encode_document({"version": 1, **document}, indent=2).decode())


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


@contextmanager
def screen(*, live: bool) -> Iterator[Callable[[Callable[[], str]], None]]:
    """Opens a screen that is drawn again and again.

    Gives a function that takes the way to make the text, which is not called unless `live`.
    """
    if not live:
        yield lambda text: None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True) as shown:
        yield lambda text: shown.update(Text(text(), no_wrap=True), refresh=True)
