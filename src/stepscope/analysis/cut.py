"""One step of a trace, as a trace of its own."""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stepscope.analysis.files import TraceFile
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import UNKNOWN, Numbering
from stepscope.analysis.read import chrome
from stepscope.analysis.read.chrome import ChromeEvent, exact_time
from stepscope.analysis.read.json_stream import EventStream
from stepscope.errors import StepscopeError
from stepscope.store.files import atomic_file
from stepscope.util.wording import rank_text

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_FLOWS = ("ac2g", "async_cpu_to_gpu", "async_gpu", "async_npu", "HostToDevice")


def cut(source: Path, step: int, target: Path, on_progress: Callable[[float], None]) -> int:
    """Returns the number of events written. An existing file is never replaced."""
    found = TraceStep(source, step, on_progress)
    return write(found.header, found.events(), target)


class TraceStep:
    def __init__(self, source: Path, number: int, on_progress: Callable[[float], None]) -> None:
        (trace,) = chrome.read(source, lambda share: on_progress(share / 3), by_device=False)
        self._sieve = _Sieve(Timeline(trace), number)
        self._stream = EventStream(source, msgspec.Raw, lambda s: on_progress((1 + 2 * s) / 3))
        self.header, self.base_ns, self.start_ns = trace.header, trace.base_ns, self._sieve.start
        if trace.ours:
            self.header["stepscope"] = trace.ours | {
                "first_step": number,
                "steps": 1,
                "partial": False,
            }

    def events(self) -> Iterator[bytes]:
        return (event for batch in self._stream for event in map(self._sieve.keep, batch) if event)


def write(header: dict[str, Any], events: Iterable[bytes], target: Path) -> int:
    if target.exists():
        raise StepscopeError(f"{target} exists. Name another file with -o")
    opening, written = json.dumps(header | {"traceEvents": []}, indent=1).rpartition("]")[0], 0
    with atomic_file(target, replace=False) as file:
        compress = target.suffix == ".gz"
        with gzip.GzipFile("", "wb", 3, file) if compress else nullcontext(file) as output:
            output.write(opening.encode())
            for event in events:
                output.write((b",\n" if written else b"\n") + event)
                written += 1
            output.write(b"\n]}\n")
    return written


class _Sieve:
    """Keeps what the host did in the step, and the device's work that it launched then."""

    def __init__(self, timeline: Timeline, step: int) -> None:
        if step not in timeline.step_numbers:
            steps = rank_text(number for number in timeline.step_numbers if number is not None)
            raise StepscopeError(
                f"it has steps {steps}, not {step}" if steps else "it marks no steps"
            )
        index, device = timeline.step_numbers.index(step), timeline.device
        self.start, self._end = int(timeline.steps.start[index]), int(timeline.steps.end[index])
        moments = np.where(device.launch == UNKNOWN, device.start, device.launch)
        ours = (moments >= self.start) & (moments < self._end)
        self._our_kernels = set(device.start[ours].tolist())
        self._name = f"ProfilerStep#{step}"
        self._decode = msgspec.json.Decoder(ChromeEvent).decode

    def keep(self, raw: msgspec.Raw) -> bytes | None:
        try:
            event = self._decode(raw)
            text = bytes(raw).decode(errors="replace").encode()
        except (msgspec.DecodeError, UnicodeError):
            return None
        if event.ph == "M":
            return text
        if event.name.startswith("ProfilerStep#"):
            return text if event.name == self._name else None
        start = exact_time(event.ts)
        arrives = event.ph == "f" and event.cat in _LAUNCH_FLOWS
        if arrives or event.args.task or event.cat.lower() in _ON_DEVICE:
            return text if start in self._our_kernels else None
        end = start + max(exact_time(event.dur), 0)
        if max(end, start + 1) <= self.start or start >= self._end:
            return None
        if self.start <= start and end <= self._end:
            return text
        # Such as the frame of the training loop, which lasts for the whole trace.
        start, end = max(start, self.start), min(end, self._end)
        stamp = f"{start // 1000}.{start % 1000:03d}"
        times = {"ts": stamp if isinstance(event.ts, str) else float(stamp)}
        return json.dumps(json.loads(text) | times | {"dur": (end - start) / 1000}).encode()


MOST_RANKS = 64


def join(
    traces: Sequence[TraceFile], step: int, target: Path, on_progress: Callable[[float], None]
) -> int:
    """Writes one step of several ranks as one trace. Returns the number of events written."""
    if len(traces) > MOST_RANKS:
        raise StepscopeError(f"a viewer cannot show {len(traces)} ranks. Choose some with --ranks")
    return write({"displayTimeUnit": "ms"}, _events(traces, step, on_progress), target)


def _events(
    traces: Sequence[TraceFile], step: int, on_progress: Callable[[float], None]
) -> Iterator[bytes]:
    # Ranks on different hosts have the same pids, and all ranks have the same ids for flows.
    processes, flows, origin_ns = Numbering(), Numbering(), None
    for index, trace in enumerate(traces):
        on_progress(index / len(traces))
        its, names = TraceStep(Path(trace.path), step, lambda share: None), dict[int, list[str]]()
        shift_ns = its.base_ns - trace.clock_offset_ns
        origin_ns = shift_ns + its.start_ns if origin_ns is None else origin_ns
        for event in map(json.loads, its.events()):
            pid = event["pid"] = 1 + processes[index, str(event.get("pid"))]
            if event.get("ph") == "M" and str(event.get("name")).startswith("process_"):
                details: dict[str, Any] = event.get("args") or {}
                names.setdefault(pid, []).extend(
                    str(details[k]) for k in ("name", "labels") if k in details
                )
                continue
            if "id" in event:
                event["id"] = flows[index, str(event["id"])]
            # A second of room keeps the times of ranks that began earlier above zero.
            moment_ns = exact_time(event.get("ts", 0)) + shift_ns - origin_ns + 10**9
            event["ts"] = 0 if event.get("ph") == "M" else moment_ns / 1000
            names.setdefault(pid, [])
            yield json.dumps(event).encode()
        for pid, given in names.items():
            name = {"name": " ".join([f"rank {trace.rank}", *dict.fromkeys(given)])}
            yield json.dumps({"ph": "M", "name": "process_name", "pid": pid, "args": name}).encode()
