"""All that stepscope knows of one kind of device. Nothing here imports torch or initialises one."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from stepscope.config.model import Choice
from stepscope.errors import StepscopeError
from stepscope.job.patching import Patch, patch
from stepscope.util.signal_errors import ignoring

if TYPE_CHECKING:
    from stepscope.config.model import Config


@dataclass(frozen=True)
class Export:
    """A whole trace file or result folder on local disk."""

    path: Path
    warnings: list[str] = field(default_factory=list)
    # Folders that belong beside it. Their names begin with its own.
    siblings: list[Path] = field(default_factory=list)
    # What it lacks of what was asked for.
    flaw: str | None = None


class Recorder(Protocol):
    """What a window needs from a profiler.

    One window. The first three calls come on the training thread, in this order.
    """

    any_thread_can_cut: bool

    def prepare(self, first_step: int) -> None:
        """Begins the warm-up, which lasts until `first_step`."""

    def record(self, step: int) -> None:
        """Begins to record, with `step` as the first step."""

    def mark(self, step: int) -> None:
        """Ends one step and begin `step`."""

    def can_cut(self, wait_s: float) -> bool:
        """Whether `stop` is safe on the calling thread now, in the middle of a step."""

    def stop(self, *, between_steps: bool) -> None:
        """Stops recording, from whatever state an earlier call reached. Safe to call again."""

    def leave_thread(self) -> None:
        """Removes, on the training thread, what a stop in mid-step had to leave."""

    def forget(self) -> None:
        """Stops recording in the child of a fork, and touches nothing that the parent shares."""

    def export(self, *, keep: bool) -> Export | None:
        """Frees the profiler, and writes if `keep`. It runs on the window's own thread, after
        `stop`.
        """

    def bytes_to_close(self, recorded_bytes: int) -> int:
        """Returns the memory that the window will need, given how much the process has
        grown in it.
        """


_MOST_ALLOCATOR_EVENTS = 200_000


class PartlyParsed(StepscopeError):
    pass


def recorded_nodes() -> int:
    """Gives the sequence number that autograd's next node on this thread will have."""
    return int(sys.modules["torch"]._C._autograd._get_sequence_nr())


def inside_backward() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._current_graph_task_id() != -1


class Backend(ABC):
    # Its name among a window's activities. In lower case, it is torch's device type.
    device: str
    # The module that stands to it as `torch.cuda` does to CUDA.
    runtime_name = ""
    # Manifests give their versions.
    packages: tuple[str, ...] = ("torch",)
    # The switches with which its profiler takes Python's profile hook.
    python_tracer_switches: tuple[str, ...] = ("with_stack",)
    # What a window leaves behind that may slow later steps.
    after_a_window = ""
    writes_while_recording = False
    stop_waits_for_the_device = False
    needs_the_gate = True
    # What must parse its result before `report` can read it, if anything.
    parser: str | None = None
    # For a profiler that is not torch's: a module, and the calls in it that start and stop one.
    user_profiler_calls: tuple[str, str, str] | None = None

    # Detect.

    @property
    def runtime(self) -> Any:
        """Returns torch's module for the device: None on the CPU, and until the job has imported
        it.
        """
        return sys.modules.get(self.runtime_name)

    def in_use(self) -> bool:
        initialised = getattr(self.runtime, "is_initialized", None)
        return initialised is not None and bool(initialised())

    def available(self) -> bool:
        """Tells whether there is a device. Only `doctor` asks, since that may load a driver."""
        return self.runtime is not None and bool(self.runtime.is_available())

    def installed(self) -> bool:
        """Tells, after torch's import, whether this process can ever come to use such a device."""
        return self.runtime is not None

    # Synchronise.

    def synchronize(self) -> None:
        if self.runtime is not None:
            self.runtime.synchronize()

    def capturing_a_graph(self) -> bool:
        capturing = getattr(self.runtime, "is_current_stream_capturing", None)
        return capturing is not None and bool(capturing())

    def devices_in_use(self) -> list[int]:
        return [self.runtime.current_device()]

    def why_no_events(self, of_the_parameters: Any) -> str | None:
        """Says why the watch cannot time the device, if it cannot.

        An event goes to the current device. On another than the job's, it would claim that.
        """
        current, theirs = self.runtime.current_device(), of_the_parameters
        is_another = theirs and theirs.type == self.device.lower() and theirs.index != current
        if is_another or current not in self.devices_in_use():
            return f"the job does not train on its current device, {current}. Call set_device"
        return None

    def unsafe_to_switch(self) -> bool:
        """Whether starting or stopping a profiler on this thread, right now, could harm the job.

        Autograd restores the thread's profiler state after each node, and a device
        synchronisation ruins a graph that is being captured.
        """
        return inside_backward() or self.capturing_a_graph()

    def memory_gauge(self) -> Callable[[], int | None]:
        """Reads the allocator's count for this thread's device, from any thread, with no sync."""
        if (runtime := self.runtime) is None:
            return lambda: None
        index = runtime.current_device()

        def allocated() -> int | None:
            with ignoring(AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
                stats = runtime.memory_stats_as_nested_dict(index)
                return int(stats["allocated_bytes"]["all"]["current"])
            return None

        return allocated

    def retry_gauge(self) -> Callable[[], int]:
        """Reads how often the allocator has had to empty its cache, which waits for the device."""
        runtime = self.runtime
        index = runtime and runtime.current_device()

        def retries() -> int:
            with ignoring(AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
                return int(runtime.memory_stats_as_nested_dict(index)["num_alloc_retries"])
            return 0

        return retries

    def address(self) -> str | None:
        """Names the library that tells this thread's device's health, and the device to it."""
        return None

    def memory_bytes(self) -> int | None:
        """Returns the memory of this thread's device."""
        with ignoring(Exception):
            return int(
                self.runtime.get_device_properties(self.runtime.current_device()).total_memory
            )
        return None

    # The caching allocator, which CUDA and Ascend have alike.

    def _allocator_call(self, name: str) -> Any:
        """Finds the allocator's function of that name, if there is one."""
        native = getattr(sys.modules.get(self.runtime_name.partition(".")[0]), "_C", None)
        return getattr(native, f"_{self.device.lower()}_{name}", None)

    def on_out_of_memory(self, observer: Callable[..., None]) -> None:
        """Attaches an observer to the allocator.

        It gets the device's index and the bytes that were refused, and then other figures.
        """
        if attach := self._allocator_call("attach_out_of_memory_observer"):
            attach(observer)

    def when_initialised(self, call: Callable[[], None]) -> None:
        """Makes the call on the thread that initialises the device, or now if that has happened."""
        if defer := getattr(self.runtime, "_lazy_call", None):
            defer(call)

    def memory_snapshot(self) -> dict[str, Any] | None:
        take = getattr(getattr(self.runtime, "memory", None), "_snapshot", None)
        return None if take is None or not self._allocator_call("memorySnapshot") else dict(take())

    def record_memory_history(self, undo: ExitStack) -> None:
        """Records the allocator's history, unless the job does.

        If the job begins to meanwhile, the history is left to it.
        """
        is_on = self._allocator_call("isHistoryEnabled")
        if is_on is None or is_on():
            return
        memory, ours = self.runtime.memory, [True]
        memory._record_memory_history("all", stacks="python", max_entries=_MOST_ALLOCATOR_EVENTS)

        def leaving_it_to_the_job(applied: Patch) -> Callable[..., Any]:
            def record(*args: Any, **kwargs: Any) -> Any:
                ours.clear()
                return applied.original(*args, **kwargs)

            return record

        stop = memory._record_memory_history
        undo.callback(lambda: ours and stop(None))
        patch(undo, memory, "_record_memory_history", leaving_it_to_the_job)

    # Record.

    @abstractmethod
    def choose(self, config: Config) -> Choice:
        """Says how it would record such a window."""

    @abstractmethod
    def recorder(self, choice: Choice, config: Config, staging: Path) -> Recorder:
        """Makes the recorder for one window, whose trace goes into the local folder `staging`."""

    def python_tracing(self, config: Config) -> list[str]:
        """Lists the switches that are set and take Python's profile hook."""
        return [name for name in self.python_tracer_switches if config.switches[name]]

    def tracer_to_confine(self) -> str | None:
        """Names the library of its Python tracer, if that must be kept to the training thread."""
        from stepscope.job.native import python_tracer

        swaps_states = sys.modules["torch"].__version__ < (2, 12)
        is_unsafe = swaps_states or python_tracer.lets_threads_end_meanwhile()
        return "libtorch_python.so" if is_unsafe else None

    def why_no_python_tracing(self) -> str | None:
        from stepscope.job.native import python_tracer

        return python_tracer.why_unguarded(self.tracer_to_confine())

    def _activities(self, config: Config) -> tuple[tuple[str, ...], list[str]]:
        """Returns the activities that are recorded, and notes on what is asked for in vain."""
        asked = set(config.activities)
        wants_device = not asked or bool(asked - {"CPU"})
        device = [self.device] if self.device != "CPU" and wants_device else []
        cpu = ["CPU"] if not asked or "CPU" in asked or not device else []
        activities, notes = (*cpu, *device), []
        if missing := " or ".join(sorted(asked - set(activities))):
            notes.append(f"this job uses no {missing}; recording {' and '.join(activities)}")
        if unused := [n for n, on in config.switches.items() if getattr(config, n) and not on]:
            notes.append(f"a light window has no operators, so it ignores {', '.join(unused)}")
        return activities, notes

    # Post-process.

    def postprocess(self, trace: Path, config: Config) -> bool:
        """Parses a saved trace, off the training thread.

        Returns whether `report` can read the result.

        It raises `PartlyParsed` where `report` can read some of it.
        """
        return True
