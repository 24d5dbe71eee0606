"""The frames that this process's threads are running.

They are read with no bytecode in between, since that lets other threads run. An audit hook, such
as filelock's, is bytecode too. So only the first operation of each reading raises an audit event.
"""

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile
from types import CodeType, FrameType
from typing import Any

from stepscope.base import gc_pause
from stepscope.errors import StepscopeError
from stepscope.native import proved, thread_states

_FRAMES_CAN_BE_READ = sys.version_info[:3] != (3, 11, 0)
_INSTRUCTION, _GLOBALS = map(operator.attrgetter, ("f_lasti", "f_globals"))
# A function's code, the instruction that it is at, and its module's `__name__`.
Call = tuple[CodeType, int, Any]


@cache
def _code_reader() -> Callable[[FrameType], CodeType]:
    if proved.why_not_this_python():
        return operator.attrgetter("f_code")
    return thread_states.unaudited_code_reader()


def current_stacks(first: Iterable[object] = ()) -> dict[int, list[Call]]:
    """By thread, the innermost call first, as they are once `first` has been gone through.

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
    calls = map(zip, of_each_frame(_code_reader()), of_each_frame(_INSTRUCTION), modules)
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
    """From Python 3.12, a collection starts only between bytecodes, and so needs no guard."""
    if sys.version_info >= (3, 12):
        return []
    return [map(was_on.append, starmap(gc.isenabled, [()])), starmap(gc.disable, [()])]


def _go_through(work: Iterator[Any], gc_was_on: list[bool]) -> None:
    try:
        gc_pause.lifted_unless_due(partial(deque[Any](maxlen=0).extend, work))
    except BaseException:
        if gc_was_on == [True]:
            gc.enable()
        raise


def line_of(code: CodeType, instruction: int) -> int:
    """A loop's last jump has no line of its own, and is where Python lets go of the GIL."""
    earlier = [line for start, _, line in code.co_lines() if line and start <= instruction]
    return earlier[-1] if earlier else code.co_firstlineno
