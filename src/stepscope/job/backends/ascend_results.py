"""Gives torch_npu a folder that it accepts, and has it parse a result in a child process."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.job.native.child_process import run_program
from stepscope.store import capture
from stepscope.store.files import local_root

# Folders that torch_npu accepts. Until 2.7.1 it refuses many that the system allows.


_PLAIN = re.compile(r"[-./_~\s0-9a-zA-Z]+")


def is_plain(path: Path) -> bool:
    return _PLAIN.fullmatch(os.path.realpath(path)) is not None


def is_ours_alone(result: Path) -> bool:
    states = [Path(folder).stat() for folder, _, _ in os.walk(result)]
    return all(s.st_uid in (0, os.getuid()) and not s.st_mode & 0o022 for s in states)


def plain_folder(beside: Path) -> Path:
    """Makes a new private folder, beside that path if torch_npu takes it."""
    return Path(tempfile.mkdtemp(prefix="stepscope-", dir=beside if is_plain(beside) else "/tmp"))


class OutputFolder:
    """torch_npu keeps one output folder for the process, which the job may have set.

    Ours takes its place only during our own calls.
    """

    def __init__(self) -> None:
        self._shared = vars(sys.modules["torch_npu.profiler.profiler"].ProfPathCreator())
        self._ours: dict[str, Any] = dict(self._shared)

    @contextmanager
    def as_ours(self) -> Iterator[None]:
        theirs = dict(self._shared)
        try:
            self._shared.update(self._ours)
            yield
        finally:
            self._ours = dict(self._shared)
            self._shared.update(theirs)


_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ERROR = re.compile(r"\[ERROR\] (?:\[\d+\] profiler\.py: )?(.+)")


def parse(result: Path) -> str | None:
    """Has torch_npu parse a result, in a child process.

    Returns why a part of it could not be parsed, and raises if none could.
    """
    if is_plain(result) and is_ours_alone(result):
        return _parse_in_place(result)
    folder = plain_folder(local_root())
    try:
        copy = shutil.copytree(result, folder / "result_ascend_pt")
        for inner, _, _ in os.walk(copy):
            os.chmod(inner, 0o750)
        lacks = _parse_in_place(copy)
        capture.copy_folder(copy / _OUTPUT, result / _OUTPUT, lambda: None)
        return lacks
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _parse_in_place(result: Path) -> str | None:
    # torch_npu prints or logs its errors and carries on, and writes `analyse.done` either way.
    errors = _ERROR.findall(run_program(__name__, result))
    if _has_events(result / _OUTPUT):
        return f"parsed only in part: {errors[0]}" if errors else None
    logs = (path.read_text(errors="replace") for path in sorted(result.glob("logs/*.log")))
    logged = [line for log in logs for line in re.findall(r"^\w*Error: .+", log, re.MULTILINE)]
    raise StepscopeError([*errors, *logged, "torch_npu wrote nothing"][0])


def _has_events(output: Path) -> bool:
    # The parser begins the timeline early, and closes its list only if all has gone well.
    with suppress(OSError), open(output / "trace_view.json", "rb") as timeline:
        timeline.seek(-2, os.SEEK_END)
        return b"]" in timeline.read()
    return any(output.glob("kernel_details.csv")) or any(output.glob("ascend_pytorch_prof*.db"))


def main(result: str) -> None:
    """Runs torch_npu's parser, as the program that `parse` starts."""
    from torch_npu.profiler.profiler import analyse

    analyse(result)
