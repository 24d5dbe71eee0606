"""Many dump files to a folder of .npy files."""

import csv
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from numpy.lib.format import write_array_header_1_0

from stepscope.dump import sources
from stepscope.dump.header import open_dump, parse_target
from stepscope.dump.layouts import Values, values_of
from stepscope.dump.sources import MAPPING, DumpFile
from stepscope.errors import StepscopeError, describe
from stepscope.store.files import atomic_file, write_atomically
from stepscope.util.environment import unarmed
from stepscope.util.stderr import printable, say

# One dump file to its .npy files.


class ConvertedFile(NamedTuple):
    written: list[str]
    # By tensor, as in "input:0". The key is "" where the whole file failed.
    failures: dict[str, str]
    notes: list[str]


def convert_file(folder: Path, target: str, source: DumpFile) -> ConvertedFile:
    outcome = ConvertedFile([], {}, [])
    try:
        with open_dump(source.path) as dump:
            for values in values_of(dump, target):
                _save(values, folder, source.stem, outcome)
            if dump.unclaimed_bytes:
                outcome.notes.append(f"its last {dump.unclaimed_bytes} bytes belong to no tensor")
    except (OSError, StepscopeError) as error:
        outcome.failures[""] = describe(error)
    return outcome


def _save(values: Values, folder: Path, stem: str, outcome: ConvertedFile) -> None:
    tensor, arrangement = values.tensor, values.arrangement
    name = f"{stem}.{tensor.kind}.{tensor.number}.{arrangement.format}.npy"
    header = {"descr": values.type.saved.str, "fortran_order": False, "shape": arrangement.shape}
    try:
        with read_only_file(folder / name) as file:
            write_array_header_1_0(file, header)
            if not (values.is_plain_copy and _copy_in_kernel(values, file)):
                for block in values.blocks():
                    file.write(block.data)
    except (OSError, MemoryError, ValueError) as error:
        outcome.failures[tensor.label] = f"cannot write {name}: {describe(error)}"
        return
    outcome.written.append(name)
    if values.failure:
        outcome.failures[tensor.label] = f"{values.failure}; it is saved in its raw layout"
    if arrangement.note:
        outcome.notes.append(f"{tensor.label}: {arrangement.note}")


@contextmanager
def read_only_file(path: Path) -> Iterator[BinaryIO]:
    if sys.platform == "win32":  # It does not replace a read-only file.
        with suppress(FileNotFoundError):
            path.chmod(0o600)
    with atomic_file(path, replace=True) as file:
        os.chmod(file.name, 0o400)
        yield file


def _copy_in_kernel(values: Values, file: BinaryIO) -> bool:
    """Copies the values inside the kernel. Returns False where the system or file system cannot."""
    if sys.platform != "linux":
        return False
    file.flush()
    start, done, size = values.tensor.offset, 0, values.count * values.type.saved.itemsize
    while done < size:
        try:
            sent = os.sendfile(file.fileno(), values.descriptor, start + done, size - done)
        except OSError:
            if done:
                raise
            return False
        if not sent:
            raise ValueError("the dump shrank while it was read")
        done += sent
    return True


# One dump file to its .npy files, by the CANN toolkit's own converter.


SETTING = "ASCEND_TOOLKIT_PATH"
_STANDARD_PLACE = "/usr/local/Ascend"
_USUAL_FOLDERS = ("ascend-toolkit/latest/tools/operator_cmp/compare", "tools/operator_cmp/compare")
_RESULT = re.compile(r"\.(input|output)\.(\d+)\.(\w+)\.npy$")
_FAILURE = re.compile(r"Failed to (?:convert format|parse the data) (?:for|of) ((?:in|out)put:\d+)")


def _find_cann_converter() -> Path:
    root = Path(os.environ.get(SETTING, "").strip() or _STANDARD_PLACE).expanduser().absolute()
    for pattern in (*_USUAL_FOLDERS, "**"):
        for found in sorted(root.glob(f"{pattern}/msaccucmp.py*")):
            if found.suffix in (".py", ".pyc"):
                return found
    raise StepscopeError(
        f"there is no msaccucmp.py under {root}. Set {SETTING} to the CANN toolkit's folder, "
        "or use the native engine, which needs none."
    )


def _convert_with_cann(
    converter: Path, folder: Path, target: str, source: DumpFile
) -> ConvertedFile:
    outcome = ConvertedFile([], {}, [])
    wanted = [] if target == "raw" else ["-f", "NCHW" if target == "auto" else target]
    try:
        with tempfile.TemporaryDirectory(prefix=".cann-", dir=folder) as scratch:
            arguments = ["convert", "-d", source.path, "-out", scratch, "-t", "msnpy", *wanted]
            done = subprocess.run(
                [sys.executable, converter, *map(str, arguments)],
                env=unarmed(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
            layouts = _collect(Path(scratch), folder, source.stem, outcome)
    except OSError as error:
        outcome.failures[""] = describe(error)
        return outcome
    said = done.stdout.decode(errors="replace").strip()
    labels = _FAILURE.findall(said)
    # It counts it a failure that an ND tensor cannot become NCHW.
    outcome.failures.update(
        (label, "msaccucmp could not convert it") for label in labels if layouts.get(label) != "ND"
    )
    if done.returncode and not labels:
        errors = [line for line in said.splitlines() if "ERROR" in line] or said.splitlines()[-1:]
        outcome.failures[""] = (
            f"msaccucmp ended with code {done.returncode}. {' '.join(errors[:1])}"
        )
    return outcome


def _collect(scratch: Path, folder: Path, stem: str, outcome: ConvertedFile) -> dict[str, str]:
    """Gives its files our names. Returns the layout of each tensor."""
    true_names, layouts = {}, {}
    with suppress(FileNotFoundError), open(scratch / MAPPING, errors="replace") as mapping:
        true_names = {row[0]: row[-1] for row in csv.reader(mapping) if row}
    for path in sorted(scratch.glob("*.npy")):
        if match := _RESULT.search(true_names.get(path.name, path.name)):
            with open(path, "rb") as theirs, read_only_file(folder / (stem + match[0])) as ours:
                shutil.copyfileobj(theirs, ours)
            outcome.written.append(stem + match[0])
            layouts[f"{match[1]}:{match[2]}"] = match[3]
    return layouts


FAILED_LIST = "convert_failed_file_list.txt"
ENGINES = ("native", "cann")
_MOST_SAID = 20
_KILLED = ConvertedFile([], {"": "its process was killed, perhaps for memory"}, [])
PathName = str | os.PathLike[str]


@dataclass
class Conversion:
    files: int = 0
    written: list[str] = field(default_factory=list)
    # By dump file and then by tensor, as in "input:0", or "" for the whole file: the reason.
    failed: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class AsyncDumpConverter:
    """Converts the dumps of Ascend's asynchronous dump mode. `file_list` may name folders too."""

    def __init__(
        self,
        file_list: PathName | Iterable[PathName],
        output_path: PathName,
        *,
        format: str = "auto",
        engine: str = "native",
        jobs: int | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"engine is {engine!r}, expected one of {', '.join(ENGINES)}")
        if jobs is not None and jobs < 1:
            raise ValueError(f"jobs is {jobs!r}, expected at least 1")
        given = [file_list] if isinstance(file_list, str | os.PathLike) else file_list
        self._paths = [Path(path).expanduser().absolute() for path in given]
        self._folder = Path(output_path).expanduser().absolute()
        self._target, self._engine, self._jobs = parse_target(format), engine, jobs

    def convert_files(
        self, on_progress: Callable[[float, str], None] = lambda share, name: None
    ) -> Conversion:
        """Converts the dumps.

        A bad file raises nothing: it is in the result, in the list, and on stderr.
        """
        work, jobs = partial(convert_file, self._folder, self._target), self._jobs
        if self._engine == "cann":
            work = partial(_convert_with_cann, _find_cann_converter(), self._folder, self._target)
            jobs = jobs or sources.default_jobs()
        result = Conversion()
        found = sources.find(self._paths, result.notes)
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / FAILED_LIST).unlink(missing_ok=True)
        try:
            for source, outcome in sources.map_files(work, found, jobs):
                written, failures, notes = outcome or _KILLED
                result.files += 1
                result.written += [os.path.join(self._folder, name) for name in written]
                result.notes += [f"{source.path}: {note}" for note in notes]
                if failures:
                    result.failed[str(source.path)] = dict(failures)
                on_progress(result.files / len(found), source.path.name)
        finally:
            self._tell(result)
        return result

    def _tell(self, result: Conversion) -> None:
        reasons = [
            ": ".join(filter(None, (path, tensor, why)))
            for path, failures in result.failed.items()
            for tensor, why in failures.items()
        ] + result.notes
        for reason in reasons[:_MOST_SAID]:
            say(reason)
        if len(reasons) > _MOST_SAID:
            say(f"... and {len(reasons) - _MOST_SAID} more")
        if result.failed:
            lines = (",".join([printable(p), *filter(None, f)]) for p, f in result.failed.items())
            write_atomically(self._folder / FAILED_LIST, "".join(f"{x}\n" for x in lines).encode())
