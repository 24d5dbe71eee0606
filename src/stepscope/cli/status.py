import argparse

from stepscope.cli.common import add_folder, add_json, control_folder, print_json
from stepscope.client.capture_list import captures_of
from stepscope.report.status_view import status_text
from stepscope.store.status import current, read_statuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--all", action="store_true", help="include earlier runs and every rank")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    control = control_folder(arguments)
    statuses, problems = read_statuses(control)
    if not arguments.all:
        statuses = current(statuses)
    captures = captures_of(statuses)
    if arguments.json:
        print_json({"processes": statuses, "captures": captures, "problems": problems})
    else:
        print(status_text(control.path, statuses, captures, problems, every_rank=arguments.all))
    return 0
