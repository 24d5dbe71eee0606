"""What a dump file holds, and where. Every size is checked against the file's own."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepscope.errors import StepscopeError
from stepscope.store.files import NO_WAIT

# Just enough of protobuf's wire format to read a header.
#
# The protobuf package would do, but training images pin it to releases that exclude each other.


_MOST_NUMBERS = 1_000_000
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# Field number to its values: numbers, and the places of strings and messages.
Message = dict[int, list[int | slice]]


def damaged(why: str) -> StepscopeError:
    return StepscopeError(f"it is damaged, or is no dump of format 2.0: {why}")


class WireReader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._numbers_left = _MOST_NUMBERS

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        self._numbers_left -= 1
        if self._numbers_left < 0:
            raise damaged(f"its header holds more than {_MOST_NUMBERS} numbers")
        value = shift = 0
        while at < end and shift < 70:
            byte = self._content[at]
            value |= (byte & 127) << shift
            at, shift = at + 1, shift + 7
            if byte < 128:
                return value & (2**64 - 1), at
        raise damaged("a number in its header does not end")

    def message(self, place: slice | None) -> Message:
        fields: Message = {}
        at, end = (0, 0) if place is None else (place.start, place.stop)
        while at < end:
            key, at = self._varint(at, end)
            kind = key & 7
            if key < 8 or kind not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
                raise damaged("its header is not protobuf")
            if kind in (_FIXED64, _FIXED32):
                at += 8 if kind == _FIXED64 else 4
                continue
            value, at = self._varint(at, end)
            fields.setdefault(key >> 3, []).append(
                slice(at, at + value) if kind == _BYTES else value
            )
            if kind == _BYTES:
                at += value
        if at > end:
            raise damaged("a field is longer than its header")
        return fields

    def numbers(self, message: Message, field: int) -> tuple[int, ...]:
        """Reads a repeated field, packed or not."""
        found = []
        for value in message.get(field, ()):
            if isinstance(value, int):
                found.append(value)
                continue
            at = value.start
            while at < value.stop:
                number, at = self._varint(at, value.stop)
                found.append(number)
        return tuple(found)

    def text(self, message: Message, field: int) -> str:
        where = _byte_range(message, field)
        return "" if where is None else self._content[where][:4096].decode(errors="replace")


def _number_field(message: Message, field: int) -> int:
    value = message.get(field, (0,))[-1]
    if isinstance(value, slice):
        raise damaged("its header has bytes where a number belongs")
    return value


def _byte_ranges(message: Message, field: int) -> list[slice]:
    found = [value for value in message.get(field, ()) if isinstance(value, slice)]
    if len(found) < len(message.get(field, ())):
        raise damaged("its header has a number where bytes belong")
    return found


def _byte_range(message: Message, field: int) -> slice | None:
    return _byte_ranges(message, field)[-1] if field in message else None


# The names of the memory layouts, as CANN numbers them.


_NAMES = """
NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0
FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN
DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK
LOOKUP_LOOKUPS LOOKUP_KEYS LOOKUP_VALUE LOOKUP_OUTPUT LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ
FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM
FRACTAL_Z_G RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A NCL FRACTAL_Z_WINO C1HWC0
"""
_BY_NUMBER = dict(enumerate(_NAMES.split()))

ORDERS = {4: ("NCHW", "NHWC", "HWCN"), 5: ("NCDHW", "NDHWC", "DHWCN")}
TARGETS = ("auto", *ORDERS[4], *ORDERS[5], "ND", "raw")


def format_name(number: int) -> str:
    return _BY_NUMBER.get(number, f"FORMAT_{number}")


def parse_target(text: str) -> str:
    for target in TARGETS:
        if target.lower() == str(text).strip().lower():
            return target
    raise ValueError(f"format is {text!r}, expected one of {', '.join(TARGETS)}")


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
        raise damaged(f"it claims a header of {length} bytes, and has {info.st_size} in all")
    if length > MAX_HEADER_BYTES:
        raise StepscopeError(f"its header has {length} bytes; the limit is {MAX_HEADER_BYTES}")
    content = os.read(descriptor, length)
    reader = WireReader(content)
    header = reader.message(slice(0, len(content)))
    if (version := reader.text(header, _VERSION)) not in ("2.0", ""):
        raise StepscopeError(f"it has dump format {version[:20]!r}; only 2.0 can be read")
    inputs, outputs = _byte_ranges(header, _INPUTS), _byte_ranges(header, _OUTPUTS)
    if not (version or inputs or outputs):
        raise damaged("its header names no version and no tensor")
    if len(inputs) + len(outputs) > MAX_TENSORS:
        raise StepscopeError(f"it lists more than {MAX_TENSORS} tensors, which is the limit")
    tensors, end = [], 8 + length
    for kind, places in (("input", inputs), ("output", outputs)):
        for number, place in enumerate(places):
            tensors.append(_tensor(reader, reader.message(place), kind, number, end))
            if tensors[-1].offset == end:
                end += tensors[-1].size
    for place in (*_byte_ranges(header, _BUFFERS), *_byte_ranges(header, _WORKSPACES)):
        buffer = reader.message(place)
        end += 0 if _inline(buffer, 2) else _number_field(buffer, 3)
    if end > info.st_size:
        raise StepscopeError(
            f"it is cut short or damaged: its header needs {end} bytes, and it has {info.st_size}"
        )
    op_name, time = reader.text(header, _OP_NAME), _number_field(header, _TIME)
    return Dump(descriptor, op_name, time, tensors, info.st_size - end)


def _inline(message: Message, field: int) -> slice | None:
    place = _byte_range(message, field)
    return place if place is not None and place.stop > place.start else None


def _tensor(reader: WireReader, fields: Message, kind: str, number: int, at: int) -> Tensor:
    data, size, original, sub_format = _FIELDS[kind]
    shape, original_shape = (
        reader.numbers(reader.message(_byte_range(fields, field)), 1) for field in (3, original)
    )
    if max(len(shape), len(original_shape)) > _MOST_AXES:
        raise damaged(f"{kind} {number} has more than {_MOST_AXES} axes")
    origin = reader.message(_byte_range(fields, 4)) if kind == "output" else {}
    inline, packed_format = _inline(fields, data), _number_field(fields, 2)
    return Tensor(
        kind=kind,
        number=number,
        data_type=_number_field(fields, 1),
        # Exception dumps leave the group count in the format's second and third bytes.
        format=format_name(packed_format & 0xFF),
        shape=shape,
        original_shape=original_shape,
        original_format=format_name(_number_field(origin, 4)) if 4 in origin else None,
        groups=_number_field(fields, sub_format) or packed_format >> 8 & 0xFFFF or 1,
        offset=8 + inline.start if inline else at,
        size=inline.stop - inline.start if inline else _number_field(fields, size),
    )
