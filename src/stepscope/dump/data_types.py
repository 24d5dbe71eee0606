"""CANN's data types, and how each becomes one that plain NumPy loads."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class DataType(NamedTuple):
    name: str
    stored: np.dtype[Any]
    saved: np.dtype[Any]
    # Takes and gives contiguous arrays.
    widen: Callable[[Array], Array] | None = None
    # Of a type with several values in a byte.
    per_byte: int = 1
    unpack: Callable[[Array], Array] | None = None


def _plain(name: str, code: str) -> DataType:
    return DataType(name, np.dtype(code), np.dtype(code))


def _bfloat16(bits: Array) -> Array:
    wide: Array = np.left_shift(bits, 16, dtype=np.uint32)
    return wide.view(np.float32)


def _float8(name: str, value_of: Callable[[int], float]) -> DataType:
    table = np.array([value_of(byte) for byte in range(256)], np.float32)
    return DataType(name, np.dtype("u1"), table.dtype, table.take)


def _ieee_like(byte: int, fraction_bits: int, bias: int) -> float:
    exponent, fraction = divmod(byte & 127, 1 << fraction_bits)
    whole = fraction + (bool(exponent) << fraction_bits)
    return math.ldexp(whole, max(exponent, 1) - bias - fraction_bits) * (-1 if byte > 127 else 1)


def _e5m2(byte: int) -> float:
    value = _ieee_like(byte, 2, 15)
    return value if byte & 127 < 124 else math.nan if byte & 3 else value * math.inf


def _e4m3fn(byte: int) -> float:
    return math.nan if byte & 127 == 127 else _ieee_like(byte, 3, 7)


def _hifloat8(byte: int) -> float:
    # A prefix tells how many of the seven bits are exponent.
    sign, bits = -1 if byte > 127 else 1, byte & 127
    if bits == 0x6F:
        return sign * math.inf
    if bits < 8:
        return sign * 2.0 ** (bits - 23) if bits else 0.0 if sign > 0 else math.nan
    width = sum(bits >= prefix for prefix in (0x10, 0x20, 0x40, 0x60))
    fraction_bits, exponent = min(3, 5 - width), 0
    if width:
        hidden = 1 << width - 1
        negative, rest = divmod(bits >> fraction_bits & 2 * hidden - 1, hidden)
        exponent = (hidden + rest) * (-1 if negative else 1)
    return sign * math.ldexp(1 + bits % 2**fraction_bits / 2**fraction_bits, exponent)


def _nibbles(packed: Array) -> Array:
    values = np.repeat(packed, 2)
    values[::2] <<= 4
    values >>= 4
    return values


def _complex32(pairs: Array) -> Array:
    return pairs.view(np.float16).astype(np.float32).view(np.complex64)


BYTES = _plain("bytes", "u1")
DATA_TYPES = {
    1: _plain("float32", "<f4"),
    2: _plain("float16", "<f2"),
    3: _plain("int8", "i1"),
    4: _plain("uint8", "u1"),
    5: _plain("int16", "<i2"),
    6: _plain("uint16", "<u2"),
    7: _plain("int32", "<i4"),
    8: _plain("int64", "<i8"),
    9: _plain("uint32", "<u4"),
    10: _plain("uint64", "<u8"),
    11: _plain("bool", "?"),
    12: _plain("float64", "<f8"),
    16: _plain("complex64", "<c8"),
    17: _plain("complex128", "<c16"),
    18: _plain("qint8", "i1"),
    19: _plain("qint16", "<i2"),
    20: _plain("qint32", "<i4"),
    21: _plain("quint8", "u1"),
    22: _plain("quint16", "<u2"),
    23: _plain("resource", "<i8"),
    27: DataType("bfloat16", np.dtype("<u2"), np.dtype("<f4"), _bfloat16),
    28: _plain("int4", "i1")._replace(per_byte=2, unpack=_nibbles),
    29: _plain("uint1", "u1")._replace(per_byte=8, unpack=np.unpackbits),
    32: DataType("complex32", np.dtype("<u4"), np.dtype("<c8"), _complex32),
    33: _float8("hifloat8", _hifloat8),
    34: _float8("float8_e5m2", _e5m2),
    35: _float8("float8_e4m3fn", _e4m3fn),
    36: _float8("float8_e8m0", lambda byte: math.nan if byte == 255 else 2.0 ** (byte - 127)),
}
