"""Our private folder on this host's own disk."""

import os
import stat
from pathlib import Path

from stepscope.errors import StepscopeError


def local_root() -> Path:
    parent = os.environ.get("STEPSCOPE_LOCAL_DIR") or os.environ.get("TMPDIR") or "/tmp"
    return Path(os.path.abspath(parent), f"stepscope-{os.getuid()}")


def daemon_folder() -> Path:
    """The control folder of this host's jobs in daemon mode."""
    return local_root() / "daemon"


def make_private(folder: Path, root: Path) -> Path:
    """Create `folder` under `root`, whose name anyone could have guessed and taken."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    info = root.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o022:
        raise StepscopeError(f"{root} is not private to this user. Set STEPSCOPE_LOCAL_DIR.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
