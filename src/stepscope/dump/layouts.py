"""From a device layout to the tensor that the model saw."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

from stepscope.dump.data_types import Array
from stepscope.dump.formats import ORDERS
from stepscope.dump.header import Tensor
from stepscope.dump.views import Grouped, Strided, Tiled, Transposed, View
from stepscope.errors import StepscopeError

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
    """NC1HWC0, NDC1HWC0 and C1HWNCoC0."""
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
    """FRACTAL_Z and FRACTAL_Z_3D."""
    rank = 4 + tensor.format.endswith("3D")
    if len(tensor.shape) >= 4 and len(tensor.original_shape) == rank:
        for order, sizes in _readings(tensor, rank):
            if view := _weights_view(tensor, sizes):
                return _Named(sizes, order, view)
    raise _misfit(tensor)


def _weights_view(tensor: Tensor, sizes: Sizes) -> Callable[[Array], View] | None:
    """The stored axes are bundle, depth, C1, height and width, all in one, then N1, N0 and C0."""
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
    """What the axes of the original shape may mean, likeliest first. A dump seldom says."""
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
