import argparse
import math
from pathlib import Path

from stepscope.analysis import compare
from stepscope.base.stderr import say
from stepscope.cli.common import print_json
from stepscope.cli.report import add_reading, read
from stepscope.report.diff_view import diff_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", type=Path, help="the baseline, as for report")
    parser.add_argument("after", metavar="B", type=Path, help="what is compared with it")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="5%",
        help="exit with 1 if a step got slower by more than this, and more than the noise",
    )
    add_reading(parser)


def _percent(text: str) -> float:
    try:
        if 0 <= (number := float(text.strip().removesuffix("%"))) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5%")


def run(arguments: argparse.Namespace) -> int:
    reports = [read(path, arguments.jobs) for path in (arguments.before, arguments.after)]
    diff = compare(*reports)
    if arguments.json:
        print_json(diff.to_dict())
    else:
        print(diff_text(diff, arguments.top), flush=True)
    if arguments.fail_above is None:
        return 0
    if any(report.problems for report in reports):
        say("a trace could not be read, so the comparison cannot pass")
        return 1
    if slower := diff.slower_than(arguments.fail_above):
        say(f"the step is {diff.step.change_pct}% slower, more than {arguments.fail_above:g}%")
    return int(slower)
