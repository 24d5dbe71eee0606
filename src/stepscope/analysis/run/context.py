"""What the whole run says about the few steps of a capture."""

from statistics import median

from stepscope.analysis.findings.registry import by_saving
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.run.record import Record
from stepscope.analysis.run.timeline import START_UP, TRAINING
from stepscope.analysis.run.verdict import Run
from stepscope.base.units import duration_us

_SMALL_PART = 0.6
_NOT_TYPICAL = 1.3
_STEPS_BEFORE = 30


def for_a_capture(
    record: Record, run: Run, findings: list[Finding], digests: list[Digest]
) -> tuple[list[Finding], list[str]]:
    """The run's findings that dwarf what the capture can show, and notes that say so."""
    pauses = [finding for finding in findings if finding.share_of == "run"]
    training = run.share(TRAINING) / ((1 - run.share(START_UP)) or 1)
    kept, notes = [], []
    if training < _SMALL_PART and pauses:
        kept = pauses
        notes.append(
            f"Training itself is only {training:.0%} of the run since its start-up, so the pauses "
            "between steps count for more than what is slow within one."
        )
    # Three steps can hardly show this, and hundreds can.
    kept += [finding for finding in findings if finding.kind == "moving_imbalance"]
    then_us = _pace_before(record, digests[0])
    if (
        then_us
        and run.median_us
        and max(then_us / run.median_us, run.median_us / then_us) > _NOT_TYPICAL
    ):
        notes.append(
            f"The recorded steps are not typical: those before them took {duration_us(then_us)}"
            f", and the run's median is {duration_us(run.median_us)}. For the whole run, see: "
            f"stepscope report {record.control.path}"
        )
        if then_us < run.median_us:
            kept = [f for f in findings if f in kept or f.kind == "slowdown"]
    return kept, notes


def _pace_before(record: Record, digest: Digest) -> float | None:
    table, first = record.tables.get(digest.rank), digest.steps[0].step
    if table is None or first is None:
        return None
    before = (table.step < first) & (table.step >= first - _STEPS_BEFORE) & ~table.profiled
    return float(median(table["wall_us"][before])) if before.sum() >= _STEPS_BEFORE / 6 else None


def joined(findings: list[Finding], of_the_run: list[Finding]) -> list[Finding]:
    """The run has seen more of a pause than a capture has. A straggler stays the headline."""
    functions = {f.where[0].function for f in of_the_run if f.where and f.share_of == "run"}
    of_the_run = [
        f
        for f in of_the_run
        if f.kind != "moving_imbalance" or f.kind not in {each.kind for each in findings}
    ]
    kept = [f for f in findings if not f.where or f.where[0].function not in functions]
    for straggler in (finding for finding in kept if finding.kind == "straggler"):
        own = [f for f in of_the_run if f.ranks == straggler.ranks and f.share_of == "step"]
        cause = next((f for f in own if (f.saving_us or 0) > (straggler.saving_us or 0) / 2), None)
        if cause is not None and cause.kind != "slowdown" and not straggler.where:
            straggler.where, straggler.call_path = cause.where, cause.call_path
            straggler.evidence += f" {cause.summary}."
            straggler.remedy, of_the_run = cause.remedy, [f for f in of_the_run if f is not cause]
    return by_saving(kept + of_the_run)
