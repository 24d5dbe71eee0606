import argparse
import re
from collections.abc import Callable, Mapping

from stepscope.cli import locations
from stepscope.cli.common import add_json, add_roots, print_json
from stepscope.fleet.cleaning import plan, remove
from stepscope.report.text import table
from stepscope.store import remote
from stepscope.util.wording import clock, size

_DAY_S = 86400
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": _DAY_S, "": _DAY_S, "w": 7 * _DAY_S}
_BYTES = {
    f"{prefix}{ending}": 1024**power
    for power, prefix in enumerate(("", "k", "m", "g", "t"))
    for ending in ("", "b", "ib")
    if prefix or ending == "b"
}
_DEFAULT_AGE_S = 30 * _DAY_S


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_roots(parser)
    option = parser.add_argument
    age, amount = _with_a_unit(_SECONDS, "12h or 7d"), _with_a_unit(_BYTES, "500M or 20G")
    option("--older-than", type=age, metavar="AGE", help="such as 12h or 7d (default: 30d)")
    option("--max-size", type=amount, metavar="SIZE", help="remove the oldest down to this: 20G")
    option("--yes", action="store_true", help="remove them, rather than only list them")
    add_json(parser)


def _with_a_unit(units: Mapping[str, int], examples: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
        if match is None or (match[2] not in units and (match[2] or float(match[1]))):
            raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as {examples}")
        return float(match[1]) * units.get(match[2], 0)

    return parse


def run(arguments: argparse.Namespace) -> int:
    age_s, most_bytes = arguments.older_than, arguments.max_size
    roots = [
        remote.outline_of(r) if remote.is_url(r) else locations.source(r) for r in arguments.roots
    ]
    for root in roots:
        root.stat()
    items = plan(
        roots, _DEFAULT_AGE_S if age_s is None and most_bytes is None else age_s, most_bytes
    )
    for item in items * arguments.yes:
        remove(item)
    total = sum(item.bytes for item in items)
    if arguments.json:
        keys = ("kind", "path", "name", "bytes", "time")
        listed = [{key: getattr(item, key) for key in keys} for item in items]
        print_json({"removed": arguments.yes, "bytes": total, "items": listed})
    elif not items:
        print("There is nothing to remove.")
    else:
        rows = [
            (each.kind, each.name, clock(each.time), size(each.bytes), each.path) for each in items
        ]
        print(table(("kind", "name", "last written", "size", "folder"), rows, left=(0, 1, 2, 4)))
        hint = f"That is {size(total)}. Nothing was removed; add --yes to remove it."
        print(f"Removed {size(total)}." if arguments.yes else hint)
    return 0
