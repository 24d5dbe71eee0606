"""Object stores, through fsspec. Nothing of it is imported until a URL is used."""

import atexit
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from stepscope.errors import StepscopeError
from stepscope.store.files import (
    AS_THE_UMASK,
    Access,
    atomic_file,
    hidden_sibling,
    local_root,
    make_folder,
    make_private,
    restrict,
    write_atomically,
)

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_STAGED, _COPIES, _LISTING = "uploads", "remote", ".listing"
_LONGEST_NAME, _SENT_AT_ONCE = 255, 64 << 20
# The local copies that this process has made, with their URLs.
_urls: dict[Path, str] = {}


class RemoteFile(NamedTuple):
    size: int
    time: float


def is_url(text: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(text)) is not None


def why_unusable(url: str) -> str | None:
    """Says why a URL cannot be used. A URL is stored and printed, so it must hold no secret."""
    if re.search(r"://[^/]*:[^/]*@|\?", url):
        return "a URL must have no password and no query. Give credentials in the environment"
    return "the URL is too long" if len(quote(url, safe="")) > _LONGEST_NAME else None


@contextmanager
def _opened(url: str, doing: str) -> Iterator[tuple[Any, str]]:
    # Every store has errors of its own kinds.
    if why := why_unusable(url):
        raise StepscopeError(why)
    try:
        fsspec = import_module("fsspec")
    except ImportError:
        raise StepscopeError("a URL needs fsspec: pip install fsspec s3fs") from None
    try:
        store, path = fsspec.core.url_to_fs(url)
        store.invalidate_cache()
        yield store, path.rstrip("/")
    except Exception as error:
        why = "there is nothing" if isinstance(error, FileNotFoundError) else str(error)[:300]
        raise StepscopeError(f"cannot {doing} {url}: {why or type(error).__name__}") from None


def upload(path: Path, url: str, access: Access = AS_THE_UMASK) -> None:
    """Uploads a file. `access` is for a `file://` URL. A bucket has rules of its own."""
    with _opened(url, "write") as (store, target):
        if "file" in store.protocol:
            make_folder(Path(target).parent, access)
            with atomic_file(Path(target), replace=True) as copy, open(path, "rb") as original:
                restrict(Path(copy.name), access)
                shutil.copyfileobj(original, copy)
        # A log may grow meanwhile, and a store is told the size first.
        elif path.stat().st_size < _SENT_AT_ONCE:
            store.pipe_file(target, path.read_bytes())
        else:
            store.put_file(str(path), target)


def remove(url: str) -> None:
    with _opened(url, "remove") as (store, path), suppress(FileNotFoundError):
        store.rm_file(path)


def listing(url: str) -> dict[str, RemoteFile]:
    """Lists the files by their paths below the URL.

    The path is empty if the URL is that of a file.
    """
    with _opened(url, "read") as (store, root):
        if not (found := store.find(root, detail=True)):
            raise FileNotFoundError
        below = {name[len(root) :].lstrip("/"): info for name, info in found.items()}
        return {
            name: RemoteFile(info["size"], _time(info))
            for name, info in below.items()
            if ".." not in name.split("/") and not name.endswith("/") and info["type"] == "file"
        }


def _time(info: dict[str, Any]) -> float:
    names = ("LastModified", "mtime", "last_modified", "created")
    moment: Any = next(filter(None, map(info.get, names)), 0)
    return float(moment.timestamp() if hasattr(moment, "timestamp") else moment)


def copy_of(url: str, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """Brings a local copy up to date, and gives its path. It keeps the last part of the name."""
    url, entries = url.rstrip("/"), listing(url)
    home = local_root() / _COPIES / hashlib.sha256(url.encode()).hexdigest()[:16]
    root, known = make_private(home, local_root()) / url.rpartition("/")[2], {}
    with suppress(OSError, ValueError):
        known = json.loads((home / _LISTING).read_bytes())
    for name in known.keys() - entries.keys():
        (root / name).unlink(missing_ok=True)
    known = {name: entry for name, entry in known.items() if name in entries}
    with _opened(url, "read") as (store, path):
        for name, entry in entries.items():
            if wanted(name) and (known.get(name) != list(entry) or not (root / name).exists()):
                _download(store, f"{path}/{name}".rstrip("/"), root / name, entry)
                known[name] = entry
    write_atomically(home / _LISTING, json.dumps(known).encode())
    _urls[root] = url
    return root


def outline_of(url: str) -> Path:
    """Copies as `copy_of` does, but only statuses and manifests have their content.

    The rest are sparse.
    """
    folder = tempfile.mkdtemp(prefix="stepscope-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    root, entries = Path(folder, url.rstrip("/").rpartition("/")[2]), listing(url)
    with _opened(url, "read") as (store, path):
        for name, entry in entries.items():
            if re.search(r"(^|/)status/|\.manifest$", name):
                _download(store, f"{path}/{name}", root / name, entry)
            else:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                with open(root / name, "wb") as file:
                    file.truncate(entry.size)
                os.utime(root / name, (entry.time, entry.time))
    _urls[root] = url.rstrip("/")
    return root


def _download(store: Any, source: str, target: Path, entry: RemoteFile) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # It has been removed since it was listed.
        store.get_file(source, str(part := hidden_sibling(target)))
        os.utime(part, (entry.time, entry.time))
        os.replace(part, target)


def shown(path: str | os.PathLike[str]) -> str:
    """Gives the URL of what lies in a local copy, and any other path as it is."""
    for root, url in _urls.items():
        if Path(path).is_relative_to(root):
            return f"{url}/{Path(path).relative_to(root)}".removesuffix("/.")
    return os.fspath(path)


def staging_folder(url: str) -> Path:
    """Returns the local folder for a URL.

    A job writes its captures there, and its monitor uploads them.
    """
    return local_root() / _STAGED / quote(url.rstrip("/"), safe="")


def destination(path: str) -> str | None:
    """Gives the URL for a path in a staging folder."""
    folder, _, rest = path.partition(f"{local_root() / _STAGED}/")[2].partition("/")
    return f"{unquote(folder)}/{rest}" if rest else None
