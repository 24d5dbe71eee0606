"""Folders that torch_npu accepts. Until 2.7.1 it refuses many that the system allows."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PLAIN = re.compile(r"[-./_~\s0-9a-zA-Z]+")


def is_plain(path: Path) -> bool:
    return _PLAIN.fullmatch(os.path.realpath(path)) is not None


def is_ours_alone(result: Path) -> bool:
    states = [Path(folder).stat() for folder, _, _ in os.walk(result)]
    return all(s.st_uid in (0, os.getuid()) and not s.st_mode & 0o022 for s in states)


def plain_folder(beside: Path) -> Path:
    """A new private one, there if torch_npu takes that path."""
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
