"""Sorts the events of a Chrome trace into kinds, once for each distinct label."""

import re
from functools import lru_cache

import numpy as np

from stepscope.analysis.model import flops, vocabulary
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import DEVICE_KINDS, Kind, Numbering

Place = int | str
# Phase, category, name, process, thread; on Ascend the type of a task and of an mstx event; and the
# collective that a kernel says it is.
Label = tuple[str, str, str, Place, Place, str, str, str]

# By their role, whichever vendor's name stands before it. The first match counts.
_CATEGORIES = {
    "": Kind.BY_PROCESS,
    "cpu_op|operator": Kind.OPERATOR,
    "user_annotation": Kind.RANGE,
    "python_function": Kind.FRAME,
    "gc": Kind.COLLECTION,
    r"(\w+_)?(runtime|driver)": Kind.RUNTIME,
    r"(\w+_)?kernel|mtia_ccp_events|hpu_op": Kind.COMPUTE,
    r"(\w+_)?mem(cpy|set|copy)": Kind.MEMORY,
    "collective_comm": Kind.COMMUNICATION,
    # These repeat other events, or are the profiler's own.
    r"trace|overhead|\w+_user_annotation|\w+_sync|cuda_event|\w+_profiler_range|(en|de)queue": (
        Kind.IGNORED
    ),
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MSTX, _MSTX_STEP = "mstx", re.compile(r"(?:step |ProfilerStep#)(\d{1,18})")
_MOST_REMEMBERED = 200_000


class Labels(dict[Label, int]):
    """Numbers the labels. All that we ignore get 0."""

    def __init__(self) -> None:
        self.kinds = bytearray([Kind.IGNORED])
        self.has_flops, self.is_a_call = bytearray(1), bytearray(1)
        self.processes: dict[Place, str] = {}
        self._numbers = Numbering({("", 0, 0, "", Kind.IGNORED): 0})

    def __missing__(self, label: Label) -> int:
        phase, category, name, process, thread, task, mstx, collective = label
        kind, number = _kind(phase, category, name), 0
        if mstx and kind is Kind.BY_PROCESS:
            kind, task = Kind.RANGE, _MSTX
        elif collective and kind is Kind.COMPUTE and not vocabulary.TORCHS_KERNEL.search(name):
            kind = Kind.COMMUNICATION
        if kind is not Kind.IGNORED:
            name = (
                _ADDRESS.sub("", name) if kind is Kind.FRAME else vocabulary.collective_name(name)
            )
            name = category if kind is Kind.UNKNOWN_CATEGORY else name
            name = "" if kind >= Kind.LAUNCH_FLOW else name
            number = self._numbers[name, process, thread, task, kind]
            if number == len(self.kinds):
                self.kinds.append(kind)
                self.has_flops.append(kind is Kind.OPERATOR and flops.is_counted(name))
                self.is_a_call.append(name.startswith(("gloo:", "hcom_", "record_param_comms")))
            self.is_a_call[number] |= bool(collective)
        # Ascend gives each flow a name of its own.
        if len(self) < _MOST_REMEMBERED:
            self[label] = number
        return number

    def take_over(self, other: "Labels") -> Array:
        """Gives our number for each of the other's."""
        self.processes |= other.processes
        numbers = [self._numbers[key] for key in other._numbers]
        for theirs, ours in enumerate(numbers):
            if ours == len(self.kinds):
                self.kinds.append(other.kinds[theirs])
                self.has_flops.append(other.has_flops[theirs])
                self.is_a_call.append(other.is_a_call[theirs])
        return np.array(numbers, np.int32)

    def resolve(self) -> tuple[list[tuple[str, Kind]], Array, Array, Array]:
        """Gives all names, and each label's name, kind and track. Call it after the last event."""
        names, tracks, rows = Numbering(), Numbering(), []
        marks_steps = any(
            vocabulary.STEP.match(n) and t != _MSTX for n, _, _, t, _ in self._numbers
        )
        for name, process, thread, task, kind in self._numbers:
            if task == _MSTX and (step := _MSTX_STEP.fullmatch(name)):
                name, kind = f"ProfilerStep#{step[1]}", Kind.IGNORED if marks_steps else kind
            if kind is Kind.BY_PROCESS:
                kind = _ascend_kind(self.processes.get(process, ""), name, task)
            # Ascend files a thread's calls into CANN under a process of their own.
            track = (process, thread) if kind in DEVICE_KINDS else thread
            rows.append((names[name, kind], kind, tracks[track]))
        name_of, kind_of, track_of = np.array(rows, np.int32).T
        return list(names), name_of, kind_of.astype(np.uint8), track_of

    def process_of_each(self) -> list[Place]:
        return [process for _, process, *_ in self._numbers]

    @property
    def is_ascend(self) -> bool:
        return "Ascend Hardware" in self.processes.values()


@lru_cache(256)
def _role(category: str) -> Kind:
    found = (kind for role, kind in _CATEGORIES.items() if re.fullmatch(role, category.lower()))
    return next(found, Kind.UNKNOWN_CATEGORY)


def _kind(phase: str, category: str, name: str) -> Kind:
    if phase == "X":
        kind = _role(category)
        if kind is Kind.COMPUTE:
            return vocabulary.kernel_kind(name)
        if vocabulary.COLLECTION.match(name):
            return Kind.COLLECTION
        return Kind.RANGE if kind is Kind.OPERATOR and vocabulary.KNOWN_RANGE.match(name) else kind
    if category in ("fwdbwd", "forward_backward"):
        return Kind.FORWARD_FLOW if phase == "s" else Kind.BACKWARD_FLOW
    if category == "async_npu":
        return Kind.LAUNCH_FLOW if phase == "s" else Kind.KERNEL_FLOW
    if category == "HostToDevice":
        return Kind.SUBMIT_FLOW if phase == "s" else Kind.SUBMITTED_FLOW
    if name.startswith("AI Core Freq"):
        return Kind.CLOCK
    if name == "[memory]":
        return Kind.ALLOCATION
    return Kind.PROCESS_NAME if name == "process_name" else Kind.IGNORED


def _ascend_kind(process: str, name: str, task: str) -> Kind:
    if process == "Ascend Hardware":
        # With no task type, it is the span of an mstx range on that stream.
        return vocabulary.ascend_kind(name, task) if task else Kind.IGNORED
    if process in ("HCCL", "Communication"):
        return Kind.COMMUNICATION if name.startswith("hcom_") else Kind.IGNORED
    is_read = process == "CANN" and vocabulary.CANN_CALL.search(name)
    return Kind.RUNTIME if is_read else Kind.IGNORED
