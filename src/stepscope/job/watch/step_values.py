"""Always on: the loss, the gradient norm, the loss scale and the learning rate of each step.

They go into a ring for the monitor. No tensor of the job's is kept, and no device is waited for.
"""

import functools
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from math import isfinite
from time import perf_counter
from typing import Any

from stepscope.errors import describe
from stepscope.job import patching
from stepscope.job.backends import device_access
from stepscope.job.backends.registry import current_backend
from stepscope.job.patching import Patch, patch
from stepscope.job.step_counter import counter, meter
from stepscope.job.step_selection import selection
from stepscope.protocol.shared_memory import VALUE, VALUE_SLOTS, VALUES_AT, ValueKind, Word
from stepscope.store.numerics import Save
from stepscope.util.signal_errors import ignoring, is_the_jobs

_MAILBOX_SLOTS = 512
# Copies from a device may take this share of a step, or this long. A job's first steps, in which
# so much goes wrong, are all read.
_DEVICE_SHARE, _FREE_S, _FIRST_STEPS = 0.0025, 3e-6, 200
# A job that survives many NaN losses has its weights checked for at most this share of the time.
_MOST_SHARE = 0.001
# A module, a name in it that writes a checkpoint, and the place and the name of the path.
_SAVERS = (
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("torch.distributed.checkpoint.filesystem", "_FileSystemWriter.finish", 0, ""),
    ("lightning.fabric.plugins.io.torch_io", "_atomic_save", 1, "filepath"),
    ("lightning_fabric.plugins.io.torch_io", "_atomic_save", 1, "filepath"),
)
# None is ever freed, since that would fail in the child of a fork.
_all_mailboxes: list["_Mailbox"] = []
_pack, _WRITTEN = VALUE.pack_into, Word.VALUES_WRITTEN


@patching.never_compiled
def _write(step: int, series: int, value: float) -> None:
    written = int(meter.words[_WRITTEN])
    _pack(meter.memory, VALUES_AT + written % VALUE_SLOTS * VALUE.size, step, series, value)
    meter.words[_WRITTEN] = written + 1


class _Mailbox:
    """Pinned memory into which a device copies scalars of one type, in its own time.

    A slot holds a value that no job computes until its copy has arrived, so no event is needed.
    """

    def __init__(self, dtype: Any) -> None:
        torch = sys.modules["torch"]
        self._empty = torch.finfo(dtype).min
        self._memory = torch.empty(_MAILBOX_SLOTS, dtype=dtype, device="cpu", pin_memory=True)
        self._slots = self._memory.fill_(self._empty).unbind()
        self._awaited: list[tuple[int, int]] = []
        self._first = 0
        _all_mailboxes.append(self)

    def post(self, series: int, scalar: Any) -> None:
        if (count := len(self._awaited)) < _MAILBOX_SLOTS:
            self._slots[(self._first + count) % _MAILBOX_SLOTS].copy_(scalar, True)
            self._awaited.append((counter.count, series))
        if count % (_MAILBOX_SLOTS // 4) == _MAILBOX_SLOTS // 4 - 1 or count == _MAILBOX_SLOTS:
            self.collect()

    def collect(self) -> None:
        first = self._first
        values = (self._memory.tolist() * 2)[first : first + len(self._awaited)]
        while values and values[-1] == self._empty:
            values.pop()
        for (step, series), value in zip(self._awaited, values, strict=False):
            if value != self._empty:
                _write(step, series, value)
        self._memory[first : first + len(values)].fill_(self._empty)
        self._memory[: max(first + len(values) - _MAILBOX_SLOTS, 0)].fill_(self._empty)
        del self._awaited[: len(values)]
        self._first = (first + len(values)) % _MAILBOX_SLOTS


class StepValueProbe:
    """Its calls come on the training thread."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        torch = sys.modules["torch"]
        self._warn, self._torch, self._tensor = warn, torch, torch.Tensor
        self._has_overrides = torch._C._has_torch_function_unary
        self._unseen = torch._C.DisableTorchFunction
        self._is_profiled = torch._C._autograd._profiler_enabled
        self._dispatch_modes = torch._C._len_torch_dispatch_stack
        self._mailboxes: dict[tuple[Any, Any], _Mailbox | None] = {}
        self._bad_step = self._rate_step = -2
        self._checks_weights_at = self._next_device_step = 0.0
        self._device_step, self._costs_s = -1, deque[float](maxlen=4)
        self._hooked: set[str] = set()
        self._has_failed = False
        self.saves: deque[Save] = deque(maxlen=16)

    @patching.never_compiled
    def note(self, series: int, value: Any) -> None:
        """Notes one value of this step.

        It runs in every step, where each call into code that has gone cold costs much.
        """
        step = counter.count
        try:
            if self._device_step < step < self._next_device_step:
                return
            is_plain = type(value) is self._tensor and not self._has_overrides(value)
            if is_plain and value.is_cpu and value.numel() == 1:
                # A trace, or a dispatch mode of the job's, would take our read for the job's own.
                if not (meter.is_traced or self._is_profiled() or self._dispatch_modes()):
                    _write(step, series, number := value.item())
                    if series == ValueKind.LOSS and not isfinite(number):
                        patching.outside_compiler(self._note_the_weights)
            elif value is not None:
                patching.outside_compiler(self._read, series, value)
            if self._rate_step != step and (driver := selection.driver) is not None:
                self._rate_step = step
                groups = getattr(driver.reference(), "param_groups", None)
                if groups and type(rate := groups[0].get("lr")) is float:
                    _write(step, ValueKind.LEARNING_RATE, rate)
                elif groups:
                    self.note(ValueKind.LEARNING_RATE, rate)
        except Exception as error:
            patching.outside_compiler(self._give_up, error)

    def _would_be_seen(self) -> bool:
        return bool(meter.is_traced or self._is_profiled() or self._dispatch_modes())

    def _read(self, series: int, tensor: Any) -> None:
        if isinstance(tensor, float | int):
            _write(counter.count, series, tensor)
            return
        if device_access.graph_captures_underway or self._would_be_seen():
            return
        began = perf_counter()
        with self._unseen():
            # A part of a sum that is spread over the ranks is not the value.
            if type(tensor).__name__ == "DTensor":
                is_partial = any(each.is_partial() for each in tensor.placements)
                tensor = None if is_partial else tensor._local_tensor
            if type(tensor) is not self._tensor or tensor.numel() != 1:
                return
            if tensor.is_cpu:
                _write(counter.count, series, number := tensor.item())
                if series == ValueKind.LOSS and not isfinite(number):
                    self._note_the_weights()
            elif (mailbox := self._mailbox_for(tensor)) is not None:
                tensor = tensor.detach() if tensor.requires_grad else tensor
                mailbox.post(series, tensor.reshape(()) if tensor.ndim else tensor)
                self._pay(perf_counter() - began)

    def _mailbox_for(self, tensor: Any) -> _Mailbox | None:
        if (key := (tensor.dtype, tensor.device)) not in self._mailboxes:
            is_ours = key[1].type == current_backend().device.lower() and key[0].is_floating_point
            self._mailboxes[key] = _Mailbox(key[0]) if is_ours else None
        return self._mailboxes[key]

    def _pay(self, cost_s: float) -> None:
        # A copy from a device is a launch, so of short steps only some are read.
        if (step := counter.count) != self._device_step:
            self._costs_s.append(0)
            self._device_step = step
        self._costs_s[-1] += cost_s
        allowed_s = max(_FREE_S, _DEVICE_SHARE * meter.words[Word.STEP_S])
        # The least of a few, since the thread may have been interrupted.
        gap = min(self._costs_s) / allowed_s if step > _FIRST_STEPS else 1
        self._next_device_step = step + gap

    def _note_the_weights(self) -> None:
        # At the first bad loss, they tell whether the step before had already gone wrong.
        began, is_first = perf_counter(), counter.count > self._bad_step + 1
        self._bad_step = counter.count
        if is_first and began > self._checks_weights_at:
            torch = self._torch
            weights = [p for p in selection.parameters() if p.requires_grad]
            if weights and all(type(p) is torch.nn.Parameter and p.is_cpu for p in weights):
                whole = (p.detach() for p in weights if p.numel() and p.untyped_storage().nbytes())
                ends = (end for p in whole if p.is_floating_point() for end in (p.amin(), p.amax()))
                _write(counter.count, ValueKind.FINITE_WEIGHTS, all(map(isfinite, ends)))
            self._checks_weights_at = began + (perf_counter() - began) / _MOST_SHARE

    def collect(self) -> None:
        try:
            if not self._would_be_seen():
                with self._unseen():
                    for mailbox in filter(None, self._mailboxes.values()):
                        mailbox.collect()
        except Exception as error:
            self._give_up(error)

    def install(self, undo: ExitStack) -> None:
        """Hooks the calls that save a checkpoint.

        It comes again and again, since a job may import a library only as it first saves.
        """
        if meter.values is None and not self._has_failed:
            meter.values = self
            undo.callback(setattr, meter, "values", None)
        for module, path, place, keyword in _SAVERS:
            *classes, name = path.split(".")
            owner = functools.reduce(_member, classes, sys.modules.get(module))
            if module not in self._hooked and _member(owner, name) is not None:
                self._hooked.add(module)
                undo.callback(self._hooked.discard, module)
                patch(undo, owner, name, functools.partial(self._saving, place, keyword))

    def _saving(self, place: int, keyword: str, applied: Patch) -> Callable[..., Any]:
        @patching.never_compiled
        @functools.wraps(applied.original)
        def save(*args: Any, **kwargs: Any) -> Any:
            result = applied.original(*args, **kwargs)
            if not patching.is_tracing() and applied.on:
                target = args[place] if args[place:] else kwargs.get(keyword)
                patching.outside_compiler(self._note_save, args[0] if args else {}, target)
            return result

        return save

    def _note_save(self, saved: object, target: object) -> None:
        # A lone tensor is no checkpoint. An open file has a name, and a writer has a path.
        try:
            path = getattr(target, "path", target)
            path = path if isinstance(path, str | os.PathLike) else getattr(path, "name", None)
            if isinstance(path, str | os.PathLike) and not isinstance(saved, self._tensor):
                text = os.fsdecode(path)
                text, modified_ns = text if "://" in text else os.path.abspath(text), None
                with ignoring(OSError):
                    # A file that the job still has open may yet be written to.
                    modified_ns = os.stat(text).st_mtime_ns if path is target else None
                self.saves.append(Save(counter.count, text, modified_ns))
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if is_the_jobs(error):
            raise error
        meter.values = None
        if not self._has_failed:
            self._has_failed = True
            self._warn(f"the loss and the gradient norm are no longer read: {describe(error)}")


def _member(owner: object, name: str) -> Any:
    """Passes over a lazy module's `__getattr__`."""
    return getattr(owner, "__dict__", {}).get(name)
