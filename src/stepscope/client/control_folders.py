"""Finds the control folders below a folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepscope.errors import describe
from stepscope.store import capture
from stepscope.store.control import CONFIG_NAME, OUR_FOLDERS

DEEPEST = 6


def control_folders(root: Path, unreadable: list[tuple[Path, str]]) -> Iterator[Path]:
    """Links are followed only at the top, and captures are not entered."""

    def note(error: OSError) -> None:
        unreadable.append((Path(error.filename), error.strerror or describe(error)))

    for where, folders, files in os.walk(root, onerror=note):
        is_ours = CONFIG_NAME in files or ("status" in folders and not _is_foreign(where))
        yield from [Path(where)] * is_ours
        is_deep = where.count(os.sep) - str(root).count(os.sep) >= DEEPEST
        folders[:] = sorted(
            name
            for name in folders * (not is_deep)
            if not (name[0] == "." or capture.CAPTURE_NAME.fullmatch(name))
            and not (is_ours and name in OUR_FOLDERS)
        )


def _is_foreign(folder: str) -> bool:
    """Another program may have a folder that is called `status`."""
    with suppress(OSError):
        names = os.listdir(f"{folder}/status")
        return not any(name.rpartition("-")[2].partition(".")[0].isdecimal() for name in names)
    return False
