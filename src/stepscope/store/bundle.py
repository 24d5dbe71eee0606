"""A bundle: one zip file with all that a report needs, for someone who has none of the folders."""

import atexit
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from msgspec import Struct

from stepscope.errors import StepscopeError
from stepscope.store.files import read_document
from stepscope.util.wording import size

VERSION = 1
MANIFEST, PAGE, CONTROL, CAPTURES = "bundle.manifest", "report.html", "control", "captures"
MOST_BYTES, MOST_FILES = 8 << 30, 100_000
# Text packs by a factor of some tens. A thousand is the most that the format allows.
_MOST_RATIO, _ANY_RATIO_UP_TO = 300, 64 << 20


class BundleManifest(Struct):
    version: int
    created: float
    # The folder of the bundle that its report is about.
    subject: str


def is_one(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpack(path: Path) -> Path:
    """Gives what it is about, in a folder of our own that is removed at exit."""
    try:
        with zipfile.ZipFile(path) as archive:
            if why := _why_refused(archive.infolist()):
                raise StepscopeError(f"{path} is refused: {why}.")
            folder = Path(tempfile.mkdtemp(prefix="stepscope-bundle-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise StepscopeError(f"{path} is damaged, or is no zip file ({error}).") from None
    subject = read_document(folder / MANIFEST, VERSION, BundleManifest).subject
    if _leaves(subject) or not (folder / subject).is_dir():
        raise StepscopeError(f"{path} is damaged: it lacks what it is about.")
    return folder / subject


def _why_refused(entries: list[zipfile.ZipInfo]) -> str | None:
    unpacked, packed = (sum(getattr(e, f"{n}_size") for e in entries) for n in ("file", "compress"))
    if len(entries) > MOST_FILES or unpacked > MOST_BYTES:
        return f"a bundle has at most {MOST_FILES:,} files and {size(MOST_BYTES)}, unpacked"
    if unpacked > max(_MOST_RATIO * packed, _ANY_RATIO_UP_TO):
        return f"it unpacks to {size(unpacked)}, more than {_MOST_RATIO} times its size"
    if any(_leaves(entry.filename) for entry in entries):
        return "it has a path that leads out of its folder"
    if MANIFEST not in {entry.filename for entry in entries}:
        return "stepscope bundle has not made it. Unpack it, and name the folder"
    return None


def _leaves(name: str) -> bool:
    return name.startswith("/") or ".." in PurePosixPath(name).parts


def root_of(folder: Path) -> Path | None:
    """Gives the unpacked bundle in which that control folder or capture lies, if it does."""
    return next(
        (each for each in folder.absolute().parents[:2] if (each / MANIFEST).exists()), None
    )
