"""Numbers the stacks that are seen. It keeps code objects, never frames."""

from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

from stepscope.store.samples import Frame, Process

_DEEPEST = 400
_CODE, _INSTRUCTION = attrgetter("f_code"), attrgetter("f_lasti")


class StackTable:
    """Adds what is new to the `frames` and `stacks` of a process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._by_instructions: dict[tuple[int, ...], int] = {}
        self._by_lines: dict[tuple[int, ...], int] = {}
        # The code is kept, so that no other can get its address.
        self._frames: dict[tuple[int, int], tuple[int, CodeType]] = {}
        self._numbers: dict[Frame, int] = {}

    def number(self, frames: list[FrameType]) -> int:
        """The innermost comes first."""
        if len(frames) > _DEEPEST:
            del frames[_DEEPEST // 2 : -_DEEPEST // 2]
        key = (*map(_INSTRUCTION, frames), *map(id, map(_CODE, frames)))
        if (number := self._by_instructions.get(key)) is None:
            lines = tuple(map(self._frame_number, frames, key))[::-1]
            number = self._by_lines.setdefault(lines, len(self._by_lines))
            self._by_instructions[key] = number
            if number == len(self._process.stacks):
                self._process.stacks.append(list(lines))
        return number

    def _frame_number(self, frame: FrameType, instruction: int) -> int:
        key = id(frame.f_code), instruction
        if key not in self._frames:
            described = describe(frame, instruction)
            number = self._numbers.setdefault(described, len(self._numbers))
            if number == len(self._process.frames):
                self._process.frames.append(described)
            self._frames[key] = number, frame.f_code
        return self._frames[key][0]


def describe(frame: FrameType, instruction: int) -> Frame:
    code, module = frame.f_code, frame.f_globals.get("__name__")
    # The jump at the end of a loop has no line of its own, and is where Python lets go of the GIL.
    line = frame.f_lineno if frame.f_lasti == instruction else None
    if line is None:
        earlier = [n for start, _, n in code.co_lines() if n and start <= instruction]
        line = earlier[-1] if earlier else code.co_firstlineno
    name = getattr(code, "co_qualname", None) or _with_its_class(code, frame.f_globals)
    return Frame(name, code.co_filename, line, module if isinstance(module, str) else "")


def _with_its_class(code: CodeType, names: dict[str, Any]) -> str:
    """For Python 3.10."""
    for kind in [value for value in list(names.values()) if issubclass(type(value), type)]:
        method = vars(kind).get(code.co_name)
        if type(method) is type(describe) and method.__code__ is code:
            return f"{kind.__name__}.{code.co_name}"
    return code.co_name
