import argparse
import math
import sys
import time
from functools import partial

from stepscope.cli import locations
from stepscope.cli.common import add_json, add_roots, print_json, screen, seconds
from stepscope.fleet.jobs import survey
from stepscope.report import metrics
from stepscope.report.jobs import UNREADABLE, Job, jobs_page, jobs_text
from stepscope.store.files import write_atomically
from stepscope.util.wording import clock

_ANALYSES_FOR_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_roots(parser)
    option = parser.add_argument
    option("--all", action="store_true", help="analyse every job, however long that takes")
    option(
        "--check", action="store_true", help="exit with 1 if a job needs attention; implies --all"
    )
    option("--watch", action="store_true", help="keep the list and the files up to date")
    option("--interval", type=seconds, default=10.0, metavar="SECONDS", help="default: 10")
    option("--html", type=locations.target, metavar="FILE", help="also write a page")
    option(
        "--prometheus", type=locations.target, metavar="FILE", help="also write each job's health"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    is_live = arguments.watch and sys.stdout.isatty() and not arguments.json
    with screen(live=is_live) as show:
        while True:
            jobs = _look(arguments)
            show(partial(jobs_text, jobs))
            if arguments.json:
                print_json({"jobs": [job.to_dict() for job in jobs]})
            elif not is_live:
                print(jobs_text(jobs))
            if not arguments.watch:
                saw_nothing = {job.health for job in jobs} == {UNREADABLE}
                return int(
                    arguments.check and (saw_nothing or any(j.needs_attention for j in jobs))
                )
            sys.stdout.flush()
            locations.deliver()
            time.sleep(arguments.interval)


def _look(arguments: argparse.Namespace) -> list[Job]:
    is_thorough = arguments.all or arguments.check or arguments.watch or arguments.prometheus
    unreadable: list[Job] = []
    roots = locations.each_root(
        arguments.roots, lambda url, why: unreadable.append(Job(url, url, UNREADABLE, problem=why))
    )
    jobs = (
        survey(roots, math.inf if is_thorough else time.monotonic() + _ANALYSES_FOR_S) + unreadable
    )
    if arguments.html:
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(arguments.html, jobs_page(jobs, clock(time.time())))
    if arguments.prometheus:
        metrics.write_jobs(jobs, arguments.prometheus)
    return jobs
