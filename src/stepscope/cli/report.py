import argparse
import os
from contextlib import suppress
from pathlib import Path

from stepscope.analysis import Report, analyse
from stepscope.analysis.read.sources import Sources
from stepscope.analysis.report import analyse_found
from stepscope.cli import locations
from stepscope.cli.common import add_json, positive_int, print_json
from stepscope.report import exports
from stepscope.report.exports import speedscope
from stepscope.report.markdown import markdown
from stepscope.report.page import page
from stepscope.report.summary import brief, summary
from stepscope.report.text import progress_bar
from stepscope.store.control import ControlFolder
from stepscope.store.files import write_atomically
from stepscope.store.job_facts import StartUp
from stepscope.util.stderr import say

_ROWS = 10
DEFAULT_JOBS = min(os.cpu_count() or 1, 4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "path",
        metavar="PATH",
        type=locations.source,
        help="a control folder, for the whole run and any hang, crash or leak; a capture, or what "
        "attach has saved; Kineto traces or Ascend results; flight-recorder dumps; a memory "
        "snapshot; or a bundle. It may be a URL",
    )
    option("--html", type=locations.target, metavar="FILE", help="also write a self-contained page")
    option("--csv", type=locations.target, metavar="DIR", help="also write the tables as CSV")
    option(
        "--parquet", type=locations.target, metavar="DIR", help="also write the tables as Parquet"
    )
    option(
        "--speedscope", type=locations.target, metavar="FILE", help="also write the stack samples"
    )
    option("--peak-tflops", type=_tflops, metavar="N", help="the device's peak, for the MFU")
    option(
        "--run",
        dest="run_name",
        metavar="RUN",
        help="of a control folder: this run, and not the last",
    )
    add_views(parser)
    add_reading(parser, top=None)


def add_views(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--full", action="store_true", help="print every table, and not only one screen")
    option("--markdown", action="store_true", help="print a brief to paste, with source lines")


def check_views(arguments: argparse.Namespace) -> None:
    if arguments.markdown and arguments.json:
        arguments.usage_error("--markdown and --json are two forms of the output. Choose one")


def text_of(report: Report, arguments: argparse.Namespace) -> str:
    top = getattr(arguments, "top", None)
    if getattr(arguments, "markdown", False):
        return markdown(report, top or _ROWS).rstrip()
    return (
        summary(report, top or _ROWS) if getattr(arguments, "full", False) else brief(report, top)
    )


def _tflops(text: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_reading(parser: argparse.ArgumentParser, top: int | None = _ROWS) -> None:
    option = parser.add_argument
    option("--top", type=positive_int, default=top, metavar="N", help="rows in a table")
    option(
        "--jobs",
        type=positive_int,
        default=DEFAULT_JOBS,
        metavar="N",
        help="processes that read traces (default: %(default)s)",
    )
    add_json(parser)


def read(path: Path, jobs: int, peak_tflops: float | None = None, run: str | None = None) -> Report:
    with progress_bar() as update:
        report = analyse(path, processes=jobs, on_progress=update, peak_tflops=peak_tflops, run=run)
    if (named := locations.shown(path)) != str(path):
        report.path = named
    return report


def of_a_job_with_no_model(path: Path) -> Report | None:
    """Reports on a job that has built no model yet.

    Such a job has stored nothing. What earlier runs have stored is still reported as it is.
    """
    control = ControlFolder(path)
    if path.is_file() or any(each != control.config and each.is_file() for each in path.rglob("*")):
        return None
    from stepscope.control.start_up import glimpse

    return of_a_glimpse(path, found) if (found := glimpse(control)) else None


def of_a_glimpse(path: Path, found: StartUp) -> Report:
    return analyse_found(Sources(path, glimpse=found), 1, lambda share, name: None)


def run(arguments: argparse.Namespace) -> int:
    check_views(arguments)
    report = None if arguments.run_name else of_a_job_with_no_model(arguments.path)
    report = report or read(
        arguments.path, arguments.jobs, arguments.peak_tflops, arguments.run_name
    )
    if arguments.html:
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(arguments.html, page(report))
    if arguments.speedscope:
        arguments.speedscope.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(arguments.speedscope, speedscope(arguments.path))
    if arguments.csv:
        exports.write_csv(report.tables(), arguments.csv)
    if arguments.parquet:
        exports.write_parquet(report.tables(), arguments.parquet)
    if arguments.json:
        print_json(report.to_dict())
    else:
        print(text_of(report, arguments), flush=True)
    for written in filter(
        None, (arguments.html, arguments.speedscope, arguments.csv, arguments.parquet)
    ):
        say(f"wrote {locations.shown(written)}")
    return 0
