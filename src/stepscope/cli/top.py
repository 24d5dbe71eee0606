import argparse
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from stepscope.cli.common import add_folder, add_json, control_folder, print_json, seconds
from stepscope.cli.screen import screen
from stepscope.client import jobs
from stepscope.report import metrics
from stepscope.report.top_view import by_run, evidence_of, top_text
from stepscope.store.status import Status

_OTHER_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    option = parser.add_argument
    option("--once", action="store_true", help="show one screen and stop")
    option("--interval", type=seconds, default=2.0, metavar="SECONDS", help="default: 2")
    option("--prometheus", type=Path, metavar="FILE", help="keep this text file up to date")
    option("--tensorboard", type=Path, metavar="DIR", help="write every step there as scalars")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    control = control_folder(arguments)
    board = arguments.tensorboard and metrics.TensorBoard(control, arguments.tensorboard)
    exports = board or arguments.prometheus
    once = arguments.once or arguments.json or not (exports or sys.stdout.isatty())
    with screen(live=not once and sys.stdout.isatty()) as show:
        while True:
            found = jobs.in_folder(control_folder(arguments))[0]
            statuses = [status for job in found for status in job.members]
            if arguments.prometheus:
                rows = [jobs.row(job, analyses=False) for job in found]
                metrics.write_prometheus(statuses, rows, arguments.prometheus)
            if board:
                board.update(list(by_run(statuses)))
            if once or (statuses and all(s.state in ("exited", "dead") for s in statuses)):
                break
            show(partial(_text, statuses))
            time.sleep(arguments.interval)
    if arguments.json:
        slow = {run: evidence_of(ranks).straggler for run, ranks in by_run(statuses).items()}
        print_json({"processes": statuses, "stragglers": slow})
    else:
        print(_text(statuses))
    return 0


def _text(statuses: list[Status]) -> str:
    return top_text(statuses, max(shutil.get_terminal_size().lines - _OTHER_LINES, 4))
