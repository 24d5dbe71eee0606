import argparse
import math
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from pathlib import Path

from stepscope.cli.common import add_folder, add_json, control_folder, print_json, screen, seconds
from stepscope.errors import StepscopeError
from stepscope.fleet import jobs
from stepscope.fleet.trackers import MlflowRun, Tracker, TrackerExport, WandbRun
from stepscope.report import metrics
from stepscope.report.top import by_run, evidence_of, top_text
from stepscope.store.control import ControlFolder
from stepscope.store.status import Status
from stepscope.util.stderr import say

_OTHER_LINES, _FINDINGS_EVERY_S = 12, 60.0
_ENDED = ("exited", "dead")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    option = parser.add_argument
    option("--once", action="store_true", help="show one screen and stop")
    option("--interval", type=seconds, default=2.0, metavar="SECONDS", help="default: 2")
    option("--prometheus", type=Path, metavar="FILE", help="keep this text file up to date")
    option("--tensorboard", type=Path, metavar="DIR", help="write every step there as scalars")
    option("--wandb", metavar="RUN", help="send figures and findings to W&B's ENTITY/PROJECT/ID")
    option("--mlflow", metavar="RUN", help="send them to MLflow's run with this id")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    control = control_folder(arguments)
    with ExitStack() as undo:
        exports = [
            TrackerExport(undo.enter_context(closing(each)))
            for each in _trackers(arguments, control)
        ]
        statuses = _follow(arguments, control, exports)
    if arguments.json:
        slow = {run: evidence_of(ranks).straggler for run, ranks in by_run(statuses).items()}
        print_json({"processes": statuses, "stragglers": slow})
    else:
        print(_text(statuses, control))
    if not all(export.is_complete for export in exports):
        say("W&B's run is live, so it got only the report. For the curves, repeat this at its end.")
    return 0


def _trackers(arguments: argparse.Namespace, control: ControlFolder) -> Iterator[Tracker]:
    if arguments.mlflow is not None:
        yield MlflowRun(arguments.mlflow)
    if arguments.wandb is not None:
        yield WandbRun(arguments.wandb, control)


def _follow(
    arguments: argparse.Namespace, control: ControlFolder, exports: list[TrackerExport]
) -> list[Status]:
    """Gives the last statuses."""
    board = arguments.tensorboard and metrics.TensorBoard(control, arguments.tensorboard)
    has_exports = board or arguments.prometheus or exports
    once = arguments.once or arguments.json or not (has_exports or sys.stdout.isatty())
    analysed_at, errors = -math.inf, set[str]()
    with screen(live=not once and sys.stdout.isatty()) as show:
        while True:
            found = jobs.in_folder(control_folder(arguments))[0]
            statuses = [status for job in found for status in job.members]
            is_last = once or bool(statuses and all(s.state in _ENDED for s in statuses))
            if arguments.prometheus:
                rows = [jobs.row(job, analyses=False) for job in found]
                metrics.write_prometheus(statuses, rows, arguments.prometheus)
            if board:
                board.update(list(by_run(statuses)))
            if board and found and (is_last or time.monotonic() > analysed_at + _FINDINGS_EVERY_S):
                for job in found:
                    board.tell(job.lead.run, job.lead.step, job.analyse().findings)
                analysed_at = time.monotonic()
            for export, job in product(exports, found[-1:]):
                try:
                    export.update(job, is_last=is_last)
                except StepscopeError as error:
                    if is_last:
                        raise
                    if str(error) not in errors:
                        errors.add(str(error))
                        say(f"{error} It is tried again.")
            if is_last:
                return statuses
            show(partial(_text, statuses, control))
            time.sleep(arguments.interval)


def _text(statuses: list[Status], control: ControlFolder) -> str:
    return top_text(statuses, max(shutil.get_terminal_size().lines - _OTHER_LINES, 4), control)
