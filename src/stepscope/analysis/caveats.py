"""Where a figure may mislead."""

import shlex
from collections.abc import Iterator
from statistics import median

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.rules.registry import unmeasured
from stepscope.util.wording import counted, duration_us, shortened

_NOTABLE = 0.15
_LAGGING = 1.25
# The least that recording one operator or Python call costs.
_EVENT_COST_US = 1.0
_DISTORTED = "Host time, small operators and the device's idle time look larger than they are"


def about_the_run(evidence: Evidence) -> Iterator[str]:
    """Says what the run lacks, or what it says about the few steps of a capture."""
    if (run := evidence.run) is None:
        return
    if evidence.about == "run":
        yield from run.notes
        return
    if run.capture_is_not_typical:
        yield (
            "The recorded steps are not typical: those before them took "
            f"{duration_us(run.before_the_capture_us)}, and the run's median is "
            f"{duration_us(run.summary.median_us)}. For the whole run, see: "
            f"stepscope report {shlex.quote(str(run.folder))}"
        )


def caveats(
    evidence: Evidence, ledger: Ledger, findings: list[Finding], digests: list[Digest]
) -> list[str]:
    if evidence.about == "values":
        said = [note for each in evidence.inspections for note in each.notes]
        if any(each.met_compiled_code for each in evidence.inspections):
            said.append("Compiled code hides its operators and modules. Its results are checked.")
        return list(dict.fromkeys(said))
    if evidence.about == "samples":
        return ["In the trace's figures, the whole of it counts as one step."] if digests else []
    hangs = any(finding.kind == "hang" for finding in findings)
    return [
        f"The dumps of {counted(len(each.ranks), 'rank')} show no unfinished collective."
        for each in ([] if hangs else evidence.standstills)
    ] + (_about_traces(digests, ledger) if digests else [])


def _about_traces(digests: list[Digest], ledger: Ledger) -> list[str]:
    said = [note for digest in digests for note in digest.notes]
    said += filter(None, map(about_the_cut, digests))
    # Where it has samples, such a digest holds what its release found in them.
    lacking = (k for d in digests for k in unmeasured(d) if k != "stack_samples" or not d.sampled)
    if kinds := dict.fromkeys(lacking):
        said.append(
            "A digest from an earlier release is read without its trace, so these faults were not "
            f"looked for: {', '.join(kinds).replace('_', ' ')}. Put the trace beside it."
        )
    first = digests[0]
    if first.steps[0].step is None:
        said.append("The trace marks no steps, so the whole of it is taken as one.")
    if first.device is None and not first.has_operators and first.phase_us("communication"):
        said.append(
            "With no operators in the trace, communication includes the backward beside it."
        )
    is_the_hosts = first.device is not None and not first.steps[0].host_phases_us
    if is_the_hosts and first.device and first.device.span_us > _LAGGING * first.steps_us:
        said.append(
            f"The steps took {duration_us(first.steps_us)} on the host, but the device's work took "
            f"{duration_us(first.device.span_us)}. Record more steps for a true step time."
        )
    return [*_overhead(digests, ledger), *dict.fromkeys(said)]


def about_the_cut(digest: Digest) -> str | None:
    if (cut := digest.unfinished_step) is None:
        return None
    where = "" if cut.mostly_in is None else f", mostly in {shortened(cut.mostly_in, 100)}"
    only = digest.steps[-1].step == cut.step
    return (
        f"On rank {digest.rank} the window was cut {duration_us(cut.duration_us)} into step "
        f"{cut.step}{where}. "
        + ("The figures are of that part of it alone." if only else "The figures leave it out.")
    )


def cut_hides_the_answer(digest: Digest) -> bool:
    """Tells whether no step is whole, or the unfinished one was already the longest."""
    cut = digest.unfinished_step
    return cut is not None and cut.duration_us >= max(step.duration_us for step in digest.steps)


def _overhead(digests: list[Digest], ledger: Ledger) -> list[str]:
    step_us = median(step.duration_us for digest in digests for step in digest.steps)
    advice = (
        "; `stepscope capture DIR --light` shows true times" if digests[0].has_operators else ""
    )
    before = [digest.usual_step_us for digest in digests if digest.usual_step_us]
    if usual_us := ledger.step_us if ledger.accounts else median(before or [0]):
        if step_us < (1 + _NOTABLE) * usual_us:
            return []
        return [
            f"Steps took {duration_us(step_us)} while profiled, against {duration_us(usual_us)} "
            f"otherwise. In the trace's tables, {_DISTORTED[0].lower()}{_DISTORTED[1:]}{advice}."
        ]
    events = median(digest.host_events / len(digest.steps) for digest in digests)
    if events * _EVENT_COST_US < _NOTABLE * step_us or not events:
        return []
    return [
        f"The profiler recorded {events:,.0f} host events a step, which costs roughly "
        f"{duration_us(events * _EVENT_COST_US)} or more. {_DISTORTED}{advice}."
    ]
