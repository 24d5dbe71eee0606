import argparse
import math
import re
from pathlib import Path

from stepscope.analysis import Diff, compare
from stepscope.analysis.read.run_record import runs_in
from stepscope.analysis.run_diff import Steps, compare_runs, side
from stepscope.cli import locations
from stepscope.cli.common import positive_int, print_json
from stepscope.cli.report import add_reading, read
from stepscope.errors import StepscopeError
from stepscope.report.diff import diff_page, diff_text
from stepscope.store.control import ControlFolder
from stepscope.store.files import write_atomically
from stepscope.util.stderr import say
from stepscope.util.wording import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "before",
        metavar="A",
        type=locations.source,
        help="the baseline: a capture, traces or a control folder",
    )
    option(
        "after",
        metavar="B",
        type=locations.source,
        nargs="?",
        help="what is compared with it (default: A)",
    )
    option("--steps", nargs=2, type=_steps, metavar="FIRST-LAST", help="compare these two ranges")
    option("--runs", nargs=2, metavar="RUN", help="compare these two runs (default: the last)")
    option(
        "--launches",
        type=positive_int,
        default=1,
        metavar="N",
        help="compare the last N runs of each control folder (default: 1)",
    )
    option("--html", type=locations.target, metavar="FILE", help="also write a page")
    option("--strict", action="store_true", help="with --fail-above, also fail when inconclusive")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="5%",
        help="exit with 1 if work got slower by more than this, and more than the noise",
    )
    add_reading(parser)


def _percent(text: str) -> float:
    try:
        if 0 <= (number := float(text.strip().removesuffix("%"))) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5%")


def _steps(text: str) -> Steps:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-|:|\.\.)\s*(\d{1,18})\s*", text)
    if match is None or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 100-400")
    return int(match[1]), int(match[2])


def run(arguments: argparse.Namespace) -> int:
    if arguments.strict and arguments.fail_above is None:
        arguments.usage_error("--strict needs --fail-above")
    paths, unread = (arguments.before, arguments.after or arguments.before), False
    runs = [runs_in(ControlFolder(path)) for path in paths]
    if arguments.launches > 1:
        if arguments.after is None or arguments.runs:
            arguments.usage_error("--launches needs two control folders, and no --runs")
        diff = _of_launches(arguments, paths, runs)
    elif all(runs) or arguments.steps or arguments.runs:
        diff = _of_runs(arguments, paths, runs[0])
    elif arguments.after is None:
        raise StepscopeError(f"{arguments.before} is not a control folder, so name two paths.")
    else:
        reports = [read(path, arguments.jobs) for path in paths]
        diff, unread = compare(*reports), any(report.problems for report in reports)
    if arguments.html:
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(arguments.html, diff_page(diff))
        say(f"wrote {locations.shown(arguments.html)}")
    limit = arguments.fail_above
    verdict = None if limit is None else diff.verdict(limit)
    if arguments.json:
        print_json(diff.to_dict() | {"verdict": verdict})
    else:
        print(diff_text(diff, arguments.top), flush=True)
    if limit is not None and unread:
        say("a trace could not be read, so the comparison cannot pass")
        return 1
    if verdict == "slower":
        say(f"the same work is {diff.slower_pct.measured:g}% slower, more than {limit:g}%")
    elif verdict == "inconclusive":
        say(f"inconclusive: the noise could hide a slowdown of {limit:g}%. Compare more launches")
    return int(verdict == "slower" or (verdict == "inconclusive" and arguments.strict))


def _of_runs(arguments: argparse.Namespace, paths: tuple[Path, Path], runs: list[str]) -> Diff:
    names = arguments.runs or (None, None)
    if arguments.after is None and not arguments.runs and not arguments.steps:
        if len(runs) < 2:
            raise StepscopeError(
                f"{paths[0]} holds one run. Name a second folder, or give --steps."
            )
        names = runs[-2:]
    before, after = map(side, paths, names, arguments.steps or (None, None))
    return compare_runs([before], [after])


def _of_launches(
    arguments: argparse.Namespace, paths: tuple[Path, Path], runs: list[list[str]]
) -> Diff:
    sides = []
    for path, its, steps in zip(paths, runs, arguments.steps or (None, None), strict=True):
        if len(its) < arguments.launches:
            raise StepscopeError(
                f"{path} holds {counted(len(its), 'run')}, not {arguments.launches}."
            )
        sides.append([side(path, run, steps) for run in its[-arguments.launches :]])
    return compare_runs(*sides)
