"""A tensor's values, converted where that can be done, and otherwise as they are stored."""

import math
import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.dump import views
from stepscope.dump.data_types import BYTES, DATA_TYPES, Array, DataType
from stepscope.dump.header import Dump, Tensor
from stepscope.dump.layouts import Arrangement, arrange
from stepscope.errors import StepscopeError

# The device rounds a size up to 32 bytes, and adds 32.
_PADDED_SCALAR_BYTES = 64


class Values(NamedTuple):
    descriptor: int
    tensor: Tensor
    type: DataType
    arrangement: Arrangement
    # Why it is left as it is stored.
    failure: str | None = None

    @property
    def is_plain_copy(self) -> bool:
        return not (self.arrangement.view or self.type.widen or self.type.unpack)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.arrangement.shape)

    def blocks(self) -> Iterator[Array]:
        if not self.count:
            return
        for block in self._in_stored_order() if self.arrangement.view is None else self._moved():
            yield block if self.type.widen is None else self.type.widen(block)

    def _in_stored_order(self) -> Iterator[Array]:
        for first in range(0, self.count, views.BLOCK):
            yield self._stored(first, min(views.BLOCK, self.count - first))

    def _moved(self) -> Iterator[Array]:
        assert self.arrangement.view is not None and self.arrangement.view_shape is not None
        view = self.arrangement.view(self._stored(0, math.prod(self.tensor.shape)))
        return views.blocks(view, self.arrangement.view_shape)

    def _stored(self, first: int, count: int) -> Array:
        """Mapped, and unmapped once the last array on it is gone."""
        kind = self.type
        start = self.tensor.offset + first * kind.stored.itemsize // kind.per_byte
        skipped = start % mmap.ALLOCATIONGRANULARITY
        size = skipped + _bytes_for(count, kind)
        memory = mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ, offset=start - skipped)
        stored = np.frombuffer(memory, kind.stored, offset=skipped)
        return stored if kind.unpack is None else kind.unpack(stored)[:count]


def values_of(dump: Dump, target: str) -> list[Values]:
    found = [_values(dump.descriptor, tensor, target) for tensor in dump.tensors]
    for values in found:
        if dump.unclaimed_bytes and _is_too_small(values.tensor, values.type):
            raise StepscopeError(f"its header has a wrong size for {values.tensor.label}")
    return found


def _values(descriptor: int, tensor: Tensor, target: str) -> Values:
    kind = DATA_TYPES.get(tensor.data_type, BYTES)
    flat = Arrangement(tensor.format, (tensor.size * kind.per_byte // kind.stored.itemsize,))

    def left(arrangement: Arrangement, why: str | None = None) -> Values:
        return Values(descriptor, tensor, kind, arrangement, why)

    if not tensor.shape and not tensor.size:
        return left(flat._replace(format="ND"))  # An optional input that was left out.
    if kind is BYTES and tensor.size:
        return left(flat, f"data type {tensor.data_type} is not one that NumPy can hold")
    if not tensor.shape and tensor.size > _PADDED_SCALAR_BYTES:
        return left(flat._replace(format="ND", note="it has no shape, so it is flat"))
    if _is_too_small(tensor, kind) or not _can_exist(tensor.shape):
        return left(flat, f"its {tensor.size} bytes do not hold the shape {list(tensor.shape)}")
    if not _can_exist(tensor.original_shape):
        tensor = tensor._replace(original_shape=())  # Such as -1 for an axis of a dynamic shape.
    try:
        if 0 in tensor.shape and target != "raw":
            return left(_empty(tensor, target))
        return left(arrange(tensor, target))
    except StepscopeError as error:
        return left(arrange(tensor, "raw"), str(error))


def _empty(tensor: Tensor, target: str) -> Arrangement:
    try:
        return arrange(tensor, target)
    except (StepscopeError, ZeroDivisionError):
        original = tensor.original_shape
        return Arrangement("ND", original) if 0 in original else arrange(tensor, "raw")


def _bytes_for(count: int, kind: DataType) -> int:
    return -(-count * kind.stored.itemsize // kind.per_byte)


def _is_too_small(tensor: Tensor, kind: DataType) -> bool:
    present = bool(tensor.shape or tensor.size) and not (kind is BYTES and tensor.size)
    return present and _bytes_for(math.prod(tensor.shape), kind) > tensor.size


def _can_exist(shape: tuple[int, ...]) -> bool:
    """NumPy refuses even an empty array whose other axes are too long."""
    return math.prod(filter(None, shape)) < 2**56
