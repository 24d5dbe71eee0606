"""Gives what we create outside the control folder the permissions that that folder has."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Access(NamedTuple):
    mode: int
    group: int = -1


PRIVATE, AS_THE_UMASK = Access(0o700), Access(0o777)


def access_to(folder: Path) -> Access:
    """A folder is no more open than the way to it."""
    try:
        info = folder.stat()
        above = [parent.stat().st_mode for parent in folder.resolve().parents]
    except OSError:
        return PRIVATE
    mode = info.st_mode & 0o777 | 0o700
    if not all(each & stat.S_IXOTH for each in above):
        mode &= 0o770
    if not all(each & (stat.S_IXOTH | stat.S_IXGRP) for each in above):
        mode &= 0o700
    return Access(mode, info.st_gid)


def make_folder(folder: Path, access: Access) -> None:
    """With its parents. Those that exist keep their permissions."""
    if not folder.parent.exists():
        make_folder(folder.parent, access)
    if not folder.is_dir():
        folder.mkdir(access.mode, exist_ok=True)
        restrict(folder, access)


def restrict(path: Path, access: Access) -> None:
    """Some file systems have no permissions."""
    mode = access.mode
    with suppress(OSError):
        info = path.stat()
        if access.group not in (-1, info.st_gid) and mode >> 3 & 7 != mode & 7:
            try:
                os.chown(path, -1, access.group)
            except OSError:
                mode &= 0o707
        if info.st_mode & 0o777 & ~mode:
            path.chmod(stat.S_IMODE(info.st_mode) & (mode | 0o7000))
