"""Tells the monitor what only the job knows. Any thread may call it, and it takes no lock."""

import _socket
import itertools
import json
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from types import CodeType
from typing import Any, Literal

from stepscope._version import __version__
from stepscope.errors import StepscopeError
from stepscope.job.agent.monitor_start import launch_of
from stepscope.job.backends import ascend, device_access
from stepscope.job.backends.registry import current_backend
from stepscope.job.capture.runner import Runner
from stepscope.job.native import gate_trust, thread_states
from stepscope.job.sampling import stacks
from stepscope.job.sampling.heap_scan import attributes_of
from stepscope.job.sampling.stacks import Call, current_stacks, describe, variable
from stepscope.job.step_counter import counter, meter
from stepscope.job.step_selection import selection
from stepscope.job.watch import launchers
from stepscope.job.watch.job_watch import JobWatch
from stepscope.procfs.memory import worker_pids
from stepscope.protocol.context import Context
from stepscope.protocol.daemon import VARIABLES
from stepscope.protocol.identity import process_group
from stepscope.protocol.messages import (
    AllocatorRefusal,
    FirstStep,
    Hello,
    Message,
    ProcessFacts,
    RecordedCollectives,
    ThreadFrames,
    Threads,
    Update,
    WindowSteps,
)
from stepscope.protocol.notes import in_whole_words
from stepscope.protocol.shared_memory import Word
from stepscope.store import cann_log
from stepscope.store.job_facts import BeforeTheModel
from stepscope.store.samples import Frame, not_too_deep
from stepscope.store.trouble import shortened_stack
from stepscope.util import threads
from stepscope.util.environment import Mode
from stepscope.util.import_hooks import import_times
from stepscope.util.signal_errors import ignoring


class Reporter:
    def __init__(
        self,
        mode: Mode,
        context: Context,
        runner: Runner,
        watch: JobWatch,
        state: Callable[[], str],
    ) -> None:
        self._mode, self._context, self._runner, self._watch = mode, context, runner, watch
        self._state = state
        self._started, self._start_up_run = time.time(), context.run
        self._serials = itertools.count(1)
        self._sent: ProcessFacts | None = None
        self._first_step_is_sent = False
        self.will_train = False
        self.first_step: FirstStep | None = None
        # For a later monitor: the run's name, the watch's config, and the requests that have come.
        self.joined: str | None = None
        self.config: dict[str, Any] | None = None
        self.requests: deque[str] = deque(maxlen=200)

    def note_the_first_model(self) -> None:
        imports = [(Frame(*line, ""), round(s, 3)) for line, s in import_times.finish().items()]
        stack = shortened_stack(stacks.of_this_thread())
        self._before_the_model = BeforeTheModel(imports, stack, time.time())

    def hello(self) -> Hello:
        event_log, script = self._context.event_log, vars(sys.modules["__main__"]).get("__file__")
        return Hello(
            version=__version__,
            start_up_run=self._start_up_run,
            started=self._started,
            launch=launch_of(self._mode),
            program=os.path.join(self._mode.cwd, (getattr(sys, "argv", None) or [""])[0]),
            script=script if isinstance(script, str) else None,
            is_interactive=bool(sys.flags.inspect) or hasattr(sys, "ps1"),
            on_ascend="torch_npu" in sys.modules,
            wants_the_gate_checked=gate_trust.expect_a_check(),
            cann_logs=cann_log.folder_of(os.environ),
            daemon_variables={name: os.environ[name] for name in VARIABLES if name in os.environ},
            gil=thread_states.gil_layout(),
            before_the_model=self._before_the_model,
            update=Update(next(self._serials), self._facts(), first_step=self.first_step),
            run=self.joined,
            config=self.config,
            requests=list(self.requests),
            outcomes=list(event_log.outcomes),
            warnings=list(event_log.warnings),
        )

    def start_over(self) -> None:
        self._sent, self._first_step_is_sent = None, False

    def publish(self, send: Callable[[Message], bool]) -> None:
        """Sends the monitor what is new. What cannot be sent now goes with the next call."""
        meter.words[Word.STEP] = counter.count
        pending, refusals, rows = self._context.event_log.pending, *self._watch.unsent()
        update = Update(next(self._serials), self._facts(), list(pending), device_rows=list(rows))
        update.first_step = None if self._first_step_is_sent else self.first_step
        refusal: AllocatorRefusal | None = next(iter(list(refusals)), None)
        update.refusal = refusal
        has_news = update.events or update.device_rows or update.first_step or refusal
        if (has_news or update.facts != self._sent) and send(update):
            self._sent = update.facts
            self._first_step_is_sent |= update.first_step is not None
            _remove(pending, update.events)
            _remove(rows, update.device_rows)
            _remove(refusals, [refusal])

    def _facts(self) -> ProcessFacts:
        context, backend, state = self._context, current_backend(), self._state()
        return ProcessFacts(
            identity=context.identity,
            state=state,
            will_train=self.will_train,
            has_an_optimizer=selection.has_an_optimizer,
            driver=selection.name,
            newest_optimizer_since=selection.newest_since,
            global_offset=selection.global_offset,
            dtypes=self._watch.dtypes,
            device=backend.device,
            after_a_window=backend.after_a_window,
            backend=None if context.choice is None else context.choice.profiler,
            close=None if context.choice is None else context.choice.close,
            window=self._window(),
            windows_opened=self._runner.windows_opened,
            last_opened=context.last_opened,
            profiled_steps=[replace(steps) for steps in list(context.profiled_steps)],
            children=sorted(worker_pids()),
            crash=self._watch.endings.crash(exiting=state in ("exiting", "exited")),
            signal=launchers.ending_the_job(),
            compiler=self._watch.compiler.known,
            first_work=self._watch.work.first,
            work=self._watch.work.latest,
            runs_npu_monitor=ascend.npu_monitor_is_running(),
            saves=list(self._watch.values.saves) if self._watch.values else [],
        )

    def _window(self) -> WindowSteps | None:
        state = self._runner.state
        if (window := state.open) is not None:
            config = window.request.config
            start = counter.count - window.recorded - (config.warmup - window.warmup_left)
        elif state.pending is not None:
            config, start = state.pending.request.config, state.pending.start
        else:
            return None
        return WindowSteps(window is not None, start, config.warmup + config.most_steps)


def _remove(waiting: deque[Any], sent: list[Any]) -> None:
    for each in sent:
        with ignoring(IndexError, ValueError):  # Another thread has sent it too.
            waiting.remove(each)


_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
_MOST_FRAMES = 20_000
# The code is kept, so that no other can get its address.
_described: dict[tuple[int, int], tuple[Frame, CodeType]] = {}


def read_threads(*, only_training: bool) -> Threads:
    """Answers the monitor's questions about threads, on the link's thread."""
    stacks, training = current_stacks(), meter.thread
    if only_training:
        return Threads([ThreadFrames("", True, _frames(stacks.get(training, [])))])
    names = {thread.ident: thread.name for thread in threads.of_the_job()}
    ours = {thread.ident for thread in threads.running()}
    found = Threads(
        [
            ThreadFrames(names.get(ident, f"thread {ident:#x}"), ident == training, _frames(calls))
            for ident, calls in stacks.items()
            if ident not in ours
        ]
    )
    calls = stacks.get(training, [])
    found.peer, found.handling = _peer(calls), _exception_in_flight()
    found.on_behalf_of = _logged_metric(calls)
    found.batches = 0 if counter.ticked_at else _batches(calls)
    return found


def _frames(calls: list[Call]) -> list[Frame]:
    if len(_described) > _MOST_FRAMES:
        _described.clear()
    frames = []
    for call in reversed(not_too_deep(calls)):
        # As unique as `id`, which would call the job's audit hooks for every frame.
        if (key := (object.__hash__(call[0]), call[1])) not in _described:
            _described[key] = describe(*call), call[0]
        frames.append(_described[key][0])
    return frames


def _exception_in_flight() -> str:
    """Describes the exception in flight, with no call of the job's own `__str__`."""
    found: object = sys._current_exceptions().get(meter.thread)
    error = found[1] if isinstance(found, tuple) else found
    if not isinstance(error, BaseException):
        return ""
    texts = [in_whole_words(text) for text in error.args if type(text) is str]
    return ": ".join([type(error).__name__, *texts[:1]])


def _attributes_of_self(calls: list[Call], function: str) -> dict[str, Any]:
    """Returns the attributes of the object whose method the training thread is in."""
    for call, frame in zip(not_too_deep(calls), reversed(_frames(calls)), strict=True):
        if frame.function == function:
            return attributes_of(variable(meter.thread, call[0], "self")) or {}
    return {}


def _logged_metric(calls: list[Call]) -> str:
    # Lightning reduces a metric after the hook that logged it has returned.
    meta = attributes_of(_attributes_of_self(calls, "_ResultMetric.compute").get("meta")) or {}
    name, hook = meta.get("name"), meta.get("fx")
    is_known = type(name) is type(hook) is str
    return f'"{name}", which {hook} logs with sync_dist=True' if is_known else ""


def _batches(calls: list[Call]) -> int:
    count = _attributes_of_self(calls, "_BaseDataLoaderIter.__next__").get("_num_yielded")
    return count if type(count) is int else 0


def _peer(calls: list[Call]) -> int | None:
    # gloo's flight recorder has no sends and receives.
    if not calls or calls[0][2] != "torch.distributed.distributed_c10d":
        return None
    name = _PEER_ARGUMENTS.get(calls[0][0].co_name)
    peer = None if name is None else variable(meter.thread, calls[0][0], name)
    return peer if type(peer) is int else None


# Calls the job's own torch.distributed store for the monitor, which has no torch.


_ANSWER_WITHIN_S = 3.0


def store_kind() -> Literal["tcp", "other"] | None:
    if process_group() is None:
        return None
    return "other" if _server() is None else "tcp"


class JobStore:
    """A client serves one call at a time, and the job's may wait for ever. So we have our own."""

    def __init__(self) -> None:
        self._client: Any = None
        self._address: tuple[str, int] | None = None

    def call(self, method: str, arguments: list[str | int]) -> str | int | None:
        try:
            store = self._store()
            if sys.modules["torch"].__version__ < (2, 4):
                store = _WithoutCompareSet(store)
            result: bytes | int | None = getattr(store, method)(*arguments)
        except Exception:
            self._client = None
            raise
        return result.decode() if isinstance(result, bytes) else result

    def _store(self) -> Any:
        if (address := _server()) is None:
            return _default_store()
        if self._client is None or address != self._address:
            _knock(*address)
            timeout = timedelta(seconds=_ANSWER_WITHIN_S)
            self._client = process_group().TCPStore(
                *address, is_master=False, timeout=timeout, wait_for_workers=False
            )
            self._address = address
        return self._client


class _WithoutCompareSet:
    """Before torch 2.4, `compare_set` makes its result without the GIL, which can crash the job."""

    def __init__(self, store: Any) -> None:
        self._store, self.add = store, store.add

    def set(self, key: str, text: str) -> None:
        self._store.set(key, text)
        self.add(f"{key}#sets", 1)

    def compare_set(self, key: str, expected: str, text: str) -> Any:
        # It serves our two uses: to read a key that may be absent, and to claim one.
        if not self.add(f"{key}#sets", 0):
            if expected:
                return expected
            if self.add(f"{key}#claims", 1) == 1:
                self.set(key, text)
        return self._store.get(key)


def _default_store() -> Any:
    """Looks the store up for each call, since a reference would keep its server alive past its
    group.
    """
    if (distributed := process_group()) is None:
        raise StepscopeError("the job has ended its process group")
    return distributed.distributed_c10d._get_default_store()


def _server() -> tuple[str, int] | None:
    store = _default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if type(store).__name__ == "TCPStore" else None


def _knock(host: str, port: int) -> None:
    # torch would try a server that has gone again and again, and print each failure.
    name = host.encode()  # For text, Python would import its IDNA codec.
    for family, style, _, _, address in _socket.getaddrinfo(name, port, 0, _socket.SOCK_STREAM):
        probe = _socket.socket(family, style)
        probe.settimeout(_ANSWER_WITHIN_S)
        is_there = probe.connect_ex(address) == 0
        probe.close()
        if is_there:
            return
    raise StepscopeError(f"nothing answers at {host}:{port}")


_NOTHING_ENQUEUED = -1


def dump_flight_recorders() -> RecordedCollectives | None:
    """Returns the collectives that this rank has entered, from torch's flight recorder.

    The recorder of a device keeps a raw pointer to each collective's events until the watchdog
    retires it, and a dump queries them. So where a collective has passed the watchdog by, a dump
    reads freed memory.

    It may block, since it asks the device.
    """
    if (distributed := process_group()) is None:
        return None
    with device_access.graph_capture_held_back() as is_free:
        if not is_free:
            return None
        dumps = [*_of_torch(), *_of_hccl()]
    # gloo's own dump does not say which ranks a group has.
    world = distributed.distributed_c10d._world
    groups = {world.pg_names.get(group): list(r) for group, r in list(world.pg_group_ranks.items())}
    return RecordedCollectives(dumps, {name: ranks for name, ranks in groups.items() if name})


def _of_torch() -> list[str]:
    gloo, nccl = (_dumper("torch", f"_dump_{name}_trace_json") for name in ("fr", "nccl"))
    dumps = [] if gloo is None else [_text(gloo())]
    if nccl is not None and _has_a_watchdog(nccl):
        dumps.append(_text(nccl()))
    return dumps


def _of_hccl() -> list[str]:
    # Unlike NCCL, it also records the collectives of a graph, which no watchdog ever sees.
    as_json = _dumper("torch_npu", "_dump_hccl_trace_json")
    if as_json is None or device_access.graph_was_captured or not _has_a_watchdog(as_json):
        return []
    # It names no collective, and only its pickle has the stacks that do.
    unfinished = pickle.loads(_dumper("torch_npu", "_dump_hccl_trace")(True, True, True))
    return [_text(as_json()), json.dumps({"entries": unfinished.get("entries", [])})]


def _has_a_watchdog(dumper: Any) -> bool:
    """Tells by each group's counters whether a watchdog runs, whichever setting has turned it off.

    To read them is safe.
    """
    groups = json.loads(dumper(False)).get("pg_status") or {}
    return all(int(g["last_enqueued_collective"]) != _NOTHING_ENQUEUED for g in groups.values())


def _dumper(package: str, name: str) -> Any:
    native = getattr(sys.modules.get(package), "_C", None)
    return getattr(getattr(native, "_distributed_c10d", None), name, None)


def _text(dumped: str | bytes) -> str:
    return dumped if isinstance(dumped, str) else dumped.decode(errors="replace")
