"""Checks and mends the file that Kineto has written, in place and without parsing it."""

import mmap
import re
from collections.abc import Iterator
from decimal import Decimal

_PIECE = 1 << 20
_EVENT_BYTES = 8192
# How torch writes a range that was still open: as empty, or in newer releases with a mark, and as
# lasting until the close got to Kineto.
_STILL_OPEN = (b'"dur": 0.000', b'"finished": false')
_RANGE = re.compile(
    rb'"ph": "X",\s*"cat": "(?:user_annotation|cpu_op)",.*?"ts": (?P<start>[\d.]+),\s*'
    rb'"dur": (?P<length>[\d.]+)(?P<rest>\s*,\s*"args": \{\s*)',
    re.DOTALL,
)


def is_whole(text: mmap.mmap) -> bool:
    tail = text[-8192:].rstrip()
    return b'"traceName"' in tail and tail.endswith(b"}")


def has_device_events(text: mmap.mmap) -> bool:
    return any(True for kind in (b"kernel", b"gpu_mem") for _ in _find(text, b'"cat": "' + kind))


def end_open_ranges(
    text: mmap.mmap, last_step: str, stopped_ns: int
) -> Iterator[tuple[int, bytes]]:
    """What to write where, for them to end with the last step, or else with the recording."""
    places = [at for sign in _STILL_OPEN for at in _find(text, sign)]
    ranges = {found.start(): found for at in places if (found := _range_at(text, at))}
    if not ranges:
        return
    base = re.search(rb'"baseTimeNanoseconds": (\d+)', text[:_PIECE] + text[-_EVENT_BYTES:])
    end = Decimal(stopped_ns - (int(base[1]) if base else 0)) / 1000
    steps = (_range_at(text, at) for at in _find(text, f'"name": "{last_step}"'.encode()))
    if (step := next(filter(None, steps), None)) and step.start() not in ranges:
        end = Decimal(step["start"].decode()) + Decimal(step["length"].decode())
    for found in ranges.values():
        length = max(end - Decimal(found["start"].decode()), Decimal(0))
        first, last = found.start("length"), found.end()
        # The indentation makes room for a longer number.
        mended = f'{length:.3f},\n"args": {{'.encode().ljust(last - first)
        if len(mended) == last - first:
            yield first, mended


def _range_at(text: mmap.mmap, at: int) -> "re.Match[bytes] | None":
    start = text.rfind(b'"ph": "', max(at - _EVENT_BYTES, 0), at)
    return None if start < 0 else _RANGE.match(text, start, at + _EVENT_BYTES)


def _find(text: mmap.mmap, wanted: bytes) -> Iterator[int]:
    # In pieces, since a search holds the GIL.
    for start in range(0, len(text), _PIECE):
        at, end = start - 1, start + _PIECE + len(wanted) - 1
        while (at := text.find(wanted, at + 1, end)) >= 0:
            yield at
