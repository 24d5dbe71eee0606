"""Takes a started Kineto profiler out of torch's hands, so that any thread can end it safely.

torch keeps the profiler's state and callbacks in thread-local slots, and copies both to every
thread that works for that one: autograd's, gloo's, a `torch.jit.fork` task's. The copies share one
node, which points at the state. docs/internals.md has the whole argument.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, chain, starmap
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from stepscope.errors import StepscopeError
from stepscope.job.native import machine_code
from stepscope.util.signal_errors import ignoring
from stepscope.util.unpatched import get_native_id, sleep

_GATES_IN_A_TABLE = 256
_ALIGNMENT = 16


class _Words(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("entered", ctypes.c_uint64),
        ("left", ctypes.c_uint64),
    )


class Callbacks(NamedTuple):
    """The addresses of the functions for a range's start and for its end."""

    start: int
    end: int


_unused: list[tuple[_Words, list[int]]] = []


class Gate:
    """A gate between torch's ranges and a profiler's callbacks, which any thread can close.

    A range copies the addresses of the callbacks when it begins, and calls them when it ends: on
    any thread, and however much later. Kineto's then writes through a raw pointer into its window's
    buffers, provided that any profiler is running. So the addresses that ranges get are a gate's.
    Each window has its own, and a closed one leads nowhere.

    Register `before`, `through` and `after`, in this order, which is how torch calls them.
    """

    def __init__(self) -> None:
        if not _unused:
            _unused.extend(_make_table())
        self._words, routines = _unused.pop()
        self.before, self.through, self.after = map(Callbacks, routines[::2], routines[1::2])
        self._nowhere = _nowhere()
        self.close()

    def open(self, target: Callbacks) -> None:
        self._words.start, self._words.end = target

    def close(self) -> None:
        self._words.start, self._words.end = self._nowhere

    @property
    def in_use(self) -> bool:
        """Whether a thread is between `before` and `after`."""
        left = self._words.left  # First, so that equal counts were equal at one moment.
        return bool(self._words.entered != left)

    @property
    def ranges_seen(self) -> int:
        return int(self._words.entered) // 2


@cache
def _nowhere() -> Callbacks:
    code = machine_code.instructions()
    address = machine_code.executable(code.return_null + code.return_nothing)
    return Callbacks(address, address + len(code.return_null))


def _make_table() -> list[tuple[_Words, list[int]]]:
    table: Any = machine_code.permanent(_Words * _GATES_IN_A_TABLE)
    routines = [routine for words in table for routine in _routines(ctypes.addressof(words))]
    first = machine_code.executable(b"".join(routines))
    addresses = list(accumulate(map(len, routines), initial=first))
    each = len(routines) // len(table)
    return [(words, addresses[i * each : (i + 1) * each]) for i, words in enumerate(table)]


def _routines(words: int) -> list[bytes]:
    code = machine_code.instructions()
    enter = code.load(words + _Words.entered.offset) + code.increment
    leave = code.load(words + _Words.left.offset) + code.increment
    routines = (
        enter + code.return_null,
        enter + code.return_nothing,
        code.load(words + _Words.start.offset) + code.jump,
        code.load(words + _Words.end.offset) + code.jump,
        leave + code.return_null,
        leave + code.return_nothing,
    )
    return [routine + bytes(-len(routine) % _ALIGNMENT) for routine in routines]


_RUN_FOR_NS = 1_000_000


def _wait_a_grace_period(deadline: float) -> None:
    """Waits until every other thread has left the short piece of code that it is in now.

    An allocation looks at the profiler's state directly, not through a callback. That takes well
    under a microsecond, so a thread that has slept, or has run for a millisecond, is past it.
    """
    # Twice, for a thread that slept on malloc's lock, whose holder the first round waits for.
    for _ in range(2):
        threads = set(map(int, os.listdir("/proc/self/task"))) - {get_native_id()}
        running = {thread: ran for thread in threads if (ran := _run_time(thread)) is not None}
        while running := {t: ran for t, ran in running.items() if not _has_moved_on(t, ran)}:
            if time.monotonic() > deadline:
                raise StepscopeError("a thread that may be using the profiler gets no time to run")
            sleep(0.001)


def _has_moved_on(thread: int, ran_ns: int) -> bool:
    now = _run_time(thread)
    return now is None or now - ran_ns >= _RUN_FOR_NS


def _run_time(thread: int) -> int | None:
    """Returns None for a thread that sleeps, or has ended."""
    with ignoring(OSError):
        state = Path(f"/proc/self/task/{thread}/stat").read_bytes().rpartition(b") ")[2][:1]
        if state not in b"SDZX":
            return time.clock_gettime_ns(~thread << 3 | 6)  # Linux's id of its CPU clock.
    return None


_THREAD_INFO = "_ZN3c1020ThreadLocalDebugInfo"
_STATE = "_ZN5torch8profiler4impl17ProfilerStateBase"
_LEAVE_WITHIN_S = 10.0
_UNKNOWN_LAYOUT = "this build of torch lays out its profiler's callbacks in an unknown way"


class SmartPointer(ctypes.Structure):
    """Too large for registers, so ctypes passes the hidden result pointer that C++ expects."""

    _fields_ = (
        ("target", ctypes.c_void_p),
        ("owners", ctypes.c_void_p),
        ("padding", ctypes.c_void_p * 2),
    )


class _Node(ctypes.Structure):
    """c10::ThreadLocalDebugInfo."""

    _fields_ = (
        ("state", ctypes.c_void_p),
        ("owners", ctypes.c_void_p),
        ("kind", ctypes.c_void_p),
        ("parent", ctypes.c_void_p),
    )


class _Callback(ctypes.Structure):
    """at::RecordFunctionCallback."""

    _fields_ = (
        ("start", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("sampling", ctypes.c_double),
        ("switches", ctypes.c_uint64 * 2),
    )


class _Entry(ctypes.Structure):
    _fields_ = (("callback", _Callback), ("enabled", ctypes.c_bool), ("handle", ctypes.c_uint64))


class _Library:
    def __init__(self) -> None:
        library = ctypes.PyDLL("libtorch_cpu.so", os.RTLD_NOLOAD)

        def bind(name: str, result: Any, *arguments: Any) -> Any:
            function = library[name]
            function.restype, function.argtypes = result, arguments
            return function

        address, handle = ctypes.c_void_p, ctypes.c_uint64
        moved = ctypes.POINTER(SmartPointer)
        self.share_node = bind(_THREAD_INFO + "7currentEv", SmartPointer)
        self.set_node = bind(
            _THREAD_INFO + "22_forceCurrentDebugInfoESt10shared_ptrIS0_E", None, moved
        )
        self.push_state = bind(_STATE + "4pushEOSt10shared_ptrIS2_E", None, moved)
        self.remove_own_callback = bind(_STATE + "14removeCallbackEv", None, address)
        self.callbacks = bind("_ZN2at24get_record_function_tls_Ev", address)
        self.set_callbacks = bind(
            "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE", None, address
        )
        self.add_callback = bind(
            "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE", handle, _Callback
        )
        self.remove_callback = bind("_ZN2at14removeCallbackEm", None, handle)


@cache
def _library() -> _Library:
    with ignoring(OSError, AttributeError):
        return _Library()
    raise StepscopeError("this build of torch lacks functions that a safe close needs")


class _Registered(threading.local):
    def __init__(self) -> None:
        self.starts: set[int] = set()


_registered = _Registered()


def _entries() -> list[_Entry]:
    """Returns this thread's callbacks, in place."""
    first, end = (ctypes.c_size_t * 2).from_address(_library().callbacks())
    if (end - first) % ctypes.sizeof(_Entry):
        raise StepscopeError(_UNKNOWN_LAYOUT)
    return [_Entry.from_address(at) for at in range(first, end, ctypes.sizeof(_Entry))]


def callback_handles() -> set[int]:
    return {entry.handle for entry in _entries()}


def has_only_gates() -> bool:
    """Tells whether this thread's ranges call nothing but the three parts of one gate."""
    starts = [entry.callback.start for entry in _entries()]
    return len(starts) == 3 and set(starts) == _registered.starts


def _added_since(handles: set[int]) -> _Entry | None:
    entry = next((entry for entry in _entries() if entry.handle not in handles), None)
    if entry is not None and not (entry.enabled and entry.callback.sampling == 1):
        raise StepscopeError(_UNKNOWN_LAYOUT)
    return entry


def gate_the_end(handles: set[int]) -> Gate | None:
    """Gates the end callback of the job's own profiler, which is the one added since `handles`."""
    if (entry := _added_since(handles)) is None:
        return None
    gate = Gate()
    gate.open(Callbacks(entry.callback.start, entry.callback.end))
    entry.callback.end = gate.through.end
    _library().set_callbacks(_library().callbacks())  # Rebuilds torch's cache of them.
    return gate


def tidy_thread() -> None:
    """Removes what closed windows have left in this thread's slots. It only cost time."""
    library = _library()
    handles = [entry.handle for entry in _entries() if entry.callback.start in _registered.starts]
    list(map(library.remove_callback, handles))  # All or none, so that the counts stay equal.
    _registered.starts.clear()
    newest = library.share_node()
    address = newest.target
    while address and not _Node.from_address(address).state:
        address = _Node.from_address(address).parent
    library.set_node(newest)
    if not address:
        library.set_node(SmartPointer())


def _release(node: SmartPointer) -> None:
    # torch exports no destructor for it, so it passes through this thread's slot.
    list(map(_library().set_node, (node, _library().share_node())))


class ProfilerState:
    """Made on the thread that is about to start the profiler."""

    def __init__(self) -> None:
        self.gate = Gate()
        self._handles = callback_handles()
        self._gated: set[int] = set()
        self._live = True
        self._node, self._view = SmartPointer(), _Node()
        self._state = SmartPointer()
        self._handed_over: list[SmartPointer] = []

    def take_over(self) -> None:
        """Takes the profiler out of torch's hands, as soon as it has started.

        A signal's handler may run after any call here. If it raises, call this again. It may also
        end the window and start another profiler, so each change first looks whether it has.
        """
        library, state = _library(), self._state
        shared = self._node if self._node.target else library.share_node()
        node = _Node.from_address(shared.target or 0)
        if not self._live:
            return
        self._node, self._view = shared, node
        if node.owners:
            # From here on the node only borrows the state, so no other thread can free it.
            state.target, state.owners, node.owners = node.state, node.owners, None
        callbacks = []
        if (entry := _added_since(self._handles | self._gated)) is not None:
            kineto, gate = entry.callback, self.gate
            parts = gate.before, gate.through, gate.after
            callbacks = [_Callback(*part, kineto.sampling, kineto.switches) for part in parts]
            _registered.starts.update(part.start for part in parts)
            gate.open(Callbacks(kineto.start, kineto.end))
        removal = map(library.remove_own_callback, [state.target])
        swap = chain(filter(None, removal), map(library.add_callback, callbacks))
        if self._live:
            self._gated.update(swap)  # No bytecode runs, so it is all or none.

    def revoke(self) -> None:
        """Keeps every thread from beginning to use the state. Any thread may call it."""
        self._live = False
        self.gate.close()
        self._view.state = None

    def wait_until_unused(self) -> None:
        self.revoke()  # Nothing is freed behind an open gate, whatever has failed before.
        deadline = monotonic() + _LEAVE_WITHIN_S
        while self.gate.in_use:
            if monotonic() > deadline:
                raise StepscopeError("a thread of the job is stuck inside the profiler")
            sleep(0.001)
        # libstdc++ counts the owners right after the control block's vtable.
        if (owners := self._node.owners) and ctypes.c_int.from_address(owners + 8).value > 1:
            _wait_a_grace_period(deadline)

    def hand_over(self, stop: Iterator[Any], results: list[Any]) -> bool:
        """Makes the unused state this thread's, where torch's stop looks for it.

        `stop` is run into `results` with no bytecode before it. False if that was done earlier.
        """
        nothing, nowhere = SmartPointer(), _Node()
        node, self._node, self._view = self._node, nothing, nowhere
        _release(node)
        library, state = _library(), self._state
        # Some releases copy the pointer and some move it, so torch gets one that owns nothing.
        push = map(library.push_state, [SmartPointer(state.target)])
        share = map(self._handed_over.append, starmap(library.share_node, [()]))
        steps = chain(filter(None, chain(push, share)), stop)
        if not state.target:
            return False
        state.target = None
        results.extend(steps)
        return True

    @property
    def is_handed_over(self) -> bool:
        return bool(self._state.owners) and not self._state.target

    def release(self) -> None:
        """Frees the state after the stop, under the GIL, since its Python tracer frees Python
        objects.
        """
        while self._handed_over:
            node = self._handed_over.pop()
            _Node.from_address(node.target).owners = self._state.owners
            _release(node)
