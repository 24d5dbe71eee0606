"""Paths on the command line, which may be URLs of an object store, or bundles."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from stepscope.errors import StepscopeError
from stepscope.store import bundle, remote
from stepscope.store.capture import CAPTURE_NAME

_outputs: dict[Path, tuple[str, "tempfile.TemporaryDirectory[str]"]] = {}
_bundles: dict[Path, str] = {}


def source(text: str) -> Path:
    path = remote.copy_of(text) if remote.is_url(text) else Path(os.path.expanduser(text))
    if bundle.is_one(path):
        _bundles[path := bundle.unpack(path)] = text
    return path


def without_captures(text: str) -> Path:
    """Resolves a path for a command that reads only control folders."""
    if remote.is_url(text):
        return remote.copy_of(text, lambda name: not CAPTURE_NAME.search(name))
    return source(text)


def each_root(texts: list[str], on_failure: Callable[[str, str], None]) -> list[Path]:
    found = []
    for text in texts:
        try:
            found.append(without_captures(text))
        except StepscopeError as error:
            on_failure(text, str(error))
    return found


def target(text: str) -> Path:
    """Returns the local path for an output.

    For a URL, the command writes to this path, and `deliver` sends that on.
    """
    if not remote.is_url(text):
        return Path(text)
    folder = tempfile.TemporaryDirectory(prefix="stepscope-")
    _outputs[path := Path(folder.name, text.rstrip("/").rpartition("/")[2])] = text, folder
    return path


def deliver() -> None:
    for root, (url, _) in _outputs.items():
        for path in filter(Path.is_file, [root, *root.rglob("*")]):
            remote.upload(path, f"{url.rstrip('/')}/{path.relative_to(root)}".removesuffix("/."))


def shown(path: Path) -> str:
    """Returns a path as the user has given it."""
    return _outputs[path][0] if path in _outputs else _bundles.get(path) or remote.shown(path)
