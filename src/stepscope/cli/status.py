"""`stepscope status`: shows what a job's processes are doing, and lists its captures."""

import argparse
import os
import shlex
from collections.abc import Sequence
from glob import escape
from pathlib import Path

from stepscope.classify.health import listed, read_statuses
from stepscope.cli import locations
from stepscope.cli.common import add_folder, add_json, control_folder, print_json
from stepscope.report.status import status_text
from stepscope.store import remote
from stepscope.store.control import control_folders
from stepscope.store.status import Status
from stepscope.util.stderr import printable


def captures_of(statuses: Sequence[Status]) -> list[str]:
    """Returns the captures that a job has saved.

    The oldest first. A status keeps only its last outcomes, so their folders are searched.
    """
    named, places, uploaded = set(), set(), set()
    for status in statuses:
        for outcome in status.outcomes:
            if outcome.trace and remote.is_url(outcome.trace):
                uploaded.add(os.path.dirname(outcome.trace))
            elif outcome.trace and outcome.capture and not remote.destination(outcome.trace):
                trace = Path(outcome.trace)
                in_a_folder = trace.parent.name.startswith(outcome.capture)
                named.add(trace.parent if in_a_folder else trace)
                places |= {(trace.parent.parent, status.run)} if in_a_folder else set()
    beside = {path for place, run in places for path in place.glob(f"{escape(run)}-step*")}
    return sorted([*map(str, named | beside), *uploaded], key=os.path.basename)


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
