import argparse

from stepscope.cli import locations
from stepscope.cli.common import add_json, print_json
from stepscope.cli.report import DEFAULT_JOBS, read
from stepscope.control.bundle import pack
from stepscope.util.stderr import printable
from stepscope.util.wording import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("path", metavar="PATH", type=locations.source, help="anything that report takes")
    option("-o", "--output", type=locations.target, required=True, metavar="FILE.zip")
    option("--traces", action="store_true", help="include the traces, which may be large")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    target = arguments.output
    if target.suffix.lower() != ".zip":
        arguments.usage_error("the name after -o must end with .zip")
    count = pack(
        arguments.path, target, lambda path: read(path, DEFAULT_JOBS), traces=arguments.traces
    )
    written, name = target.stat().st_size, locations.shown(target)
    if arguments.json:
        print_json({"path": name, "files": count, "bytes": written})
    else:
        print(printable(f"{name} has {count} files, in {size(written)}."))
    return 0
