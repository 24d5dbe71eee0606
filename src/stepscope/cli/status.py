import argparse
import shlex

from stepscope.base.stderr import printable
from stepscope.cli import locations
from stepscope.cli.common import add_folder, add_json, control_folder, print_json
from stepscope.client.capture_list import captures_of
from stepscope.client.control_folders import control_folders
from stepscope.report.status_view import status_text
from stepscope.store.status import listed, read_statuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--all", action="store_true", help="include earlier runs and every rank")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    control = control_folder(arguments)
    statuses, problems = read_statuses(control)
    if not arguments.all:
        statuses = listed(statuses)
    below = [] if statuses else [p for p in control_folders(control.path, []) if p != control.path]
    captures = captures_of(statuses)
    if arguments.json:
        print_json({"processes": statuses, "captures": captures, "problems": problems})
    elif below:
        folder = shlex.quote(locations.shown(control.path))
        print(
            printable(
                f"This is no control folder, but has some below it. Run: stepscope jobs {folder}"
            )
        )
    else:
        print(
            status_text(
                locations.shown(control.path),
                statuses,
                captures,
                problems,
                every_rank=arguments.all,
            )
        )
    return 0
