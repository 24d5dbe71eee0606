"""The FLOPs and bytes of one call, from its inputs. A multiplication and an addition are two."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

Shape = list[int]
_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}
_DTYPES = {"double": "float64", "float": "float32", "half": "float16", "signed char": "int8"}
_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w*attention\w*")


@dataclass(frozen=True)
class Cost:
    flops: int
    # Each input and the output, once.
    bytes: int
    dtype: str
    # Of a matrix product: its rows, its inner size and its columns.
    sizes: tuple[int, ...] = ()


def is_counted(name: str) -> bool:
    return name in _FORMULAS or (_ATTENTION.fullmatch(name) is not None and "math" not in name)


def cost(name: str, inputs: tuple[bytes, bytes, bytes]) -> Cost | None:
    """Takes the shapes, types and values as the trace has them. None if they do not tell."""
    with suppress(ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
        shapes, types, values = (_listed(raw) for raw in inputs)
        shapes = [[int(n) for n in s.split(",") if n] if type(s) is str else s for s in shapes]
        formula = _FORMULAS.get(name) or (_attention_backward if "backward" in name else _attention)
        flops, elements, sizes = formula(shapes, values)
        dtype = _dtype(types[1]) if types else ""
        if 0 < flops < 2**62:
            return Cost(int(flops), int(elements) * _BYTES.get(dtype, 0), dtype, sizes)
    return None


def _listed(raw: bytes) -> list[Any]:
    """Kineto writes a list, and Ascend one text."""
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
    """The input's gradient and the weight's each cost as much as the forward pass."""
    gradient, given, weight = shapes[:3]
    batch, _, *extent = given if values[7] == "True" else gradient
    wanted = sum(json.loads(values[10].lower())[:2])
    elements = prod(gradient) + prod(given) + prod(weight)
    return wanted * 2 * batch * prod(extent) * prod(weight), wanted * elements, ()


def _attention(shapes: list[Shape], _: list[str]) -> Counts:
    """As in torch's own counter, a causal mask saves nothing."""
    query, key, value = shapes[:3]
    scores = prod(query[:-1]) * key[-2]
    return 2 * scores * (query[-1] + value[-1]), 2 * prod(query) + prod(key) + prod(value), ()


def _attention_backward(shapes: list[Shape], values: list[str]) -> Counts:
    """It works the scores out again."""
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
