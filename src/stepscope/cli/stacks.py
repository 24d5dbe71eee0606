import argparse
from dataclasses import asdict

from stepscope.cli.common import add_folder, add_json, control_folder, print_json, seconds
from stepscope.control.stacks import gather
from stepscope.report.status import stacks_text
from stepscope.util.stderr import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    option = parser.add_argument
    option("--all-threads", action="store_true", help="not only the training thread")
    option("--timeout", type=seconds, default=15.0, metavar="SECONDS", help="default: 15")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    runs = gather(control_folder(arguments), arguments.timeout)
    if arguments.json:
        print_json({"runs": [asdict(each) for each in runs]})
    for each in () if arguments.json else runs:
        process = f", process {each.pid}" if each.pid else ""
        print(printable(f"{each.role}{process}" if each.role else f"Run {each.run}"))
        print(
            stacks_text(each.groups, each.silent_ranks, all_threads=arguments.all_threads),
            end="\n\n" if each.role else "\n",
        )
    return 0 if any(each.groups for each in runs) else 1
