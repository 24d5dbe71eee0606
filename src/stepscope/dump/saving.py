"""One dump file to its .npy files."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from numpy.lib.format import write_array_header_1_0

from stepscope.dump.header import open_dump
from stepscope.dump.sources import Source
from stepscope.dump.values import Values, values_of
from stepscope.errors import StepscopeError, describe
from stepscope.store.files import atomic_file


class Outcome(NamedTuple):
    written: list[str]
    # By tensor, as in "input:0". The key is "" where the whole file failed.
    failures: dict[str, str]
    notes: list[str]


def convert_file(folder: Path, target: str, source: Source) -> Outcome:
    outcome = Outcome([], {}, [])
    try:
        with open_dump(source.path) as dump:
            for values in values_of(dump, target):
                _save(values, folder, source.stem, outcome)
            if dump.unclaimed_bytes:
                outcome.notes.append(f"its last {dump.unclaimed_bytes} bytes belong to no tensor")
    except (OSError, StepscopeError) as error:
        outcome.failures[""] = describe(error)
    return outcome


def _save(values: Values, folder: Path, stem: str, outcome: Outcome) -> None:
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
    """False where the system or the file system cannot."""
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
