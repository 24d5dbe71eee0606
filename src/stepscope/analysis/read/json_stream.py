"""The events of a Chrome trace of any size, a batch at a time.

msgspec decodes each batch whole. Only a batch that it refuses is picked apart event by event, which
forgives what real profilers write: see `trace_json`.
"""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import msgspec

from stepscope.errors import StepscopeError
from stepscope.store import trace_json

T = TypeVar("T")
Progress = Callable[[float], None]
Read = Callable[[int], bytes]

_BATCH_BYTES = 256 << 10
_LONGEST_ITEM = 64 << 20
_LAST_EVENT_END = re.compile(r"(?<=\})\}(?=\s*\])|\}(?=\s*\n\s*\])")
_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_SEPARATORS = re.compile(r"[\s,]*")
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda name: None)
_WRONG_FIELD = re.compile(r"at `\$\[0\]\.(args\.)?(.+)`$")
_BEFORE_THE_NAME = {"ph", "cat", "name"}
_ESSENTIAL = ("ts", "dur")
_MOST_WRONG_FIELDS = 20
_SHORTEST_PIECE = 8 << 20


class NotATrace(StepscopeError):
    pass


class ByteRange(NamedTuple):
    """A range of a file's bytes, which ends after an event or with the file."""

    start: int = 0
    end: int | None = None


WHOLE = ByteRange()


def pieces(path: Path, most: int) -> list[ByteRange]:
    """Cuts a large trace between its events, so that several processes can read it."""
    size, found = path.stat().st_size if path.is_file() else 0, [WHOLE]
    if (count := min(most, size // _SHORTEST_PIECE)) < 2:
        return found
    with open(path, "rb") as file:
        if not _OPENING.search(file.read(_BATCH_BYTES)):
            return found
        for number in range(1, count):
            at = file.seek(number * size // count)
            if cut := trace_json.BEFORE_AN_EVENT.search(file.read(_BATCH_BYTES)):
                found[-1:] = (
                    ByteRange(found[-1].start, at + cut.start() + 1),
                    ByteRange(at + cut.end()),
                )
    return found


def _as_a_trace(file: BinaryIO, piece: ByteRange) -> Read:
    """Reads the piece with the brackets that it lacks."""
    opening, closing = [b"["] if file.seek(piece.start) else [], [b"]"]

    def read(size: int) -> bytes:
        text = file.read(size if piece.end is None else min(size, piece.end - file.tell()))
        text = opening.pop() + text if opening else text
        return text + closing.pop() if closing and file.tell() == piece.end else text

    return read


class EventStream(Generic[T]):
    def __init__(
        self, path: Path, event_type: type[T], on_progress: Progress, piece: ByteRange = WHOLE
    ) -> None:
        self._path, self._piece = path, piece
        self._on_progress = on_progress
        self._decoder = msgspec.json.Decoder(list[event_type])  # type: ignore[valid-type]
        # These are whole once the last batch has been read.
        self.header: dict[str, Any] = {}
        self.is_bare_array = False
        self.damaged = 0

    def __iter__(self) -> Iterator[list[T]]:
        if not self._path.is_file():
            raise StepscopeError("it is not a regular file")
        start, end = self._piece.start, self._piece.end or self._path.stat().st_size
        with open(self._path, "rb") as raw:
            is_packed = raw.peek(2)[:2] == b"\x1f\x8b"
            read = gzip.GzipFile(fileobj=raw).read if is_packed else _as_a_trace(raw, self._piece)
            try:
                for batch in self._batches(read):
                    yield batch
                    self._on_progress((raw.tell() - start) / (end - start))
            except EOFError:
                raise StepscopeError("it is cut short: its gzip stream ends too early") from None
            except (zlib.error, gzip.BadGzipFile) as error:
                raise StepscopeError(f"its gzip stream is damaged ({error})") from None

    def _batches(self, read: Read) -> Iterator[list[T]]:
        text = self._read_opening(read)
        while True:
            more = read(max(_BATCH_BYTES, len(text)))
            text += more
            events, text, closed = self._decode(text, last=not more)
            yield events
            if closed:
                self._add_to_header(b"{" + (text + read(_LONGEST_ITEM)).lstrip(b", \t\r\n"))
                return
            if not more:
                raise StepscopeError("it is cut short: its list of events never ends")
            if len(text) > _LONGEST_ITEM:
                raise StepscopeError("it is damaged, or has an event of over 64 MiB")

    def _read_opening(self, read: Read) -> bytes:
        text = read(_BATCH_BYTES).removeprefix(codecs.BOM_UTF8)
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise StepscopeError("it is UTF-16. Save it as UTF-8")
        if not text.lstrip().startswith((b"{", b"[")):
            raise StepscopeError("it is not JSON" if text.strip() else "it is empty")
        while not (opening := _OPENING.search(text)):
            if len(text) > _LONGEST_ITEM or not (more := read(len(text))):
                whole = text.rstrip().endswith(b"}")
                raise (NotATrace if whole else StepscopeError)('it has no "traceEvents"')
            text += more
        self.is_bare_array = opening.start() == 0
        head = text[: opening.start()]
        self._add_to_header(head.rstrip(b", \t\r\n") + b"}")
        rank = re.search(rb'"rank":\s*(\d{1,9})', head)
        if rank and "distributedInfo" not in self.header:
            self.header["distributedInfo"] = {"rank": int(rank[1])}
        return text[opening.end() :]

    def _add_to_header(self, text: bytes) -> None:
        inner = text.decode(errors="replace").strip().removeprefix("{").removesuffix("}")
        self.header = trace_json.event_fields(inner) | self.header

    def _decode(self, text: bytes, *, last: bool) -> tuple[list[T], bytes, bool]:
        """Gives the whole events at the start, the rest, and whether their list has ended."""
        boundaries = (
            [] if last else list(trace_json.EVENT_BOUNDARY.finditer(text, max(len(text) - 8192, 0)))
        )
        # A cut inside a string or a nested object cannot pass for JSON.
        for boundary in boundaries[-1:] or (
            [] if last else list(trace_json.EVENT_BOUNDARY.finditer(text))[-1:]
        ):
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                whole = b"".join((b"[", memoryview(text)[: boundary.start() + 1], b"]"))
                return self._decoder.decode(whole), text[boundary.end() :], False
        return self._pick_apart(text, last=last)

    def _pick_apart(self, raw: bytes, *, last: bool) -> tuple[list[T], bytes, bool]:
        text = raw.decode(errors="surrogateescape")
        events: list[T] = []
        at = 0
        while True:
            at = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
            if closed := text.startswith("]", at):
                at += 1
                break
            try:
                event, end = _LENIENT.raw_decode(text, at)
                if isinstance(event, dict) and "name" in event and event.keys() <= _BEFORE_THE_NAME:
                    raise ValueError("a quote and a brace in its name have ended it early")
                at = end
            except (ValueError, RecursionError):
                boundary = trace_json.end_of_event(text, at)
                if boundary is None and last:
                    # Its name may hold what looks like the end, but its time comes later.
                    boundary = _LAST_EVENT_END.search(text, max(text.find('"ts"', at), at))
                if boundary is None:
                    break
                event, at = trace_json.parse_event(text[at : boundary.start() + 1]), boundary.end()
            events += self._typed(event)
        return events, text[at:].encode(errors="surrogateescape"), closed

    def _typed(self, event: object) -> list[T]:
        """Decodes the event without any field that is of the wrong type."""
        for _ in range(_MOST_WRONG_FIELDS if isinstance(event, dict) and event else 0):
            try:
                text = json.dumps([event], ensure_ascii=False).encode(errors="replace")
                return self._decoder.decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                if not (wrong := _WRONG_FIELD.search(str(error))) or wrong[2] in _ESSENTIAL:
                    break
                owner: Any = event
                (owner["args"] if wrong[1] else owner).pop(wrong[2], None)
        self.damaged += 1
        return []
