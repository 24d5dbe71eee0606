"""Layouts and data types, against code that we did not write wherever there is any."""

import math
import tempfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from dumps import TYPES, numbered, tensor, vendor_converter, write
from harness import shared_data
from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope import AsyncDumpConverter
from stepscope.dump import layouts

small, wide = st.integers(1, 4), st.integers(1, 70)
tiles, blocks = st.sampled_from([16, 32]), st.sampled_from([8, 56, 1000, layouts.BLOCK])
quick = settings(max_examples=40)


def convert(one, target="auto", block=layouts.BLOCK):
    with tempfile.TemporaryDirectory() as folder, patch.object(layouts, "BLOCK", block):
        dump = write(Path(folder, "Op.op.1.2.3"), outputs=[one])
        result = AsyncDumpConverter([dump], folder, format=target).convert_files()
        assert not result.failed
        return np.load(result.written[0]), result.written[0].split(".")[-2]


def check(result, expected, layout):
    assert (result[0].shape, result[0].dtype, result[1]) == (expected.shape, expected.dtype, layout)
    np.testing.assert_array_equal(result[0], expected)


def tiles_for(length, tile):
    return -(-length // tile)


def test_the_shared_samples(tmp_path):
    result = AsyncDumpConverter(shared_data("dump/files"), tmp_path).convert_files()
    expected = sorted(shared_data("dump/expected").iterdir())
    assert not result.failed and len(result.written) == len(expected) == 13
    for path in expected:
        operator, kind, index, _ = path.name.split(".")
        (ours,) = tmp_path.glob(f"{operator}.{operator}-op*.{kind}.{index}.*.npy")
        check((np.load(ours), ""), np.load(path), "")


@quick
@given(small, wide, small, small, tiles, st.sampled_from(["NCHW", "NHWC", "HWCN"]), blocks)
def test_nc1hwc0_as_the_vendor(n, c, h, w, tile, target, block):
    stored = numbered(n, tiles_for(c, tile), h, w, tile)
    padded = vendor_converter("NC1HWC0", target)(stored.shape, (), stored)
    expected = padded.take(range(c), target.index("C"))
    check(convert(tensor(stored, "NC1HWC0", (n, c, h, w)), target, block), expected, target)


@quick
@given(small, wide, small, small, small, tiles, blocks)
def test_ndc1hwc0_as_the_vendor(n, c, d, h, w, tile, block):
    stored, shape = numbered(n, d, tiles_for(c, tile), h, w, tile), (n, c, d, h, w)
    expected = vendor_converter("NDC1HWC0", "NCDHW")(stored.shape, shape, stored)
    check(convert(tensor(stored, "NDC1HWC0", shape), block=block), expected, "NCDHW")


@quick
@given(st.lists(small, max_size=2), st.lists(wide, min_size=1, max_size=2), tiles, blocks)
def test_fractal_nz_as_the_vendor(batch, matrix, tile, block):
    batch, (*_, rows, columns) = batch * (len(matrix) - 1), (1, *matrix)
    stored = numbered(*batch, tiles_for(columns, tile), tiles_for(rows, 16), 16, tile)
    shape = (*batch, *matrix)
    expected = vendor_converter("FRACTAL_NZ", "ND")(stored.shape, shape, stored).reshape(shape)
    check(convert(tensor(stored, "FRACTAL_NZ", shape), block=block), expected, "ND")


@quick
@given(wide, wide, small, small, tiles, st.sampled_from(["NCHW", "HWCN"]), blocks)
def test_fractal_z_as_the_vendor(n, c, h, w, tile, order, block):
    stored = numbered(tiles_for(c, tile) * h * w, tiles_for(n, 16), 16, tile)
    shape = [{"N": n, "C": c, "H": h, "W": w}[axis] for axis in order]
    expected = vendor_converter("FRACTAL_Z", order)(stored.shape, shape, stored)
    one = tensor(stored, "FRACTAL_Z", shape, original_op={"format": 16 * (order == "HWCN")})
    check(convert(one, order, block), expected, order)


@quick
@given(st.integers(2, 16), st.integers(1, 9), st.integers(1, 9), small, blocks)
def test_grouped_fractal_z_undoes_the_vendors_packing(groups, outputs, inputs, h, block):
    # With more than one bundle, the vendor's Python packer overwrites the first with the others.
    groups = min(groups, math.lcm(16 // math.gcd(inputs, 16), 16 // math.gcd(outputs, 16)))
    weights = numbered(groups * outputs, inputs, h, 2)
    stored = vendor_converter("NCHW", "FRACTAL_Z")(weights.shape, (), weights, groups)
    one = tensor(stored, "FRACTAL_Z", weights.shape, sub_format=groups)
    check(convert(one, block=block), weights, "NCHW")


@quick
@given(
    st.integers(1, 40), st.sampled_from([1, 3, 8, 16]), st.sampled_from([1, 4, 16]), small, blocks
)
def test_bundles_and_depth_by_the_index_formula(groups, outputs, inputs, depth, block):
    weights = numbered(groups * outputs, inputs, depth, 1, 2)
    merged = min(groups, math.lcm(math.lcm(inputs, 16) // inputs, math.lcm(outputs, 16) // outputs))
    c1, n1 = tiles_for(merged * inputs, 16), tiles_for(merged * outputs, 16)
    stored = np.zeros((tiles_for(groups, merged), depth, c1, 1, 2, n1 * 16, 16), np.int32)
    for group, n, c in product(range(groups), range(outputs), range(inputs)):
        row, column = group % merged * outputs + n, group % merged * inputs + c
        place = (group // merged, slice(None), column // 16, ..., row, column % 16)
        stored[place] = weights[group * outputs + n, c]
    stored = stored.reshape(-1, n1, 16, 16)
    one = tensor(stored, "FRACTAL_Z_3D", weights.shape, sub_format=groups)
    check(convert(one, block=block), weights, "NCDHW")
    if depth == 1:
        one = tensor(stored, 4 | groups << 8, weights[:, :, 0].shape)
        check(convert(one, "HWCN", block), weights[:, :, 0].transpose(2, 3, 1, 0), "HWCN")


@quick
@given(small, wide, small, small, blocks)
def test_c1hwncoc0_by_the_index_formula(n, c, h, w, block):
    stored = numbered(tiles_for(c, 16), h, w, n, 16, 16)
    channels = [stored[i // 16, :, :, :, i % 16, i % 16] for i in range(c)]
    expected = np.stack(channels).transpose(3, 0, 1, 2)
    check(convert(tensor(stored, "C1HWNCoC0", (n, c, h, w)), block=block), expected, "NCHW")


@pytest.mark.parametrize("source, target", [("NHWC", "NCHW"), ("HWCN", "NCHW"), ("NCHW", "NHWC")])
def test_permutations_as_the_vendor(source, target):
    stored = numbered(2, 3, 4, 5)
    expected = vendor_converter(source, target)(stored.shape, (), stored)
    check(convert(tensor(stored, source), target, 8), expected, target)
    check(convert(tensor(stored, source), "raw"), stored, source)


def test_original_shapes_in_another_order_or_with_fewer_axes():
    stored = numbered(2, 1, 4, 5, 16)
    nhwc, one = stored[:, 0, :, :, :3], tensor(stored, "NC1HWC0", (2, 4, 5, 3))
    check(convert(one), nhwc.transpose(0, 3, 1, 2), "NCHW")
    check(convert(one, "nd"), nhwc, "ND")
    check(convert(tensor(numbered(1, 2, 1, 1, 16), "NC1HWC0", [20])), numbered(20), "ND")
    check(convert(tensor(numbered(2, 3), "NHWC")), numbered(2, 3), "ND")
    assert convert(tensor(stored, "NC1HWC0"))[0].shape == (2, 16, 4, 5)


def test_scalars_empty_tensors_padded_sizes_and_inline_data():
    check(convert(tensor(numbered(16), shape=())), np.array(1, np.int32), "ND")
    check(convert(tensor(numbered(16), shape=(2, 3))), numbered(2, 3), "ND")
    check(convert(tensor(numbered(99), shape=())), numbered(99), "ND")
    check(convert(tensor(numbered(3), data=numbered(3).tobytes())), numbered(3), "ND")
    check(convert(tensor(numbered(0, 3))), numbered(0, 3), "ND")
    check(convert(tensor(numbered(0, 1, 2, 2, 16), 3, (0, 3, 2, 2))), numbered(0, 3, 2, 2), "NCHW")
    check(
        convert(tensor(numbered(1, 0, 16, 16), "FRACTAL_Z", (0, 3, 1, 1))),
        numbered(0, 3, 1, 1),
        "NCHW",
    )
    assert convert(tensor(numbered(0), 40, shape=(), data_type=0))[0].shape == (0,)


@pytest.mark.parametrize("name", TYPES)
def test_numpys_own_types(name):
    stored = numbered(1, 1, 2, 2, 16, dtype=name)
    check(convert(tensor(stored)), stored, "ND")
    expected = stored[:, 0, ..., :5].transpose(0, 3, 1, 2)
    check(convert(tensor(stored, "NC1HWC0", (1, 5, 2, 2))), expected, "NCHW")


@pytest.mark.parametrize(
    "number, name",
    [(27, "bfloat16"), (34, "float8_e5m2"), (35, "float8_e4m3fn"), (36, "float8_e8m0fnu")],
)
def test_every_bit_pattern_widens_as_in_torch(number, name):
    import torch

    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    bits = np.arange(2**16).astype(np.int16 if name == "bfloat16" else np.uint8)
    expected = torch.from_numpy(bits).view(getattr(torch, name)).float().numpy()
    check(convert(tensor(bits, data_type=number), block=1000), expected, "ND")


def test_hifloat8_widens_as_in_huaweis_package():
    hifloat8 = pytest.importorskip("en_dtypes").hifloat8
    bits = np.arange(256, dtype=np.uint8)
    check(convert(tensor(bits, data_type=33)), bits.view(hifloat8).astype(np.float32), "ND")


def test_packed_types():
    packed = np.array([0xF1, 0x87], np.uint8)
    bits = np.array([1, 1, 1, 1, 0, 0, 0, 1, 1, 0, 0], np.uint8)
    check(convert(tensor(packed, shape=[11], data_type=29), block=8), bits, "ND")
    check(convert(tensor(packed, shape=[4], data_type=28)), np.array([1, -1, 7, -8], "i1"), "ND")
    halves = np.array([1, 2, 3, -4], np.float16)
    check(convert(tensor(halves, shape=[2], data_type=32)), np.array([1 + 2j, 3 - 4j], "F"), "ND")
