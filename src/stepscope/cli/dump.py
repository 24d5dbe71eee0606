"""`stepscope dump`: converts or inspects Ascend tensor dumps."""

import argparse
from dataclasses import asdict
from pathlib import Path

from stepscope.cli import locations
from stepscope.cli.common import add_json, positive_int, print_json
from stepscope.dump.converter import ENGINES, FAILED_LIST, AsyncDumpConverter
from stepscope.dump.header import TARGETS, parse_target
from stepscope.dump.inspection import DumpedTensor, DumpInspection, inspect
from stepscope.errors import StepscopeError
from stepscope.report.text import progress_bar, table
from stepscope.util.stderr import printable, say
from stepscope.util.wording import counted

_HEADER = ("", "shape", "type", "layout", "min", "max", "mean", "NaN", "Inf", "")


def inspection_text(inspection: DumpInspection) -> str:
    """Renders an inspection. The verdict comes last, where a long list leaves it on the screen."""
    parts = [
        f"{printable(operator.name)}\n"
        + table(_HEADER, list(map(_row, operator.tensors)), left=(0, 1, 2, 3, 9))
        for operator in inspection.operators
    ]
    return "\n\n".join([*parts, printable(_verdict(inspection))])


def _row(tensor: DumpedTensor) -> tuple[object, ...]:
    figures = ("-" if x is None else f"{x:.6g}" for x in (tensor.min, tensor.max, tensor.mean))
    remark = f"padding counts: {tensor.problem}" if tensor.problem else ""
    described = (f"  {tensor.tensor}", list(tensor.shape), tensor.type, tensor.layout)
    return (*described, *figures, tensor.nan, tensor.inf, remark)


def _verdict(inspection: DumpInspection) -> str:
    operator = inspection.first_non_finite
    if operator is None:
        return (
            f"Every output of the {counted(len(inspection.operators), 'operator')} read is finite."
        )
    output, inputs = operator.non_finite("output")[0], operator.non_finite("input")
    if inputs:
        cause = f"Its {inputs[0].tensor} was not finite either, so the cause may lie before it."
    elif any(tensor.tensor.startswith("input") for tensor in operator.tensors):
        cause = "Its inputs were finite."
    else:
        cause = "Its inputs were not dumped."
    counts = f"{output.nan} NaN and {output.inf} Inf"
    return f"First non-finite output: {operator.name}, {output.tensor}, with {counts}. {cause}"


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
        print(printable(line + (failed if result.failed else "")))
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
