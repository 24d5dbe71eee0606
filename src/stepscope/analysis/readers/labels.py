"""Sorts the events of a Chrome trace into kinds, once for each distinct label."""

import re

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import Kind, Numbering

Place = int | str
# Phase, category, name, process, thread, and on Ascend the type of a task or of an mstx event.
Label = tuple[str, str, str, Place, Place, str, str]

_CATEGORIES = {
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.RANGE,
    "python_function": Kind.FRAME,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "runtime": Kind.RUNTIME,
    "kernel": Kind.COMPUTE,
    "gpu_memcpy": Kind.MEMORY,
    "gpu_memset": Kind.MEMORY,
    "memcpy": Kind.MEMORY,
    "memset": Kind.MEMORY,
    "gc": Kind.COLLECTION,
    "": Kind.BY_PROCESS,
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MSTX, _MSTX_STEP = "mstx", re.compile(r"(?:step |ProfilerStep#)(\d{1,18})")
_MOST_REMEMBERED = 200_000


class Labels(dict[Label, int]):
    """Numbers the labels. All that we ignore get 0."""

    def __init__(self) -> None:
        self.kinds = bytearray([Kind.IGNORED])
        self.processes: dict[Place, str] = {}
        self._numbers = Numbering({("", 0, 0, "", Kind.IGNORED): 0})

    def __missing__(self, label: Label) -> int:
        phase, category, name, process, thread, task, mstx = label
        kind, number = _kind(phase, category, name), 0
        if mstx and kind is Kind.BY_PROCESS:
            kind, task = Kind.RANGE, _MSTX
        if kind is not Kind.IGNORED:
            name = _ADDRESS.sub("", name) if kind is Kind.FRAME else name
            number = self._numbers[name, process, thread, task, kind]
            if number == len(self.kinds):
                self.kinds.append(kind)
        # Ascend gives each flow a name of its own.
        if len(self) < _MOST_REMEMBERED:
            self[label] = number
        return number

    def resolve(self) -> tuple[list[tuple[str, Kind]], Array, Array, Array]:
        """Once every process has its name: all names, and each label's name, kind and track."""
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
            track = thread if kind <= Kind.FRAME else (process, thread)
            rows.append((names[name, kind], kind, tracks[track]))
        name_of, kind_of, track_of = np.array(rows, np.int32).T
        return list(names), name_of, kind_of.astype(np.uint8), track_of


def _kind(phase: str, category: str, name: str) -> Kind:
    if phase == "X":
        kind = _CATEGORIES.get(category.lower(), Kind.IGNORED)
        if kind is Kind.COMPUTE:
            return vocabulary.kernel_kind(name)
        if vocabulary.COLLECTION.match(name):
            return Kind.COLLECTION
        return Kind.RANGE if kind is Kind.OPERATOR and vocabulary.KNOWN_RANGE.match(name) else kind
    if category == "fwdbwd" and phase == "s":
        return Kind.BACKWARD_FLOW
    if category == "async_npu":
        return Kind.LAUNCH_FLOW if phase == "s" else Kind.KERNEL_FLOW
    if category == "HostToDevice":
        return Kind.SUBMIT_FLOW if phase == "s" else Kind.SUBMITTED_FLOW
    if name == "[memory]":
        return Kind.ALLOCATION
    return Kind.PROCESS_NAME if name == "process_name" else Kind.IGNORED


def _ascend_kind(process: str, name: str, task: str) -> Kind:
    if process == "Ascend Hardware":
        # With no task type, it is the span of an mstx range on that stream.
        return vocabulary.ascend_kind(name, task) if task else Kind.IGNORED
    if process in ("HCCL", "Communication"):
        return Kind.COMMUNICATION if name.startswith("hcom_") else Kind.IGNORED
    return Kind.RUNTIME if process == "CANN" and vocabulary.SYNC.search(name) else Kind.IGNORED
