"""One gap in the device's work that dwarfs all others."""

from collections.abc import Iterator

import numpy as np

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import IDLE, Ledger
from stepscope.analysis.model.digest import Symptom, micro
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.rules.rule import Rule, of_all_ranks
from stepscope.analysis.rules.trace_rule import Measurements
from stepscope.base.units import duration_us, shortened

_TIMES_THE_NEXT = 10


def measure(measured: Measurements) -> Symptom | None:
    """A single step's gap may come in each, and a loader's or a driver's has a rule of its own."""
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
            + f". That call lies in {', in '.join(calls[1:])}" * (len(calls) > 1),
            remedy="Record a longer stretch, with stacks, to see whether it comes again.",
            share=gap.lost_us / digest.steps_us,
            ranks=[digest.rank],
            where=gap.where,
            saving_us=gap.lost_us / len(digest.steps),
            basis=Basis.TRACE,
            part_of=(IDLE,),
        )
