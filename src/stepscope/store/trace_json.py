"""Mends the invalid JSON that profilers write, so that damage costs a field and not an event.

Kineto escapes no quotes, backslashes or control characters, and may write a key with no value.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

EVENTS_OPEN = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|pid|ts)"\s*:)'
EVENT_BOUNDARY, TEXT_BOUNDARY = re.compile(_BETWEEN_EVENTS.encode()), re.compile(_BETWEEN_EVENTS)
BEFORE_AN_EVENT = re.compile(rb'\}\s*,\s*(?=\{\s*(?:"name":\s*"\w+",\s*)?"ph":\s*"\w")')
_EVENT_KEY = re.compile(r'\s*(?:^|,)\s*"(ph|cat|name|pid|tid|ts|dur|id|bp|s|args)"\s*:\s*')
_ANY_KEY = re.compile(r'\s*(?:^|,)[\s,]*"([^"\n]{1,200})"\s*:\s*')
# Whatever a name holds, these follow it.
_AFTER_THE_NAME = re.compile(r'\s*,\s*"(pid)"\s*:\s*(?=(?:-?\d+|"[^"]*")\s*,\s*"tid")')
_LAST_EVENT = re.compile(r"(?s)(.*\})[\s,]*\]\s*(?:,\s*(\"[^\"]+\"\s*:.*)|\})\s*")
_SCAN_BYTES = 256 << 10
_MOST_PIECES = 8
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda name: None)
# It keeps no event, so the collector has nothing to do. `int` refuses NaN and Infinity.
_VALIDATOR = json.JSONDecoder(object_hook=len, parse_float=len, parse_constant=int)


def event_fields(text: str, key_pattern: re.Pattern[str] = _ANY_KEY) -> dict[str, Any]:
    """Parses what stands between an object's braces. A broken string is taken as it is written."""
    found: dict[str, Any] = {}
    text = text.strip().strip(",").strip()
    key = key_pattern.search(text)
    while key is not None:
        name, start = key[1], key.end()
        of_an_event = key_pattern is _EVENT_KEY
        following = _AFTER_THE_NAME.search(text, start) if of_an_event and name == "name" else None
        with suppress(ValueError, RecursionError):
            value, end = _LENIENT.raw_decode(text, start)
            key = key_pattern.match(text, end)
            whole = following is None or following.start() == end
            if whole and (key is not None or end == len(text)):
                found[name] = value
                continue
        if of_an_event and name == "args":  # They come last.
            return found | {name: event_fields(text[start:].removeprefix("{").removesuffix("}"))}
        key = following or key_pattern.search(text, start)
        written = text[start : None if key is None else key.start()]
        if written.startswith('"'):
            found[name] = written[1:].removesuffix('"')
    return found


def parse_event(text: str) -> dict[str, Any]:
    return event_fields(text.strip().removeprefix("{").removesuffix("}"), _EVENT_KEY)


def end_of_event(text: str, start: int) -> "re.Match[str] | None":
    """Finds the end of an event.

    A name may hold what looks like a boundary, but an event has a time before its end.
    """
    first = None
    for _, boundary in zip(range(_MOST_PIECES), TEXT_BOUNDARY.finditer(text, start), strict=False):
        first = first or boundary
        if '"ts"' in text[start : boundary.start()] or '"pid"' in text[start : boundary.start()]:
            return boundary
    return first


def mend_json(trace: IO[bytes]) -> Iterator[bytes]:
    """Yields a Kineto trace as valid JSON, in pieces too short to hold the GIL for long."""
    text = trace.read(_SCAN_BYTES)
    while not (opening := EVENTS_OPEN.search(text)) and (more := trace.read(_SCAN_BYTES)):
        text += more
    if opening is None:
        yield text
        return
    head, text = text[: opening.end()], text[opening.end() :]
    if not _is_valid(head, b"]}"):
        entries = event_fields(_text(head[: opening.start()]).strip().removeprefix("{"))
        head = _json(entries | {"traceEvents": []})[:-2]
    yield head
    while more := trace.read(_SCAN_BYTES):
        text += more
        for cut in list(BEFORE_AN_EVENT.finditer(text, max(len(text) - 16384, 0)))[-1:]:
            yield _events(text[: cut.start() + 1]) + text[cut.start() + 1 : cut.end()]
            text = text[cut.end() :]
    if _is_valid(b'{"":[', text) or not (end := _LAST_EVENT.fullmatch(_text(text))):
        yield text
        return
    tail = event_fields((end[2] or "").strip().removesuffix("}"))
    yield _events(end[1].encode()) + b"]" + (b"," + _json(tail)[1:] if tail else b"}")


def _events(raw: bytes) -> bytes:
    if _is_valid(b"[", raw, b"]"):
        return raw
    text, at, pieces = _text(raw), 0, []
    # The last event needs a boundary too, or one within its name would be taken for it.
    bounded = text + ',{"ph":'
    while at < len(text):
        boundary = end_of_event(bounded, at)
        piece = text[at : None if boundary is None else boundary.start() + 1]
        pieces.append(own if _is_valid(own := piece.encode()) else _json(parse_event(piece)))
        at = len(text) if boundary is None else boundary.end()
    return b",\n".join(pieces)


def _is_valid(*parts: bytes) -> bool:
    try:
        _VALIDATOR.decode(b"".join(parts).decode())
    except (ValueError, RecursionError):
        return False
    return True


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
