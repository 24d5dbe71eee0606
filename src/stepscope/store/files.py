"""File operations that never hang on a FIFO and never leave half a file under its final name."""

import errno
import hashlib
import json
import os
import stat
from binascii import b2a_base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from stepscope.errors import StepscopeError

T = TypeVar("T")
_MAX_DOCUMENT_BYTES = 64 << 20
NO_WAIT = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class FileSnapshot(NamedTuple):
    """A file at one moment. Two snapshots differ whenever someone saved it in between."""

    inode: int
    mtime_ns: int
    content: bytes

    @property
    def id(self) -> str:
        """Names this saving of the file, alike on every host that shares it."""
        return hashlib.sha256(b"%d:" % self.mtime_ns + self.content).hexdigest()[:12]


def read_snapshot(path: str | os.PathLike[str], limit: int) -> FileSnapshot:
    """Reads at most `limit` + 1 bytes. NFS checks its cache on open, but not on stat."""
    descriptor = os.open(path, os.O_RDONLY | NO_WAIT)
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
        content = os.read(descriptor, min(info.st_size, limit + 1))
    finally:
        os.close(descriptor)
    return FileSnapshot(info.st_ino, info.st_mtime_ns, content)


def hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{os.urandom(6).hex()}.part")


def publish(temporary: Path, path: Path) -> None:
    """Gives a whole file its final name, unless that name is taken."""
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise FileExistsError(errno.EEXIST, "File exists", str(path)) from None
    except OSError:
        # Object stores behind FUSE have no hard links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "File exists", str(path)) from None
        os.rename(temporary, path)


@contextmanager
def atomic_file(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    temporary = hidden_sibling(path)
    try:
        with open(temporary, "xb") as file:
            yield file
        (os.replace if replace else publish)(temporary, path)
    except OSError as error:
        # A failed write names no file, and the user has never heard of the temporary one.
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def write_atomically(path: Path, content: bytes, *, replace: bool = True) -> None:
    with atomic_file(path, replace=replace) as file:
        file.write(content)


def append(path: Path, content: bytes) -> int:
    """Returns the file's new size."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | NO_WAIT | getattr(os, "O_NOFOLLOW", 0)
    descriptor = os.open(path, flags, 0o666)
    try:
        if os.write(descriptor, content) < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return os.fstat(descriptor).st_size
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def encode_document(document: Any, *, indent: int | None = None, compact: bool = False) -> bytes:
    # msgspec's own encoder refuses a path that is not Unicode.
    separators = (",", ":") if compact else None
    return json.dumps(document, indent=indent, separators=separators, default=_plain).encode()


def encode_as_unicode(document: Any) -> bytes:
    """Encodes a document for readers that take only strict JSON.

    A file's name need not be Unicode.
    """
    import msgspec

    text = json.dumps(msgspec.to_builtins(document), ensure_ascii=False)
    return msgspec.json.encode(json.loads(text.encode(errors="replace")))


def _plain(record: Any) -> Any:
    # The records that the job writes are dataclasses, since it must not load msgspec.
    if hasattr(record, "__dataclass_fields__"):
        return vars(record)
    if isinstance(record, bytes):
        return b2a_base64(record, newline=False).decode()
    import msgspec

    return msgspec.to_builtins(record)


def read_document(path: Path, newest_version: int, kind: type[T]) -> T:
    """Reads one of our versioned JSON files. The job reads none."""
    import msgspec

    try:
        document = json.loads(read_snapshot(path, _MAX_DOCUMENT_BYTES).content)
        too_new = document["version"] > newest_version
    except (ValueError, KeyError, TypeError, RecursionError):
        raise StepscopeError(f"{path} is damaged, or is not a file of stepscope's.") from None
    if too_new:
        raise StepscopeError(f"{path} has format version {document['version']}. Upgrade stepscope.")
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise StepscopeError(f"{path} is damaged ({error}).") from None


def size_of(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


# Gives what we create outside the control folder the permissions that that folder has.


class Access(NamedTuple):
    mode: int
    group: int = -1


PRIVATE, AS_THE_UMASK = Access(0o700), Access(0o777)


def access_to(folder: Path) -> Access:
    """Reads who may open a folder. A folder is no more open than the way to it."""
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
    """Makes a folder with its parents. Those that exist keep their permissions."""
    if not folder.parent.exists():
        make_folder(folder.parent, access)
    if not folder.is_dir():
        folder.mkdir(access.mode, exist_ok=True)
        restrict(folder, access)


def restrict(path: Path, access: Access) -> None:
    """Takes away the permissions that `access` lacks. Some file systems have no permissions."""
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


# Our private folder on this host's own disk.


def local_root() -> Path:
    parent = os.environ.get("STEPSCOPE_LOCAL_DIR") or os.environ.get("TMPDIR") or "/tmp"
    return Path(os.path.abspath(parent), f"stepscope-{os.getuid()}")


def daemon_folder() -> Path:
    """Returns the control folder of this host's jobs in daemon mode."""
    return local_root() / "daemon"


def make_private(folder: Path, root: Path) -> Path:
    """Creates `folder` under `root`, whose name anyone could have guessed and taken."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    info = root.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o022:
        raise StepscopeError(f"{root} is not private to this user. Set STEPSCOPE_LOCAL_DIR.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
