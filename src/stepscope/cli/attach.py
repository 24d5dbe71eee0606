import argparse
import os
import time
from dataclasses import asdict
from pathlib import Path

from stepscope.attach import arming, sampling
from stepscope.cli.common import add_json, positive_int, print_json, seconds
from stepscope.cli.report import read
from stepscope.report.page import page
from stepscope.report.summary import summary
from stepscope.report.text import progress_bar
from stepscope.store.control import ControlFolder
from stepscope.store.files import write_atomically
from stepscope.util.stderr import printable, say

_SAMPLING_S, _LONGEST_S = 10.0, 3600.0
_ARMING_S = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("pid", metavar="PID", type=positive_int, help="the job's process, or its launcher")
    option("--seconds", type=seconds, metavar="S", help="how long to sample (default: 10)")
    option("--out", type=Path, metavar="DIR", help="for the samples (default: a new folder here)")
    option("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    option("--arm", metavar="DIR", help="arm the job with this control folder (Python 3.14+)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.seconds or 0) > _LONGEST_S:
        arguments.usage_error(f"--seconds takes at most {_LONGEST_S:.0f}")
    if arguments.arm is not None:
        return _arm(arguments)
    pid = arguments.pid
    folder = arguments.out or Path(f"{time.strftime('%Y%m%d-%H%M%S')}-attach-{pid}")
    with progress_bar() as update:
        sampling.sample(pid, arguments.seconds or _SAMPLING_S, folder, update)
    report = read(folder.absolute(), 1)
    if arguments.html:
        write_atomically(arguments.html, page(report))
    if arguments.json:
        print_json(report.to_dict())
    else:
        print(summary(report), flush=True)
    say(f"the samples are in {folder}, for stepscope report")
    return 0


def _arm(arguments: argparse.Namespace) -> int:
    if arguments.out or arguments.html or not arguments.arm.strip():
        arguments.usage_error("--arm takes a folder, and goes with neither --out nor --html")
    control = ControlFolder(os.path.expanduser(arguments.arm))
    found = arming.arm(arguments.pid, control, arguments.seconds or _ARMING_S)
    results = {each.result for each in found}
    done = bool(results & {"armed", "helper"}) and not results & {"pending", "failed"}
    if arguments.json:
        print_json({"processes": list(map(asdict, found))})
    for each in () if arguments.json else found:
        print(printable(f"process {each.pid}: {each.result}: {each.message}"), flush=True)
    if done:
        say(f"next: stepscope capture {arguments.arm}")
    return int(not done)
