"""Just enough of protobuf's wire format to read a header.

The protobuf package would do, but training images pin it to releases that exclude each other.
"""

from stepscope.errors import StepscopeError

_MOST_NUMBERS = 1_000_000
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# Field number to its values: numbers, and the places of strings and messages.
Message = dict[int, list[int | slice]]


def damaged(why: str) -> StepscopeError:
    return StepscopeError(f"it is damaged, or is no dump of format 2.0: {why}")


class Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._numbers_left = _MOST_NUMBERS

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        self._numbers_left -= 1
        if self._numbers_left < 0:
            raise damaged(f"its header holds more than {_MOST_NUMBERS} numbers")
        value = shift = 0
        while at < end and shift < 70:
            byte = self._content[at]
            value |= (byte & 127) << shift
            at, shift = at + 1, shift + 7
            if byte < 128:
                return value & (2**64 - 1), at
        raise damaged("a number in its header does not end")

    def message(self, place: slice | None) -> Message:
        fields: Message = {}
        at, end = (0, 0) if place is None else (place.start, place.stop)
        while at < end:
            key, at = self._varint(at, end)
            kind = key & 7
            if key < 8 or kind not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
                raise damaged("its header is not protobuf")
            if kind in (_FIXED64, _FIXED32):
                at += 8 if kind == _FIXED64 else 4
                continue
            value, at = self._varint(at, end)
            fields.setdefault(key >> 3, []).append(
                slice(at, at + value) if kind == _BYTES else value
            )
            at += value * (kind == _BYTES)
        if at > end:
            raise damaged("a field is longer than its header")
        return fields

    def numbers(self, message: Message, field: int) -> tuple[int, ...]:
        """A repeated field, packed or not."""
        found = []
        for value in message.get(field, ()):
            if isinstance(value, int):
                found.append(value)
                continue
            at = value.start
            while at < value.stop:
                number, at = self._varint(at, value.stop)
                found.append(number)
        return tuple(found)

    def text(self, message: Message, field: int) -> str:
        where = place(message, field)
        return "" if where is None else self._content[where][:4096].decode(errors="replace")


def number(message: Message, field: int) -> int:
    value = message.get(field, (0,))[-1]
    if isinstance(value, slice):
        raise damaged("its header has bytes where a number belongs")
    return value


def places(message: Message, field: int) -> list[slice]:
    found = [value for value in message.get(field, ()) if isinstance(value, slice)]
    if len(found) < len(message.get(field, ())):
        raise damaged("its header has a number where bytes belong")
    return found


def place(message: Message, field: int) -> slice | None:
    return places(message, field)[-1] if field in message else None
