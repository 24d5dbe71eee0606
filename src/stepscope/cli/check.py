import argparse
import os

from stepscope.analysis.acceptance import unknown_kinds
from stepscope.analysis.report import kinds
from stepscope.cli import locations
from stepscope.cli.common import add_json, print_json
from stepscope.config.loader import load
from stepscope.control.doctor import explain
from stepscope.errors import ConfigError
from stepscope.store.control import CONFIG_NAME
from stepscope.util.stderr import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a config file, or the folder that holds it")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    path = str(locations.without_captures(arguments.file))
    try:
        config = load(os.path.join(path, CONFIG_NAME) if os.path.isdir(path) else path)
        if unknown := unknown_kinds(config.accept, kinds()):
            raise ConfigError(" ".join(unknown))
    except ConfigError as error:
        if not arguments.json:
            raise
        print_json({"valid": False, "error": str(error)})
        return 1
    if arguments.json:
        values = {"version": 1} | config.values
        print_json({"valid": True, "config": values, "meaning": explain(config)})
    else:
        print("\n".join(map(printable, ["The config is valid.", *explain(config)])))
    return 0
