import argparse
from dataclasses import asdict
from pathlib import Path

from stepscope.base.stderr import printable, say
from stepscope.base.units import counted
from stepscope.cli import locations
from stepscope.cli.common import add_json, positive_int, print_json
from stepscope.dump.converter import ENGINES, FAILED_LIST, AsyncDumpConverter
from stepscope.dump.formats import TARGETS, parse_target
from stepscope.dump.inspection import inspect
from stepscope.errors import StepscopeError
from stepscope.report.dump_view import inspection_text
from stepscope.report.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    converting = actions.add_parser("convert", help="write each tensor as a .npy file")
    inspecting = actions.add_parser("inspect", help="summarise each tensor; find the first NaN")
    for action in (converting, inspecting):
        action.add_argument("paths", metavar="FILES_OR_DIR", nargs="+", type=locations.source)
        action.add_argument("--jobs", type=positive_int, metavar="N", help="processes to use")
        add_json(action)
    option = converting.add_argument
    option(
        "-o",
        "--output",
        metavar="OUT",
        type=locations.target,
        required=True,
        help="the folder to write",
    )
    option("--format", type=_target, choices=TARGETS, default="auto", help="the layout to write")
    option("--engine", choices=ENGINES, default="native", help="cann uses the toolkit's converter")


def _target(text: str) -> str:
    try:
        return parse_target(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    return _convert(arguments) if arguments.action == "convert" else _inspect(arguments)


def _nothing_in(paths: list[Path]) -> StepscopeError:
    return StepscopeError(f"there is no dump file in {', '.join(map(str, paths))}.")


def _convert(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("format", "engine", "jobs")}
    with progress_bar() as update:
        result = AsyncDumpConverter(arguments.paths, arguments.output, **options).convert_files(
            update
        )
    if not result.files:
        raise _nothing_in(arguments.paths)
    if arguments.json:
        print_json(asdict(result))
    else:
        line = f"Wrote {counted(len(result.written), 'tensor')} to {arguments.output}."
        failed = (
            f" {counted(len(result.failed), 'file')} failed, wholly or in part; see {FAILED_LIST}."
        )
        print(printable(line + failed * bool(result.failed)))
    return int(bool(result.failed))


def _inspect(arguments: argparse.Namespace) -> int:
    with progress_bar() as update:
        result = inspect(arguments.paths, arguments.jobs, update)
    if not result.operators and not result.problems:
        raise _nothing_in(arguments.paths)
    if arguments.json:
        first = result.first_non_finite
        print_json({"first_non_finite": first and first.name, **asdict(result)})
    elif result.operators:
        print(inspection_text(result), flush=True)
    for message in result.notes + result.problems:
        say(message)
    return int(bool(result.problems))
