"""CANN's `plog` files, and the lines of them that a run keeps when it stalls or fails."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

VERSION = 1
# A kind of `stacks.file_name`.
KEPT = "cann.json"
FILE_NAME = re.compile(r"plog-(\d+)_.*\.log$")
_LINE = re.compile(
    r"\[(?:ERROR|INFO|EVENT)\] ?\w+\((\d{1,9}),[^)]*\):"
    r"(\d{4}(?:-\d\d){3}:\d\d:\d\d)\.(\d{3})\.\d+ ?(.*)"
)
_MOST_LINES, _LONGEST_LINE = 2000, 1000


class CannLogLine(NamedTuple):
    pid: int
    # The log gives no time zone, so this takes the reader's.
    time: float
    text: str


@dataclass
class KeptLines:
    version: int
    lines: list[CannLogLine]


def folder_of(environ: Mapping[str, str]) -> str:
    if own := environ.get("ASCEND_PROCESS_LOG_PATH"):
        return own
    return os.path.join(environ.get("ASCEND_WORK_PATH") or os.path.expanduser("~/ascend"), "log")


def telling_lines(path: Path) -> Iterator[CannLogLine]:
    """Gives the first errors, and the lines in which the process joins a group."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in file if "[ERROR]" in line or "Entry-HcclCommInit" in line)
        for _, found in zip(
            range(_MOST_LINES), filter(None, map(_LINE.search, lines)), strict=False
        ):
            with suppress(ValueError, OverflowError):
                second = time.mktime(time.strptime(found[2], "%Y-%m-%d-%H:%M:%S"))
                yield CannLogLine(
                    int(found[1]), second + int(found[3]) / 1000, found[4][:_LONGEST_LINE]
                )
