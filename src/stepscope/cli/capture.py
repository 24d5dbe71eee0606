import argparse
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from stepscope.analysis import Report
from stepscope.analysis.read.sources import Sources, with_samples_apart
from stepscope.analysis.report import analyse_found
from stepscope.cli.common import (
    add_folder,
    add_json,
    future_control_folder,
    positive_int,
    print_json,
    seconds,
)
from stepscope.cli.report import DEFAULT_JOBS, add_views, check_views, of_a_glimpse, read, text_of
from stepscope.config.loader import from_data
from stepscope.control import start_up
from stepscope.control.capture import CaptureResult, ask, wait_for_answer, wait_for_folder, withdraw
from stepscope.errors import ConfigError, StepscopeError
from stepscope.report.text import left_out, progress_bar
from stepscope.store import remote
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder
from stepscope.util.stderr import printable, say
from stepscope.util.wording import counted

# A younger job was launched along with the command, which is then meant for its first steps.
_STARTS_WITHIN_S = 15.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    option = parser.add_argument
    length = parser.add_mutually_exclusive_group().add_argument
    length("--steps", type=positive_int, metavar="N", help="steps to record (default: 3)")
    length("--seconds", type=seconds, metavar="S", help="record for this long; needs no steps")
    option("--out", metavar="DIR", help="where this capture goes (default: the config's prof_dir)")
    option("--at", type=positive_int, metavar="STEP", help="the first step (default: the next)")
    option("--ranks", metavar="0,2-3", help="the ranks to capture (default: all)")
    option("--role", metavar="NAME", help="only the processes with this role (default: all)")
    option("--stack", action="store_true", help="record Python calls")
    option("--shapes", action="store_true", help="record input shapes")
    option("--memory", action="store_true", help="record tensor allocations")
    option("--cprofile", action="store_true", help="also save a cProfile of the steps")
    option("--light", action="store_true", help="record phases and kernels, but no CPU operators")
    option("--numerics", action="store_true", help="look at values, not time: NaN, sizes, updates")
    option("--save-tensors", action="store_true", help="as --numerics, and save bad inputs as .npy")
    option("--timeout", type=seconds, metavar="SECONDS", help="stop waiting after this long")
    option("--no-report", action="store_true", help="print the trace paths, but no summary")
    add_views(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    check_views(arguments)
    window = {
        "start_step": arguments.at or -1,
        "active": arguments.steps or 3,
        "is_rank": arguments.ranks is not None,
        "rank_list": arguments.ranks or [],
        "with_stack": arguments.stack,
        "record_shapes": arguments.shapes,
        "profile_memory": arguments.memory,
        "cprofile": arguments.cprofile,
        "detail": "light" if arguments.light else "full",
    }
    if arguments.seconds:
        window["seconds"] = arguments.seconds
    if arguments.numerics or arguments.save_tensors:
        window |= {"numerics": True, "save_tensors": arguments.save_tensors}
    if arguments.role is not None:
        window["role"] = arguments.role
    if arguments.out:
        out = arguments.out
        window["out"] = out if remote.is_url(out) else os.path.abspath(os.path.expanduser(out))
    try:
        window = from_data(window).given
    except ConfigError as error:
        arguments.usage_error(str(error))
    flags = [f"--{name}" for name in ("stack", "shapes", "memory") if getattr(arguments, name)]
    if arguments.light and flags:
        say(f"--light records no operators, so it ignores {' and '.join(flags)}")
        window |= dict.fromkeys(("with_stack", "record_shapes", "profile_memory"), False)
    control = future_control_folder(arguments)
    if control.path != daemon_folder():
        wait_for_folder(control, arguments.timeout, say)
    is_for_now = not (arguments.at or arguments.seconds or arguments.role or arguments.json)
    if is_for_now and start_up.age_s(control) > _STARTS_WITHIN_S:
        with suppress(StepscopeError):  # A job that cannot be read from outside is waited for.
            print(text_of(_of_the_start_up(control), arguments), flush=True)
            if arguments.timeout is None and start_up.age_s(control):
                say("there is no trace, since the job has taken no step. To wait, add --timeout")
                return 1
    answer = capture(control, window, arguments.timeout)
    # A brief must be all that is printed, and a screen has no room for the paths of many ranks.
    has_a_report = not (arguments.json or arguments.no_report)
    most_paths = None if not has_a_report or arguments.full else 0 if arguments.markdown else 4
    show(answer, as_json=arguments.json, most_paths=most_paths)
    if has_a_report:
        show_summary(answer, arguments)
    return exit_code(answer)


def _of_the_start_up(control: ControlFolder) -> Report:
    found = start_up.glimpse(control)
    return of_a_glimpse(control.path, found) if found else read(control.path, 1)


def capture(
    control: ControlFolder, window: dict[str, object], timeout: float | None
) -> CaptureResult:
    request = ask(control, window, say)
    try:
        with progress_bar() as update:
            return wait_for_answer(control, request, from_data(window), timeout, update, say)
    finally:
        withdraw(control, request)


def show(answer: CaptureResult, *, as_json: bool, most_paths: int | None = None) -> None:
    if as_json:
        print_json(asdict(answer))
    else:
        for trace in answer.traces[:most_paths]:
            print(printable(trace))
        for line in (
            left_out(len(answer.traces), most_paths, "more beside them") if most_paths else ()
        ):
            print(line)
        for path in answer.cprofiles:
            say(f"the cProfile is {path}, and its top lines are in {path}.txt")
        for message in (*answer.warnings, *answer.problems):
            say(message)


def show_summary(answer: CaptureResult, arguments: argparse.Namespace) -> Report | None:
    """Prints the report on a capture.

    Of several roles it takes the first, whose report follows its waits to the others.
    """
    saved = next(iter(answer.roles.values()), answer.traces)
    folders = {os.path.dirname(trace) for trace in saved if remote.is_url(trace)}
    copies = {folder: remote.copy_of(folder) for folder in folders}
    paths = (Path(copies.get(folder, folder), name) for folder, name in map(os.path.split, saved))
    traces = [trace for trace in paths if trace.exists()]
    if len(traces) < len(saved):
        say(f"{counted(len(saved) - len(traces), 'trace')} on other hosts could not be summarised")
    if not traces:
        return None
    try:
        with progress_bar() as update:
            report = analyse_found(
                with_samples_apart(Sources(traces[0].parent, traces)), DEFAULT_JOBS, update
            )
    except StepscopeError as error:
        say(f"no summary: {error}")
        return None
    if not getattr(arguments, "markdown", False):
        print()
    print(text_of(report, arguments), flush=True)
    return report


def exit_code(answer: CaptureResult) -> int:
    return 0 if answer.traces and not answer.problems else 1
