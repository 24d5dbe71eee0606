import argparse
import re
import tempfile
from pathlib import Path

from stepscope.analysis import analyse
from stepscope.analysis.cut import cut, join
from stepscope.analysis.files import TraceFile
from stepscope.cli import locations
from stepscope.cli.common import add_json, print_json
from stepscope.cli.report import DEFAULT_JOBS
from stepscope.config.loader import from_data
from stepscope.control.perfetto import serve_once
from stepscope.errors import StepscopeError
from stepscope.report.text import progress_bar
from stepscope.util.stderr import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "trace",
        metavar="TRACE",
        type=locations.source,
        help="a trace, or a folder with one for each rank",
    )
    option("--step", type=int, required=True, metavar="N", help="as in ProfilerStep#N")
    option("--ranks", metavar="0,2-3", help="of a folder: only these ranks (default: all)")
    option(
        "-o",
        "--output",
        type=locations.target,
        metavar="FILE",
        help="default: stepN.NAME.json.gz, here",
    )
    option("--open", action="store_true", help="then open it in Perfetto, in your browser")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    trace, step = arguments.trace, arguments.step
    stem = re.sub(r"(\.json)?(\.gz)?$", "", trace.absolute().name)
    target = arguments.output or Path(f"step{step}.{stem}.json.gz")
    if arguments.open and not arguments.output:  # The same command must work twice.
        target = Path(tempfile.mkdtemp(prefix="stepscope-"), target)
    trace.stat()
    try:
        with progress_bar() as update:
            if trace.is_dir():
                events = join(_of_ranks(arguments), step, target, lambda share: update(share, ""))
            else:
                events = cut(trace, step, target, lambda share: update(share, trace.name))
    except StepscopeError as error:
        raise StepscopeError(f"cannot cut {trace}: {error}.") from None
    if arguments.json:
        print_json({"path": str(target), "events": events})
    else:
        print(printable(str(target)), flush=True)
    if arguments.open:
        serve_once(target, say)
    return 0


def _of_ranks(arguments: argparse.Namespace) -> list[TraceFile]:
    wanted = from_data({"rank_list": arguments.ranks or []}).rank_list
    traces = analyse(arguments.trace, processes=DEFAULT_JOBS).traces
    if not (chosen := [trace for trace in traces if not wanted or trace.rank in wanted]):
        raise StepscopeError("it has no trace of those ranks" if wanted else "it has no trace")
    return chosen
