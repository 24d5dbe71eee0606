"""What a trace's event says about the collective that it is."""

import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from stepscope.analysis.model.trace import UNKNOWN, CallDetails

# Such as hcom_allReduce__586_12_1: the group, and then the call's number.
_ASCEND = re.compile(r"hcom_\w+?__(\d+)_(\d+)_")
_BYTES = {"double": 8, "long": 8, "64": 8, "128": 16, "half": 2, "short": 2, "16": 2}
_ONE_BYTE = re.compile(r"char|byte|bool|8", re.IGNORECASE)


def of_event(name: str, arguments: Any) -> CallDetails:
    if match := _ASCEND.match(name):
        return CallDetails("", match[1], (), int(match[2][:18]), UNKNOWN, 0, 0)
    counts = _number(arguments.elements_in), _number(arguments.elements_out)
    dtype, ranks = _text(arguments.dtype), _ranks(bytes(arguments.group_ranks))
    if max(counts) < 0:
        counts, dtype = _first_input(bytes(arguments.dims), bytes(arguments.types))
    return CallDetails(
        name=arguments.collective,
        group=_text(arguments.group),
        members=ranks,
        number=_number(arguments.number),
        peer=max(_number(arguments.source), _number(arguments.destination)),
        bytes=min(max(*counts, 0) * _element_bytes(dtype), 2**62),
        size=max(_number(arguments.group_size), len(ranks)),
    )


def _text(raw: Any) -> str:
    return bytes(raw).decode(errors="replace").strip('"')


def _number(raw: Any) -> int:
    text = bytes(raw).strip(b'"')
    return int(text) if text.isdigit() and len(text) < 19 else UNKNOWN


@lru_cache(4096)
def _ranks(raw: bytes) -> tuple[int, ...]:
    """torch shortens a long list with dots, and it is then of no use."""
    return () if b"..." in raw else tuple(map(int, re.findall(rb"\d{1,9}", raw)))


@lru_cache(4096)
def _first_input(dims: bytes, types: bytes) -> tuple[tuple[int, int], str]:
    with suppress(ValueError, TypeError, LookupError):
        return (int(math.prod(json.loads(dims)[0])), 0), str(json.loads(types)[0])
    return (0, 0), ""


@lru_cache(256)
def _element_bytes(dtype: str) -> int:
    name = dtype.lower().removeprefix("c10::")
    known = next((size for word, size in _BYTES.items() if word in name), None)
    return known or (1 if _ONE_BYTE.search(name) else 4)
