"""Stored values seen in another order, and read a block at a time, so that no copy is whole."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Protocol

import numpy as np

from stepscope.dump.data_types import Array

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
    """A contiguous copy, made in pieces whose source stays in the cache while it is scattered."""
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
    """In order, of about `size` values, or up to `most` where that keeps a tile whole."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= size)
    row = math.prod(shape[axis + 1 :])
    step = size // row
    if step > _TILE or _TILE * row <= most:
        step = max(step - step % _TILE, _TILE)
    whole = [(0, length) for length in shape[axis + 1 :]]
    for *outer, first in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield [*((i, i + 1) for i in outer), (first, min(first + step, shape[axis])), *whole]


def blocks(view: View, shape: Sequence[int]) -> Iterator[Array]:
    """All values, in order, as contiguous arrays."""
    for box in _boxes(shape, BLOCK, math.prod(shape) // 8):
        yield _gathered(view.cut(box))
