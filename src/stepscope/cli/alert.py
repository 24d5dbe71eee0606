import argparse
import os
import time
from collections.abc import Callable
from functools import cache, partial
from math import inf

from stepscope.cli import locations
from stepscope.cli.common import add_roots, seconds
from stepscope.fleet import jobs
from stepscope.fleet.incidents import TOO_OLD_S, IncidentWatcher, plain_finding
from stepscope.fleet.receivers import Command, Receiver, Webhook, message_about
from stepscope.report.jobs import Job
from stepscope.util.environment import ALERT_URL, why_not_a_web_address
from stepscope.util.guard import guarded
from stepscope.util.stderr import printable, say
from stepscope.util.wording import clock

# The trends take an analysis of every job, which gets at most this share of the time.
_TRENDS_EVERY_S, _MOST_FOR_TRENDS = 10.0, 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_roots(parser, needed=False)
    option = parser.add_argument
    option("--url", help=f"post each incident there (default: ${ALERT_URL})")
    option("--exec", metavar="COMMAND", help="run this for each, with its JSON on standard input")
    option("--test", action="store_true", help="send a sample, and stop")
    option("--interval", type=seconds, default=2.0, metavar="SECONDS", help="default: 2")


def run(arguments: argparse.Namespace) -> int:
    receivers = _receivers(arguments)
    if arguments.test:
        finding = plain_finding("test", "This is a test of stepscope's alerts", "Nothing is wrong.")
        for receiver in receivers:
            receiver.send(message_about(Job("test", "", "training"), finding, "test"), lambda: None)
        print("The sample was delivered.")
        return 0
    if not arguments.roots:
        arguments.usage_error("name the folders to watch")
    watcher = IncidentWatcher(
        receivers, lambda text: print(printable(f"{clock(time.time())} {text}"), flush=True), inf
    )
    say_once, next_trends = cache(say), dict[str, float]()
    while True:
        found, unreadable = jobs.find(
            locations.each_root(arguments.roots, lambda _, why: say_once(why)),
            since=time.time() - TOO_OLD_S,
        )
        for row in unreadable:
            say_once(f"cannot read {row.path}: {row.problem}")
        until = time.monotonic() + _MOST_FOR_TRENDS * arguments.interval
        # Those that have failed come first, in the order of their launches.
        for job in sorted(found, key=lambda j: 0 if j.failing else next_trends.get(j.lead.run, 1)):
            is_due = job.is_alive and next_trends.get(job.lead.run, 0) < time.monotonic() < until
            if is_due:
                next_trends[job.lead.run] = time.monotonic() + _TRENDS_EVERY_S
            with guarded(partial(_cannot_judge, say_once, job)):
                watcher.look(job, at_trends=is_due)
        for job in {job.control.path: job for job in found}.values():
            with guarded(partial(_cannot_judge, say_once, job)):
                watcher.deliver(job.control)
        time.sleep(arguments.interval)


def _cannot_judge(tell: Callable[[str], object], job: jobs.FoundJob, why: str) -> None:
    tell(f"cannot judge the job in {locations.shown(job.control.path)}: {why}")


def _receivers(arguments: argparse.Namespace) -> list[Receiver]:
    url = arguments.url or os.environ.get(ALERT_URL, "").strip()
    if not url and not arguments.exec:
        arguments.usage_error(f"give --url or --exec, or set {ALERT_URL}")
    if url and (why := why_not_a_web_address(url)):
        arguments.usage_error(f"the address {why}")
    receivers: list[Receiver] = [Webhook(url)] if url else []
    return [*receivers, Command(arguments.exec)] if arguments.exec else receivers
