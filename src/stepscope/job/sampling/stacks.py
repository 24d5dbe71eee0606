"""Reads and numbers the stacks of this process's threads. It keeps code objects, never frames."""

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile
from operator import itemgetter
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from stepscope.errors import StepscopeError
from stepscope.job.native import proved, thread_states
from stepscope.store.samples import Frame, Process, not_too_deep
from stepscope.util import gc_hooks

# The frames that this process's threads are running.
#
# They are read with no bytecode in between, since that lets other threads run. An audit hook, such
# as filelock's, is bytecode too. So only the first operation of each reading raises an audit event.


_FRAMES_CAN_BE_READ = sys.version_info[:3] != (3, 11, 0)
_LAST_INSTRUCTION, _GLOBALS = map(operator.attrgetter, ("f_lasti", "f_globals"))
# A function's code, the instruction that it is at, and its module's `__name__`.
Call = tuple[CodeType, int, Any]


@cache
def _code_reader() -> Callable[[FrameType], CodeType]:
    if proved.why_not_this_python():
        return operator.attrgetter("f_code")
    return thread_states.unaudited_code_reader()


def current_stacks(first: Iterable[object] = ()) -> dict[int, list[Call]]:
    """Reads each thread's stack, the innermost call first, once `first` has been gone through.

    No bytecode runs, and so no other thread, from when the frames are made until they are dropped.
    A frame that we held as its function returned would keep the locals alive: tensors, or a view
    that stops a buffer from being closed. The collector is off meanwhile, since a finaliser could
    let go of the GIL and leave a frame half made, which crashes the process.
    """
    if not _FRAMES_CAN_BE_READ:
        raise StepscopeError(
            "Python 3.11.0 can crash when a thread's frames are read; 3.11.1 does not"
        )
    was_on: list[bool] = []
    innermost: dict[int, FrameType] = {}
    idents: list[int] = []
    frames: list[Any] = []
    stacks: list[Any] = []

    def of_each_frame(read: Callable[[Any], Any]) -> Iterator[Iterator[Any]]:
        return map(map, repeat(read), frames)

    firsts = map(repeat, chain.from_iterable(map(dict.values, [innermost])), repeat(1))
    walks = map(accumulate, map(chain, firsts, repeat(repeat("f_back"))), repeat(getattr))
    modules = map(map, repeat(dict.get), of_each_frame(_GLOBALS), repeat(repeat("__name__")))
    calls = map(zip, of_each_frame(_code_reader()), of_each_frame(_LAST_INSTRUCTION), modules)
    work: Iterator[Any] = chain(
        first,
        *_collector_off(was_on),
        map(innermost.update, starmap(sys._current_frames, [()])),
        map(idents.extend, [innermost]),
        map(frames.append, map(list, map(takewhile, repeat(bool), walks))),
        map(stacks.append, map(list, calls)),
        starmap(innermost.clear, [()]),
        starmap(frames.clear, [()]),
        starmap(gc.enable, compress([()], was_on)),
    )
    _go_through(work, was_on)
    return dict(zip(idents, stacks, strict=True))


def variable(thread: int, function: CodeType, name: str) -> object:
    """Reads it from a thread's innermost call of that function, if the thread is still in one.

    No bytecode runs, for the same reasons. Before Python 3.13, the call keeps what its variables
    held until it returns, so no other call's are read.
    """
    was_on: list[bool] = []
    frames: list[Any] = []
    found: list[object] = []
    innermost = map(operator.itemgetter(thread), starmap(sys._current_frames, [()]))
    walk = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    its = compress(frames, map(operator.is_, map(_code_reader(), frames), repeat(function)))
    variables = map(operator.attrgetter("f_locals"), islice(its, 1))
    work: Iterator[Any] = chain(
        *_collector_off(was_on),
        map(frames.extend, [walk]),
        map(found.extend, [map(operator.methodcaller("get", name), variables)]),
        starmap(frames.clear, [()]),
        starmap(gc.enable, compress([()], was_on)),
    )
    _go_through(work, was_on)
    return found[0] if found else None


def _collector_off(was_on: list[bool]) -> list[Iterator[None]]:
    # From Python 3.12, a collection starts only between bytecodes, and so needs no guard.
    if sys.version_info >= (3, 12):
        return []
    return [map(was_on.append, starmap(gc.isenabled, [()])), starmap(gc.disable, [()])]


def _go_through(work: Iterator[Any], gc_was_on: list[bool]) -> None:
    try:
        gc_hooks.lifted_unless_due(partial(deque[Any](maxlen=0).extend, work))
    except BaseException:
        if gc_was_on == [True]:
            gc.enable()
        raise


def line_of(code: CodeType, instruction: int) -> int:
    """Returns the line of an instruction.

    A loop's last jump has no line of its own, and is where Python lets go of the GIL.
    """
    earlier = [line for start, _, line in code.co_lines() if line and start <= instruction]
    return earlier[-1] if earlier else code.co_firstlineno


# Numbers the stacks that are seen. It keeps code objects, never frames.


_CODE, _INSTRUCTION = itemgetter(0), itemgetter(1)
# As unique as `id`, which would call the job's audit hooks for every frame.
_address_hash = object.__hash__


class StackTable:
    """Adds what is new to the `frames` and `stacks` of a process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._by_instructions: dict[tuple[int, ...], int] = {}
        self._by_lines: dict[tuple[int, ...], int] = {}
        # The code is kept, so that no other can get its address.
        self._frames: dict[tuple[int, int], tuple[int, CodeType]] = {}
        self._numbers: dict[Frame, int] = {}

    def number(self, frames: list[Call]) -> int:
        """Numbers a stack whose innermost call comes first."""
        frames = not_too_deep(frames)
        key = (*map(_INSTRUCTION, frames), *map(_address_hash, map(_CODE, frames)))
        if (number := self._by_instructions.get(key)) is None:
            lines = tuple(map(self._frame_number, frames))[::-1]
            number = self._by_lines.setdefault(lines, len(self._by_lines))
            self._by_instructions[key] = number
            if number == len(self._process.stacks):
                self._process.stacks.append(list(lines))
        return number

    def _frame_number(self, call: Call) -> int:
        key = _address_hash(call[0]), call[1]
        if key not in self._frames:
            described = describe(*call)
            number = self._numbers.setdefault(described, len(self._numbers))
            if number == len(self._process.frames):
                self._process.frames.append(described)
            self._frames[key] = number, call[0]
        return self._frames[key][0]


def of_this_thread() -> list[Frame]:
    """Returns this thread's stack, the outermost call first."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return [describe(f.f_code, f.f_lasti, f.f_globals.get("__name__")) for f in frames][::-1]


def describe(code: CodeType, instruction: int, module: object) -> Frame:
    module = module if isinstance(module, str) else ""
    name = getattr(code, "co_qualname", None)
    name = name or _with_its_class(code, getattr(sys.modules.get(module), "__dict__", {}))
    return Frame(name, code.co_filename, line_of(code, instruction), module)


def _with_its_class(code: CodeType, names: dict[str, Any]) -> str:
    """Adds its class to a method's name, which Python 3.10 does not record."""
    for kind in [value for value in list(names.values()) if issubclass(type(value), type)]:
        method = vars(kind).get(code.co_name)
        if type(method) is type(describe) and method.__code__ is code:
            return f"{kind.__name__}.{code.co_name}"
    return code.co_name
