"""What a dump file holds, and where. Every size is checked against the file's own."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepscope.dump import wire
from stepscope.dump.formats import format_name
from stepscope.errors import StepscopeError
from stepscope.store.files import NO_WAIT

MAX_HEADER_BYTES = 64 << 20
MAX_TENSORS = 20_000
_MOST_AXES = 32
_VERSION, _TIME, _OUTPUTS, _INPUTS, _BUFFERS, _OP_NAME, _WORKSPACES = 1, 2, 3, 4, 5, 6, 8
# Inline data, size, original shape and sub-format, which the two kinds number differently.
_FIELDS = {"input": (4, 5, 6, 7), "output": (5, 6, 7, 8)}


class Tensor(NamedTuple):
    kind: str
    number: int
    data_type: int
    format: str
    shape: tuple[int, ...]
    original_shape: tuple[int, ...]
    # Only some outputs tell.
    original_format: str | None
    groups: int
    offset: int
    size: int

    @property
    def label(self) -> str:
        return f"{self.kind}:{self.number}"


class Dump(NamedTuple):
    descriptor: int
    op_name: str
    time: int
    tensors: list[Tensor]
    unclaimed_bytes: int


@contextmanager
def open_dump(path: Path) -> Iterator[Dump]:
    descriptor = os.open(path, os.O_RDONLY | NO_WAIT)
    try:
        yield _read(descriptor)
    finally:
        os.close(descriptor)


def _read(descriptor: int) -> Dump:
    info = os.fstat(descriptor)
    if not stat.S_ISREG(info.st_mode):
        raise StepscopeError("it is not a regular file")
    length = int.from_bytes(os.read(descriptor, 8), "little")
    if not 0 < length <= info.st_size - 8:
        raise wire.damaged(f"it claims a header of {length} bytes, and has {info.st_size} in all")
    if length > MAX_HEADER_BYTES:
        raise StepscopeError(f"its header has {length} bytes; the limit is {MAX_HEADER_BYTES}")
    content = os.read(descriptor, length)
    reader = wire.Reader(content)
    header = reader.message(slice(0, len(content)))
    if (version := reader.text(header, _VERSION)) not in ("2.0", ""):
        raise StepscopeError(f"it has dump format {version[:20]!r}; only 2.0 can be read")
    inputs, outputs = wire.places(header, _INPUTS), wire.places(header, _OUTPUTS)
    if not (version or inputs or outputs):
        raise wire.damaged("its header names no version and no tensor")
    if len(inputs) + len(outputs) > MAX_TENSORS:
        raise StepscopeError(f"it lists more than {MAX_TENSORS} tensors, which is the limit")
    tensors, end = [], 8 + length
    for kind, places in (("input", inputs), ("output", outputs)):
        for number, place in enumerate(places):
            tensors.append(_tensor(reader, reader.message(place), kind, number, end))
            end += tensors[-1].size * (tensors[-1].offset == end)
    for place in (*wire.places(header, _BUFFERS), *wire.places(header, _WORKSPACES)):
        buffer = reader.message(place)
        end += 0 if _inline(buffer, 2) else wire.number(buffer, 3)
    if end > info.st_size:
        raise StepscopeError(
            f"it is cut short or damaged: its header needs {end} bytes, and it has {info.st_size}"
        )
    op_name, time = reader.text(header, _OP_NAME), wire.number(header, _TIME)
    return Dump(descriptor, op_name, time, tensors, info.st_size - end)


def _inline(message: wire.Message, field: int) -> slice | None:
    place = wire.place(message, field)
    return place if place is not None and place.stop > place.start else None


def _tensor(reader: wire.Reader, fields: wire.Message, kind: str, number: int, at: int) -> Tensor:
    data, size, original, sub_format = _FIELDS[kind]
    shape, original_shape = (
        reader.numbers(reader.message(wire.place(fields, field)), 1) for field in (3, original)
    )
    if max(len(shape), len(original_shape)) > _MOST_AXES:
        raise wire.damaged(f"{kind} {number} has more than {_MOST_AXES} axes")
    origin = reader.message(wire.place(fields, 4)) if kind == "output" else {}
    inline, packed_format = _inline(fields, data), wire.number(fields, 2)
    return Tensor(
        kind=kind,
        number=number,
        data_type=wire.number(fields, 1),
        # Exception dumps leave the group count in the format's second and third bytes.
        format=format_name(packed_format & 0xFF),
        shape=shape,
        original_shape=original_shape,
        original_format=format_name(wire.number(origin, 4)) if 4 in origin else None,
        groups=wire.number(fields, sub_format) or packed_format >> 8 & 0xFFFF or 1,
        offset=8 + inline.start if inline else at,
        size=inline.stop - inline.start if inline else wire.number(fields, size),
    )
