"""What on the host leaves the device idle, by a trace."""

import re
from collections.abc import Iterator

import numpy as np

from stepscope.analysis import thresholds
from stepscope.analysis.advisers.interruptions import COLLECTOR, COMPILER
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.timeline import NOBODY
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.rule import (
    OF_AN_IDLE_DEVICE,
    Measurements,
    Rule,
    TraceRule,
    of_all_ranks,
)
from stepscope.analysis.trace.device import LONGEST_LAUNCH_NS
from stepscope.util.wording import duration_us, shortened


class DataLoading(TraceRule):
    kind = "data_loading"
    part_of = (IDLE, "data_loading")
    yields_to_samples = True
    summary = "Training waits for data"
    evidence = "{lost} a step goes to fetching batches ({count} a step), with nothing else to do"
    remedy = (
        "A capture with stack samples names the function that makes the batches, and tells "
        "whether more workers would help."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        fetches = trace.named(host, vocabulary.DATA)
        return measured.of_events(host, fetches, measured.phases["data_loading"])


class GarbageCollection(TraceRule):
    kind = "garbage_collection"
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE[::-1])
    yields_to_samples = True
    summary, remedy = COLLECTOR
    evidence = "collections ({count} a step) take {lost}"

    def measure(self, measured: Measurements) -> Symptom | None:
        return measured.of_spans(measured.timeline.trace.collections)


class Recompilation(TraceRule):
    kind = "recompilation"
    part_of = (*OF_AN_IDLE_DEVICE, *COMPUTE[::-1])
    yields_to_samples = True
    summary, remedy = COMPILER
    evidence = "compilations ({count} a step) take {lost}"

    def measure(self, measured: Measurements) -> Symptom | None:
        trace, host = measured.timeline.trace, measured.timeline.host
        return measured.of_spans(host.spans(trace.named(host, vocabulary.COMPILATION)))


class HostSync(TraceRule):
    kind = "host_sync"
    summary = "Host-device syncs drain the device"
    evidence = (
        "syncs ({count} a step) keep the host from getting ahead, so the device waits {lost} for "
        "launches; most come from {culprits}"
    )
    remedy = (
        "Keep values on the device: avoid .item(), .cpu(), boolean masks and printing in the loop, "
        "and copy from pinned memory with non_blocking=True."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        """Measures the idle time that the host's syncs cause.

        Each sync answers for the device's wait for launches, until the next sync.

        Without the syncs, the host would launch sooner by no more than the time that they took.
        """
        timeline, device = measured.timeline, measured.device
        if device is None:
            return None
        host, causes = timeline.host, device.idle_causes
        rows = np.flatnonzero(device.is_sync & timeline.in_steps.holds(host.start))
        if not len(rows := rows[np.argsort(host.end[rows], kind="stable")]):
            return None
        calls = np.where(timeline.outer_call[rows] == NOBODY, rows, timeline.outer_call[rows])
        ends, took = host.end[rows], host.end[rows] - host.start[rows]
        following = Spans(ends, np.append(ends[1:], max(ends[-1], timeline.steps.end[-1])))
        starved = (
            causes.get("host_sync", Spans.of()) | causes.get("host_busy", Spans.of())
        ).within(following)
        weights = np.minimum(starved, took) + 1
        return Symptom(
            micro(min(starved.sum(), host.spans(calls).total)),
            len(rows),
            measured.calls_named(calls, weights),
            measured.places_of_calls(rows, weights),
            measured.module_of(rows, weights),
        )

    def rows(self, symptom: Symptom) -> tuple[str, ...]:
        """Names the ledger's rows that the time comes from.

        Python in the model would run behind the device's work, but for the model's syncs.
        """
        return (IDLE, "python_in_model") if symptom.module else (IDLE,)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        in_trainer = [place.file for place in symptom.where[:1]] == ["transformers/trainer.py"]
        if in_trainer and symptom.culprits[0].startswith("aten::is_nonzero"):
            return self.summary, "Set logging_nan_inf_filter=False, which reads each step's loss."
        return self.summary, self.remedy


_TINY_KERNEL_US = 25


class LaunchBound(TraceRule):
    kind = "launch_bound"
    part_of = (IDLE,)
    summary = "The host cannot launch tiny kernels fast enough"
    evidence = "the device waits {lost} a step for launches, and the median kernel takes {kernel}"
    remedy = (
        "Use a larger batch, torch.compile or graph capture, so that each launch does more work."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        if (device := measured.device) is None:
            return None
        gaps = device.idle_causes.get("host_busy", Spans.of())
        is_short = gaps.end - gaps.start < LONGEST_LAUNCH_NS
        in_the_driver = measured.timeline.host.spans(device.is_a_slow_driver_call)
        return measured.of_spans(Spans(gaps.start[is_short], gaps.end[is_short]) - in_the_driver)

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        return share >= self.smallest_share and 0 < _median_kernel_us(digest) < _TINY_KERNEL_US

    def figures(self, digest: Digest, symptom: Symptom) -> dict[str, str]:
        return super().figures(digest, symptom) | {"kernel": duration_us(_median_kernel_us(digest))}


def _median_kernel_us(digest: Digest) -> float:
    return (digest.device and digest.device.median_kernel_us) or 0


_FEW_CALLS = 3
_ON_ASCEND = "PYTORCH_NPU_ALLOC_CONF"


class DriverCalls(TraceRule):
    kind = "driver_calls"
    part_of = ("host_sync", IDLE)
    summary = "The device waits while the driver allocates and frees memory"
    evidence = "such calls ({count} a step) leave it idle for {lost}; most of it in {culprits}"
    remedy = (
        "Remove any empty_cache() from the loop. Keep shapes steady, or set "
        "expandable_segments:True in the allocator's settings."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        if (device := measured.device) is None:
            return None
        timeline, rows = measured.timeline, np.flatnonzero(device.is_a_slow_driver_call)
        calls = Spans(timeline.host.start[rows], timeline.host.end[rows])
        idle = (device.waits_for_a_launch & timeline.in_steps).within(calls)
        # A long call that sets a library up has many short ones beside it.
        rows, idle = (each[idle > idle.max(initial=0) / 100] for each in (rows, idle))
        names, places = measured.calls_named(rows, idle), measured.places_of_calls(rows, idle)
        return Symptom(micro(idle.sum()), len(rows), names, places)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        steps, call = len(digest.steps), symptom.culprits[0].partition(" ")[0]
        # CANN's libraries set themselves up with allocations, but free nothing.
        if digest.ascend and any("Free" in name for name in symptom.culprits):
            return self.summary, self.remedy.replace("the allocator's settings", _ON_ASCEND)
        if symptom.count >= steps > 1 or (symptom.count > _FEW_CALLS and "alloc" in call.lower()):
            return self.summary, self.remedy
        return (
            f"The device waits for a one-off {call}, as when a library starts",
            "Record later steps, after a warm-up. If it recurs, look for an empty_cache().",
        )


# One gap in the device's work that dwarfs all others.


_TIMES_THE_NEXT = 10


def measure_long_gap(measured: Measurements) -> Symptom | None:
    """Measures one gap in the device's work that dwarfs all others.

    A single step's gap may come in each, and a loader's or a driver's has a rule of its own.
    """
    timeline, device, host = measured.timeline, measured.device, measured.timeline.host
    if device is None or (len(timeline.steps) == 1 and timeline.step_numbers[0] is not None):
        return None
    busy = timeline.device.spans() | timeline.earlier_work
    gaps = Spans(busy.end[:-1], busy.start[1:]) & timeline.in_true_steps
    *_, next_ns, longest_ns = np.sort(np.append([0, 0], lengths := gaps.end - gaps.start))
    least_ns = max(_TIMES_THE_NEXT * next_ns, thresholds.LONG_GAP * timeline.in_true_steps.total)
    if longest_ns <= least_ns:
        return None
    gap = Spans(*(edges[[lengths.argmax()]] for edges in (gaps.start, gaps.end)))
    known = measured.host_phases["data_loading"] | timeline.trace.collections
    if 2 * (gap & (known | host.spans(device.is_a_slow_driver_call))).total > longest_ns:
        return None
    within = np.minimum(host.end, gap.end[0]) - np.maximum(host.start, gap.start[0])
    around = np.flatnonzero(
        (2 * within > longest_ns) & ~timeline.is_step & timeline.on_training_track
    )
    innermost_first = around[np.argsort((host.end - host.start)[around], kind="stable")]
    calls = [timeline.trace.text(name) for name in host.name[innermost_first[:3]]]
    return Symptom(micro(longest_ns), 1, calls, measured.places_in(gap))


class LongGap(Rule):
    kinds = ("long_gap",)
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        """Samples cover more steps, and tell by themselves what is rare."""
        return [] if ledger.accounts else of_all_ranks(_on_each_rank(evidence), evidence)


def _on_each_rank(evidence: Evidence) -> Iterator[Finding]:
    for digest in evidence.traces:
        if (gap := digest.long_gap) is None or any(step.set_apart for step in digest.steps):
            continue
        calls = [shortened(name, 80) for name in gap.culprits]
        doing = f"in {calls[0]}" if calls else "in code that the trace does not show"
        yield Finding(
            kind="long_gap",
            claim="cost",
            summary=f"The device stands still once, for {duration_us(gap.lost_us)}, while the host "
            f"is {doing}",
            evidence="no other gap is a tenth as long, so the FLOP/s and the MFU leave it out"
            + (f". That call lies in {', in '.join(calls[1:])}" if len(calls) > 1 else ""),
            remedy="Record a longer stretch, with stacks, to see whether it comes again.",
            share=gap.lost_us / digest.steps_us,
            ranks=[digest.rank],
            where=gap.where,
            saving_us=gap.lost_us / len(digest.steps),
            basis=Basis.TRACE,
            part_of=(IDLE,),
        )


_CALL = re.compile(r"^SyncBatchNorm(Backward)?$")


class SyncBatchNorm(TraceRule):
    kind = "sync_batch_norm"
    part_of = ("small_collectives", "exposed_communication", "communication", *OF_AN_IDLE_DEVICE)
    summary = "SyncBatchNorm stops every layer for a collective"
    evidence = "calls ({count} a step) keep the device from computing for {lost}"
    remedy = (
        "If each rank's batch is large enough, use plain BatchNorm. If not, give SyncBatchNorm a "
        "process group within the node, or use GroupNorm."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host, kernels = (
            measured.timeline,
            measured.timeline.host,
            measured.timeline.device,
        )
        rows = np.flatnonzero(timeline.trace.named(host, _CALL, Kind.OPERATOR))
        if measured.device is None or not len(rows):
            return None
        calls = host.spans(rows)
        theirs = timeline.trace.of_kind(kernels, Kind.COMMUNICATION) & calls.holds(kernels.launch)
        each = Spans(kernels.start[theirs], kernels.end[theirs])
        exposed = measured.phases["communication"].within(each)
        # The first of a step also waits for late ranks, which another call would then do.
        usual_ns = float(np.median(exposed)) if len(exposed) else 0
        lost_ns = usual_ns * len(exposed) + timeline.lost(
            measured.device.waits_for_a_launch & calls
        )
        places = measured.places_of_calls(rows, host.end[rows] - host.start[rows])
        return Symptom(micro(lost_ns), len(rows), [], places)
