"""Corrects the device events of a trace, and says what it did."""

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.spans import Array
from stepscope.analysis.model.trace import UNKNOWN, DeviceEvents, Kind, Trace
from stepscope.base.units import counted, duration_us

# The two clocks may differ by this much.
_SKEW_NS = 1_000_000
# A device may be this far behind the host, or ahead of the first thing that was recorded of it.
_LAG_NS = 60 * 10**9


def check(trace: Trace) -> None:
    if len(trace.device):
        _drop_impossible_starts(trace)
        _shorten_impossible_lengths(trace)
        _find_collectives(trace)
        _drop_tasks_of_collectives(trace)


def _drop_impossible_starts(trace: Trace) -> None:
    device, host = trace.device, trace.host
    if len(host):
        first, last = host.start.min(), host.end.max()
    else:
        first, last = np.sort(device.start)[[len(device) // 4, len(device) * 3 // 4]]
    slack = _LAG_NS + 4 * (last - first)
    wrong = (device.start < first - slack) | (device.start > last + slack)
    if wrong.all():
        trace.notes.append(
            "The device's clock is not the host's, so its work has no step or phase."
        )
        return
    early = (device.launch != UNKNOWN) & (device.start < device.launch - _SKEW_NS) & ~wrong
    if early.mean() > 0.1 and early.sum() > 1:
        lead = duration_us(float((device.launch - device.start)[early].max()) / 1000)
        trace.notes.append(
            f"Kernels begin up to {lead} before their launch, so the device's clock is off. Launch "
            "delays and the causes of idle time are not reliable."
        )
    else:
        wrong |= early
    if wrong.any():
        trace.device = device.take(~wrong)
        trace.notes.append(
            f"{counted(wrong.sum(), 'device event')} with an impossible time, outside the "
            "trace or before "
            "their launch, had to be left out."
        )


def _shorten_impossible_lengths(trace: Trace) -> None:
    """A stream runs its work in order, so no event can outlast one that was launched after it."""
    device = trace.device
    order = np.argsort(device.track, kind="stable")
    this, following = order[:-1], order[1:]
    outlasts = (
        (device.track[this] == device.track[following])
        & (device.launch[this] != UNKNOWN)
        & (device.launch[this] < device.launch[following])
        & (device.end[this] > device.end[following] + _SKEW_NS // 10)
    )
    device.end[this[outlasts]] = device.start[following[outlasts]]
    last = max(device.start.max(), trace.host.end.max(initial=0))
    endless = device.end > last + 10 * _LAG_NS
    device.end[endless] = device.start[endless]
    if count := int(outlasts.sum() + endless.sum()):
        trace.notes.append(
            f"{counted(count, 'device event')} with an impossible length, past later work "
            "on their stream "
            "or past the trace, had to be cut short."
        )


def _find_collectives(trace: Trace) -> None:
    """Goes by the operator that launched a kernel, where the kernel does not say so itself."""
    device, host = trace.device, trace.host
    calls = host.take(trace.named(host, vocabulary.COLLECTIVE))
    found = np.zeros(len(device), bool)
    for track in np.unique(calls.track):
        found |= (device.caller == track) & calls.spans(calls.track == track).holds(device.launch)
    found &= trace.of_kind(device, Kind.COMPUTE) & ~trace.named(device, vocabulary.TORCHS_KERNEL)
    names, which = np.unique(device.name[found], return_inverse=True)
    device.name[found] = trace.add_names([(trace.text(n), Kind.COMMUNICATION) for n in names])[
        which
    ]


def _drop_tasks_of_collectives(trace: Trace) -> None:
    """Ascend lists a collective, and then each of its tasks again."""
    device = trace.device
    whole = trace.named(device, vocabulary.ASCEND_COLLECTIVE)
    if whole.any():
        tasks = trace.of_kind(device, Kind.COMMUNICATION) & ~whole
        trace.device = device.take(~(tasks & device.spans(whole).holds(_middle(device))))


def _middle(device: DeviceEvents) -> Array:
    return np.asarray(device.start + (device.end - device.start) // 2)
