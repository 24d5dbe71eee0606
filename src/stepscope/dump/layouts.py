"""From a device layout to the tensor that the model saw."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple, Protocol

import numpy as np

from stepscope.dump.data_types import BYTES, DATA_TYPES, Array, DataType
from stepscope.dump.header import ORDERS, Dump, Tensor
from stepscope.errors import StepscopeError

# Stored values seen in another order, and read a block at a time, so that no copy is whole.


BLOCK = 1 << 19
_PIECE = 1 << 17
_TILE = 16
# For each axis, the first index and the one after the last.
Box = Sequence[tuple[int, int]]


class View(Protocol):
    def cut(self, box: Box) -> Array: ...


class Strided:
    def __init__(self, array: Array) -> None:
        self._array = array

    def cut(self, box: Box) -> Array:
        return self._array[tuple(slice(*ends) for ends in box)]


class Tiled:
    """Each axis numbered in `split` is two of the array's: the tile, and the place in the tile."""

    def __init__(self, array: Array, split: Sequence[int]) -> None:
        self._array, self._split = array, split

    def cut(self, box: Box) -> Array:
        tiles: list[slice] = []
        padded, wanted = [], []
        for axis, (first, last) in enumerate(box):
            skipped, length = 0, last - first
            if axis not in self._split:
                tiles.append(slice(first, last))
            else:
                size = self._array.shape[len(tiles) + 1]
                (low, within), high = divmod(first, size), -(-last // size)
                if high - low == 1:
                    tiles += [slice(low, high), slice(within, within + length)]
                else:
                    tiles += [slice(low, high), slice(None)]
                    skipped, length = within, (high - low) * size
            padded.append(length)
            wanted.append(slice(skipped, skipped + last - first))
        return _gathered(self._array[tuple(tiles)]).reshape(padded)[tuple(wanted)]


class Grouped:
    """Convolution weights whose groups lie, `merged` at a time, along the diagonal of a bundle."""

    def __init__(self, bundles: Array, merged: int, outputs: int, inputs: int) -> None:
        self._bundles, self._merged, self._outputs, self._inputs = bundles, merged, outputs, inputs

    def cut(self, box: Box) -> Array:
        (first, last), (low, high), *rest = box
        parts, size = [], self._outputs
        for group in range(first // size, -(-last // size)):
            bundle, place = divmod(group, self._merged)
            row, column = (place - group) * size, place * self._inputs
            rows = (max(first, group * size) + row, min(last, group * size + size) + row)
            tiled = Tiled(self._bundles[bundle], (0, 1))
            parts.append(tiled.cut([rows, (low + column, high + column), *rest]).copy())
        return np.concatenate(parts)


class Transposed:
    def __init__(self, view: View, axes: Sequence[int]) -> None:
        self._view, self._axes = view, list(axes)

    def cut(self, box: Box) -> Array:
        theirs = [box[self._axes.index(axis)] for axis in range(len(box))]
        return self._view.cut(theirs).transpose(self._axes)


def _gathered(array: Array) -> Array:
    """Returns a contiguous copy, made in pieces whose source stays in the cache while it is
    scattered.
    """
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    if array.strides[-1] == array.itemsize and array.shape[-1] > 1:
        copy[...] = array
        return copy
    stored_order = np.argsort(array.strides)[::-1]
    source, target = array.transpose(stored_order), copy.transpose(stored_order)
    for box in _boxes(source.shape, _PIECE, _PIECE):
        piece = tuple(slice(*ends) for ends in box)
        target[piece] = source[piece]
    return copy


def _boxes(shape: Sequence[int], size: int, most: int) -> Iterator[Box]:
    """Yields boxes in order, of about `size` values, or up to `most` where that keeps a
    tile whole.
    """
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= size)
    row = math.prod(shape[axis + 1 :])
    step = size // row
    if step > _TILE or _TILE * row <= most:
        step = max(step - step % _TILE, _TILE)
    whole = [(0, length) for length in shape[axis + 1 :]]
    for *outer, first in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield [*((i, i + 1) for i in outer), (first, min(first + step, shape[axis])), *whole]


def blocks(view: View, shape: Sequence[int]) -> Iterator[Array]:
    """Yields all values, in order, as contiguous arrays."""
    for box in _boxes(shape, BLOCK, math.prod(shape) // 8):
        yield _gathered(view.cut(box))


_PERMUTED = (*ORDERS[4], *ORDERS[5], "CHWN", "DHWNC")
_UNTILED = (*_PERMUTED, "ND", "MD", "NC", "CN", "NCL", "RESERVED", "ALL", "NULL")
Sizes = dict[str, int]


class Arrangement(NamedTuple):
    format: str
    shape: tuple[int, ...]
    # Makes the view from the stored values. None when they are in order already.
    view: Callable[[Array], View] | None = None
    # The view's own shape, where it differs by axes of length 1 or by merged batch axes.
    view_shape: tuple[int, ...] | None = None
    note: str | None = None


class _Named(NamedTuple):
    """A tensor with named axes, whose view has them as NCHW or NCDHW."""

    sizes: Sizes
    original_order: str
    view: Callable[[Array], View]
    note: str | None = None


def arrange(tensor: Tensor, target: str) -> Arrangement:
    if target == "raw":
        return Arrangement(tensor.format, tensor.shape)
    if tensor.format == "FRACTAL_NZ":
        return _matrices(tensor)
    if tensor.format in _PERMUTED and len(tensor.shape) == len(tensor.format):
        named = _permuted(tensor)
    elif tensor.format in _UNTILED:
        # Tensors of any rank are labelled NCHW, which is the format's default.
        original, count = tensor.original_shape, math.prod(tensor.shape)
        return Arrangement(
            "ND", original if original and math.prod(original) == count else tensor.shape
        )
    elif tensor.format in _READERS:
        named = _READERS[tensor.format](tensor)
    else:
        raise StepscopeError(f"there is no conversion from {tensor.format}")
    return _in_order(tensor, named, target)


def _in_order(tensor: Tensor, named: _Named, target: str) -> Arrangement:
    orders = ORDERS[len(named.sizes)]
    fewer_axes = tensor.format in _READERS and 0 < len(tensor.original_shape) < len(named.sizes)
    as_original = target == "ND" or (fewer_axes and target not in orders)
    order = named.original_order if as_original else target if target in orders else orders[0]
    shape = tuple(named.sizes[axis] for axis in order)
    axes = [orders[0].index(axis) for axis in order]
    return Arrangement(
        "ND" if as_original else order,
        tensor.original_shape if as_original and fewer_axes else shape,
        None if order == tensor.format else lambda values: Transposed(named.view(values), axes),
        shape,
        named.note,
    )


def _permuted(tensor: Tensor) -> _Named:
    axes = [tensor.format.index(axis) for axis in ORDERS[len(tensor.shape)][0]]
    sizes = dict(zip(tensor.format, tensor.shape, strict=True))
    same = (o for o in ORDERS[len(sizes)] if tuple(map(sizes.get, o)) == tensor.original_shape)
    order = tensor.format if tensor.original_shape == tensor.shape else next(same, tensor.format)
    return _Named(sizes, order, lambda v: Strided(v.reshape(tensor.shape).transpose(axes)))


def _matrices(tensor: Tensor) -> Arrangement:
    stored, original = tensor.shape, tensor.original_shape
    if len(stored) < 4 or not original:
        raise _misfit(tensor)
    *batches, w1, h1, h0, w0 = stored
    *_, rows, columns = (1, *original)
    batch = math.prod(batches)
    if math.prod(original[:-2]) != batch or rows > h1 * h0 or columns > w1 * w0:
        raise _misfit(tensor)

    def view(values: Array) -> View:
        return Tiled(values.reshape(batch, w1, h1, h0, w0).transpose(0, 2, 3, 1, 4), (1, 2))

    return Arrangement("ND", original, view, (batch, rows, columns))


def _channel_tiles(tensor: Tensor) -> _Named:
    """Reads the layouts NC1HWC0, NDC1HWC0 and C1HWNCoC0."""
    stored = {"NC1HWC0": "NCHWc", "NDC1HWC0": "NDCHWc", "C1HWNCoC0": "CHWNoc"}[tensor.format]
    if len(tensor.shape) != len(stored):
        raise _misfit(tensor)
    sizes = dict(zip(stored, tensor.shape, strict=True))
    tile = sizes.pop("c")
    if sizes.pop("o", tile) != tile:
        raise _misfit(tensor)
    tiles, order = sizes["C"], ORDERS[len(sizes)][0]

    def view(values: Array) -> View:
        array = values.reshape(tensor.shape)
        # A depthwise weight has its channels on the diagonal of each tile.
        array = array.diagonal(axis1=4, axis2=5) if "o" in stored else array
        axes = [stored.replace("o", "").index(axis) for axis in order.replace("C", "Cc")]
        return Tiled(array.transpose(axes), (1,))

    if not tensor.original_shape:
        note = "it has no original shape, so its channels keep their padding"
        return _Named(sizes | {"C": tiles * tile}, order, view, note)
    for original_order, found in _readings(tensor, len(sizes)):
        if found | {"C": -(-found["C"] // tile)} == sizes:
            return _Named(found, original_order, view)
    raise _misfit(tensor)


def _weights(tensor: Tensor) -> _Named:
    """Reads the layouts FRACTAL_Z and FRACTAL_Z_3D."""
    rank = 4 + tensor.format.endswith("3D")
    if len(tensor.shape) >= 4 and len(tensor.original_shape) == rank:
        for order, sizes in _readings(tensor, rank):
            if view := _weights_view(tensor, sizes):
                return _Named(sizes, order, view)
    raise _misfit(tensor)


def _weights_view(tensor: Tensor, sizes: Sizes) -> Callable[[Array], View] | None:
    # The stored axes are bundle, depth, C1, height and width, all in one, then N1, N0 and C0.
    *leading, n1, n0, c0 = tensor.shape
    groups, inputs = tensor.groups, sizes["C"]
    outputs, left_over = divmod(sizes["N"], groups)
    # A bundle has as many groups as it takes to fill whole tiles.
    merged = min(groups, math.lcm(c0 // math.gcd(inputs, c0), n0 // math.gcd(outputs, n0)))
    c1 = -(-merged * inputs // c0)
    outer = (-(-groups // merged), sizes.get("D", 1), c1, sizes["H"], sizes["W"])
    if left_over or math.prod(outer) != math.prod(leading) or n1 != -(-merged * outputs // n0):
        return None

    def view(values: Array) -> View:
        bundles = values.reshape(*outer, n1, n0, c0).transpose(0, 5, 6, 2, 7, 1, 3, 4)
        bundles = bundles if "D" in sizes else bundles.squeeze(5)
        if groups == 1:
            return Tiled(bundles[0], (0, 1))
        return Grouped(bundles, merged, outputs, inputs)

    return view


def _readings(tensor: Tensor, rank: int) -> Iterator[tuple[str, Sizes]]:
    """Returns what the axes of the original shape may mean, likeliest first. A dump seldom says."""
    for order in sorted(ORDERS[rank], key=lambda order: order != tensor.original_format):
        for axes in combinations(order, len(tensor.original_shape)):
            given = dict(zip(axes, tensor.original_shape, strict=True))
            yield order, dict.fromkeys(order, 1) | given


def _misfit(tensor: Tensor) -> StepscopeError:
    stored = f"{tensor.format} {list(tensor.shape)}"
    if not tensor.original_shape:
        return StepscopeError(f"{stored} comes with no original shape")
    groups = f" in {tensor.groups} groups" if tensor.groups > 1 else ""
    return StepscopeError(f"{stored} does not fit the shape {list(tensor.original_shape)}{groups}")


_READERS = {
    "NC1HWC0": _channel_tiles,
    "NDC1HWC0": _channel_tiles,
    "C1HWNCoC0": _channel_tiles,
    "FRACTAL_Z": _weights,
    "FRACTAL_Z_3D": _weights,
}


# A tensor's values, converted where that can be done, and otherwise as they are stored.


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
        for first in range(0, self.count, BLOCK):
            yield self._stored(first, min(BLOCK, self.count - first))

    def _moved(self) -> Iterator[Array]:
        assert self.arrangement.view is not None and self.arrangement.view_shape is not None
        view = self.arrangement.view(self._stored(0, math.prod(self.tensor.shape)))
        return blocks(view, self.arrangement.view_shape)

    def _stored(self, first: int, count: int) -> Array:
        """Maps the stored values, which are unmapped once the last array on them is gone."""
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
    # NumPy refuses even an empty array whose other axes are too long.
    return math.prod(filter(None, shape)) < 2**56
