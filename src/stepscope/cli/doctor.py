"""`stepscope doctor`: says why nothing is happening, and what is patched in a job."""

import argparse
import textwrap
from dataclasses import asdict
from itertools import groupby

from stepscope.cli.common import add_folder, add_json, named_folder, print_json
from stepscope.control.doctor import diagnose
from stepscope.job.patch_table import PATCHES
from stepscope.util.stderr import printable

_WIDTH = 94


def patches_text() -> str:
    """Returns the table of what stepscope replaces in a job."""
    lines = ["What stepscope patches in an armed job, of the modules that it imports:"]
    for when, rows in groupby(PATCHES, lambda row: row.when):
        lines.append(f"  {when.capitalize()}")
        for row in rows:
            lines.append(f"    It {row.why}:")
            lines += [f"      {line}" for line in textwrap.wrap(", ".join(row.names), _WIDTH)]
    return "\n".join(lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    checks = diagnose(named_folder(arguments))
    if arguments.json:
        print_json(
            {
                "checks": [asdict(check) for check in checks],
                "patches": [row._asdict() for row in PATCHES],
            }
        )
    else:
        for check in checks:
            print(printable(f"{check.verdict:8}{check.subject}: {check.message}"))
        print(f"\n{patches_text()}")
    return int(any(check.verdict == "problem" for check in checks))
