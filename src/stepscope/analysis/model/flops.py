"""The FLOPs and bytes of one call, from its inputs. A multiplication and an addition are two."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod, sqrt
from typing import Any

Shape = list[int]
_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}
_DTYPES = {"double": "float64", "float": "float32", "half": "float16", "signed char": "int8"}
_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w*attention\w*")


@dataclass(frozen=True)
class CallCost:
    flops: int
    # Each input and the output, once.
    bytes: int
    dtype: str
    # Of a matrix product: its rows, its inner size and its columns.
    sizes: tuple[int, ...] = ()


def is_counted(name: str) -> bool:
    return name in _FORMULAS or (_ATTENTION.fullmatch(name) is not None and "math" not in name)


def cost(name: str, inputs: tuple[bytes, bytes, bytes]) -> CallCost | None:
    """Takes the shapes, types and values as the trace has them. None if they do not tell."""
    with suppress(ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
        shapes, types, values = (_listed(raw) for raw in inputs)
        shapes = [[int(n) for n in s.split(",") if n] if type(s) is str else s for s in shapes]
        formula = _FORMULAS.get(name) or (_attention_backward if "backward" in name else _attention)
        flops, elements, sizes = formula(shapes, values)
        dtype = _dtype(types[1]) if types else ""
        if 0 < flops < 2**62:
            return CallCost(int(flops), int(elements) * _BYTES.get(dtype, 0), dtype, sizes)
    return None


def _listed(raw: bytes) -> list[Any]:
    # Kineto writes a list, and Ascend one text.
    value = json.loads(raw or b"[]")
    return [part.strip() for part in value.split(";")] if isinstance(value, str) else list(value)


def _dtype(written: str) -> str:
    name = written.lower().removeprefix("c10::")
    return "float8" if name.startswith("float8") else _DTYPES.get(name, name)


Counts = tuple[int, int, tuple[int, ...]]


def _product(first: Shape, second: Shape) -> Counts:
    (*batch, rows, inner), columns = first, second[-1]
    elements = prod(first) + prod(second) + prod(batch) * rows * columns
    return 2 * prod(batch) * rows * inner * columns, elements, (rows, inner, columns)


def _convolution(shapes: list[Shape], values: list[str]) -> Counts:
    (batch, _, *extent), weight = shapes[:2]
    lists = (json.loads(values[index]) for index in (3, 4, 5, 7))
    stride, padding, dilation, extra = ((each * len(extent))[: len(extent)] for each in lists)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, weight[2:], strict=True)]
    axes = list(zip(extent, stride, padding, reach, extra, strict=True))
    if values[6] == "True":
        output = [(n - 1) * s - 2 * p + r + e for n, s, p, r, e in axes]
        positions, channels = prod(extent), weight[1] * int(values[8])
    else:
        output = [(n + 2 * p - r) // s + 1 for n, s, p, r, _ in axes]
        positions, channels = prod(output), weight[0]
    elements = prod(shapes[0]) + prod(weight) + batch * channels * prod(output)
    return 2 * batch * positions * prod(weight), elements, ()


def _convolution_backward(shapes: list[Shape], values: list[str]) -> Counts:
    # The input's gradient and the weight's each cost as much as the forward pass.
    gradient, given, weight = shapes[:3]
    batch, _, *extent = given if values[7] == "True" else gradient
    wanted = sum(json.loads(values[10].lower())[:2])
    elements = prod(gradient) + prod(given) + prod(weight)
    return wanted * 2 * batch * prod(extent) * prod(weight), wanted * elements, ()


def _attention(shapes: list[Shape], _: list[str]) -> Counts:
    # As in torch's own counter, a causal mask saves nothing.
    query, key, value = shapes[:3]
    scores = prod(query[:-1]) * key[-2]
    return 2 * scores * (query[-1] + value[-1]), 2 * prod(query) + prod(key) + prod(value), ()


def _attention_backward(shapes: list[Shape], values: list[str]) -> Counts:
    # It works the scores out again.
    query, key, value = shapes[1:4]
    scores = prod(query[:-1]) * key[-2]
    return 2 * scores * (3 * query[-1] + 2 * value[-1]), 2 * _attention(shapes[1:], values)[1], ()


_FORMULAS: dict[str, Callable[[list[Shape], list[str]], Counts]] = {
    **dict.fromkeys(
        ("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"),
        lambda shapes, _: _product(*shapes[:2]),
    ),
    **dict.fromkeys(
        (
            "aten::addmm",
            "aten::addmm_",
            "aten::_addmm_activation",
            "aten::baddbmm",
            "aten::baddbmm_",
        ),
        lambda shapes, _: _product(*shapes[1:3]),
    ),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
}


_PRODUCT = re.compile(r"(Batch|Grouped)?MatMul(V\d)?", re.IGNORECASE)
_CONVOLUTION = re.compile(r"Conv2D(Backprop(Input|Filter)D?)?")


@lru_cache(4096)
def kernel_flops(kind: str, inputs: str, outputs: str, layouts: str, output_layouts: str) -> float:
    """Counts the FLOPs of an Ascend kernel, from the shapes and layouts of its inputs and outputs.

    Gives 0 for a kind that is not counted, and where the shapes do not tell.
    """
    with suppress(ValueError, LookupError, ArithmeticError):
        given, made = _shapes(inputs), _shapes(outputs)
        if _PRODUCT.fullmatch(kind):
            first, second = map(_matrix, given[:2], layouts.split(";"))
            one = _matrix(made[0], output_layouts.split(";")[0])
            # Either input may be transposed, and the inner size is what the output lacks of both.
            return 2 * sqrt(first * second / one) * (one if "Grouped" in kind else prod(made[0]))
        if _CONVOLUTION.fullmatch(kind):
            tensors = [shape for shape in given if len(shape) >= 4]
            weight = made[0] if "Filter" in kind else tensors[0 if "Input" in kind else 1]
            batch, *others = tensors[-1] if "Backprop" in kind else made[0]
            return 2 * batch * prod(others[:2] if "NHWC" in layouts else others[1:3]) * prod(weight)
        if kind in ("FlashAttentionScore", "FlashAttentionScoreGrad"):
            # The softmax's statistics have one layout, whichever the query has.
            length = next(s[2] for s in [*made, *given[3:], [0] * 4] if s[3:] in ([8], [0]))
            query, key = given[:2]
            return (10 if "Grad" in kind else 4) * prod(query) * key[query.index(length)]
    return 0


def _shapes(text: str) -> list[Shape]:
    return [[int(n) for n in each.split(",") if n] for each in text.strip('"').split(";")]


def _matrix(shape: Shape, layout: str) -> int:
    """Counts the elements of one matrix of a batch. The fractal layout tiles it over four axes."""
    return prod(shape[-4:] if "NZ" in layout else shape[-2:])


# What devices can do at best.


# Dense 16-bit TFLOP/s, the vendors' figures as torchtitan, nanochat and verl list them.
# The first match counts.
_PEAKS = {
    r"\bH[12]00 NVL": 835,
    r"\bH[18]00.*PCIe": 756,
    r"\bG?H[128]00\b": 989,
    r"\bH20\b": 148,
    r"\bGB200": 2500,
    r"\bB200": 2250,
    r"\bA[18]00\b": 312,
    r"\bL40S\b": 362,
    r"\bL4\b": 121,
    r"MI3(00|25)X": 1307,
    r"MI355X": 2500,
}
_DATA_SHEET = "its data sheet, as Huawei's MindStudio lists it. Its cube cores alone give 6% less"
_ASCEND = {
    r"910B1": (400, _DATA_SHEET),
    r"910B2": (376, _DATA_SHEET),
    r"910B3": (313, _DATA_SHEET),
    r"910B4": (280, _DATA_SHEET),
    r"Ascend ?910(B|_93)": (
        354,
        "24 cube cores at 1800 MHz. The result names only the family, whose cards have from 270 "
        "to 400, so give --peak-tflops if yours differs",
    ),
}


def known_peak(device: str | None) -> tuple[float | None, str | None]:
    """Gives the TFLOP/s, and their source where sources differ."""
    peaks = {name: (tflops, None) for name, tflops in _PEAKS.items()} | _ASCEND
    found = (peak for name, peak in peaks.items() if re.search(name, device or ""))
    return next(found, (None, None))


def known_tflops(device: str | None) -> float | None:
    return known_peak(device)[0]
