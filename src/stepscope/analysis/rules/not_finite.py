"""Training that has turned to NaN or infinity: since when, and where the numbers first did."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence, Part
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.finding import Finding, Urgency
from stepscope.analysis.read.numerics import present_name
from stepscope.analysis.rules.rule import Rule, about_values
from stepscope.store.numerics import (
    GRADIENT_STAYS,
    LOSS_STAYS,
    Fault,
    Inspection,
    Streak,
    TensorSummary,
)
from stepscope.store.status import Status
from stepscope.util.wording import counted, named_ranks

_WATCH = '{"start_step": -1, "numerics": "watch"}'
_RESUME = (
    "Once the weights are not finite, the source is gone from the job. Resume from a checkpoint "
    f"from before it, with {_WATCH} in profiler_config.json. That watches cheaply, and keeps the "
    "operator, the line and the inputs of the first bad step."
)
_NOW = "`stepscope capture DIR --numerics` names the operator, while the weights are finite."
_HIDDEN = "Compiled code hides its operators. To see inside, run again with TORCHDYNAMO_DISABLE=1."
_PASSED_OVER = 'The watch passes over large, simple operators. "numerics": true checks them all.'
_MOST_INPUTS = 4
_COUNTED = {"nan": "NaN", "inf": "inf", "-inf": "-inf", "zero": "zero", "negative": "negative"}


@dataclass
class _Onset:
    """What one rank's always-on values say."""

    status: Status
    series: str
    streak: Streak

    @property
    def has_a_gap(self) -> bool:
        """True if steps just before the first bad one were not read."""
        last_good = self.streak.last_good
        return (last_good[0] if last_good else 0) + 1 < self.streak.first_step

    @property
    def began(self) -> tuple[int, str]:
        """Gives the step, and "forward", "backward", or nothing if that is not known."""
        streak, values = self.streak, self.status.values
        if self.series != "loss":
            return streak.first_step, "backward"
        if self.has_a_gap and not streak.had_finite_weights:
            return streak.first_step, ""
        if streak.had_finite_weights is False:
            return streak.first_step - 1, "backward"
        has_a_witness = values is not None and {"grad_norm", "scale"} & values.last.keys()
        is_forward = streak.had_finite_weights or (has_a_witness and streak.last_good)
        return streak.first_step, "forward" if is_forward else ""


class NotFinite(Rule):
    kinds = ("not_finite",)
    needs: tuple[Part, ...] = ("values", "inspections")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        onsets = list(filter(None, map(_onset, evidence.values)))
        faults = [(fault, each) for each in evidence.inspections for fault in each.faults]
        faults = [pair for pair in faults if onsets or _has_done_harm(pair[0])]
        located = [pair for pair in faults if pair[0].phase != "earlier"]
        of_the_run = _of_the_run(onsets, evidence) if onsets else None
        if located or (faults and not of_the_run):
            finding = _of_a_window(*min(located or faults, key=_first_cause), evidence)
            yield finding.with_more(of_the_run.evidence) if of_the_run else finding
        elif of_the_run:
            yield of_the_run

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        if any(finding.kind == "not_finite" for finding in findings):
            return
        for each, fault in [(e, fault) for e in evidence.inspections for fault in e.faults][:1]:
            said = _of_a_window(fault, each, evidence).summary
            yield f"{said}. The weights stayed finite, as when a loss scaler skips a step."


def _onset(status: Status) -> _Onset | None:
    if (values := status.values) is None:
        return None
    loss, norm, scale = map(values.streaks.get, ("loss", "grad_norm", "scale"))
    has_a_scaler = "scale" in values.last
    # A job that ends at its first bad number has no more steps to show.
    fewest = 1 if status.crash else LOSS_STAYS
    if loss and loss.steps >= fewest:
        if norm and norm.first_step < loss.first_step and not has_a_scaler:
            return _Onset(status, "grad_norm", norm)
        return _Onset(status, "loss", loss)
    if scale and float(values.last["scale"]) < thresholds.COLLAPSED_SCALE and scale.steps > 1:
        return _Onset(status, "scale", scale)
    if norm and not has_a_scaler and norm.steps >= (1 if status.crash else GRADIENT_STAYS):
        return _Onset(status, "grad_norm", norm)
    return None


def _of_the_run(onsets: list[_Onset], evidence: Evidence) -> Finding:
    first = min(onsets, key=lambda each: (each.began[0], each.began[1] != "forward"))
    ranks = sorted(each.status.rank for each in onsets if each.began == first.began)
    streak, values, (step, phase) = first.streak, first.status.values, first.began
    assert values is not None
    what = {"loss": "The loss", "grad_norm": "The gradient norm"}.get(first.series)
    since = f"since step {streak.first_step}{_own_number(first.status, streak.first_step)}"
    since += " at the latest" if first.has_a_gap else ""
    summary = f"{what} has not been finite {since}"
    now = f"{what} is {values.last[first.series]}, and has not been finite"
    if what is None:
        summary = f"The loss scale has collapsed: every step has been skipped {since}"
        now = f"The scale is {values.last['scale']}, and has fallen"
    summary += f", first on {named_ranks(ranks)}" if first.status.world_size > 1 else ""
    said = [f"{now} in the last {counted(streak.steps, 'step')} that were read."]
    if streak.last_good:
        said.append(f"At step {streak.last_good[0]} it was {streak.last_good[1]:.4g}.")
    else:
        said.append("No earlier step was read, so it may have begun before.")
    if first.has_a_gap and not phase:
        said.append(
            "The steps between were not read, so forward and backward cannot be told apart."
        )
    elif streak.had_finite_weights is False:
        summary += f": it began in the backward or the update of step {step}"
        said.append("The weights were not finite by then.")
    elif phase:
        summary += f": it began in {phase}"
        if phase == "backward":
            said.append("The loss of that step was still finite.")
    else:
        said.append(
            "The job computes no gradient norm, so it is not known whether it began in that "
            "step's forward or in the backward before it."
        )
    last_good = streak.last_good[0] if streak.last_good else 0
    said.append(_checkpoint(evidence.values, step if phase and not first.has_a_gap else last_good))
    keeps_its_weights = "scale" in values.last or "loss" not in values.streaks
    remedy = f"{_NOW} {_RESUME}" if keeps_its_weights else _RESUME
    return about_values(
        "not_finite", summary, " ".join(said), remedy, ranks, step=streak.first_step
    )


def _own_number(status: Status, step: int) -> str:
    if status.global_step is None or status.global_step == status.step:
        return ""
    return f" (the job's {step + status.global_step - status.step})"


def _checkpoint(statuses: Sequence[Status], bad_step: int) -> str:
    # One that was saved once `bad_step` steps had finished has nothing of that step.
    known = [status.values for status in statuses if status.values]
    saves = {s for each in known for streak in each.streaks.values() for s in streak.saves_before}
    saves = {save for save in saves if save.step <= bad_step}
    overwritten = {path: step for each in known for path, step in each.overwritten.items()}
    names = {save: present_name(save) for save in saves}
    for save, name in names.items():
        if name == save.path and overwritten.get(name, 0) > save.step:
            names[save] = None
    step = max((save.step for save, name in names.items() if name), default=-1)
    said = [
        f"{save.path}, saved before step {save.step}, has since been written over or removed."
        for save in sorted((save for save in saves if save.step > step), key=lambda s: s.step)[-1:]
    ]
    if paths := sorted(name for save, name in names.items() if name and save.step == step):
        folders = sorted({os.path.dirname(path) for path in paths})
        path = " and ".join(paths if len(paths) < 3 else folders[:2])
        said.append(f"The last checkpoint from before it is {path}, saved before step {step}.")
    return " ".join(said) or "No checkpoint was seen to be saved before it."


def _has_done_harm(fault: Fault) -> bool:
    return fault.spoiled_the_weights or fault.phase != "backward" or fault.steps >= GRADIENT_STAYS


def _first_cause(pair: tuple[Fault, Inspection]) -> tuple[bool, int, bool, bool]:
    # A rank that only receives bad gradients has no operator to show.
    fault = pair[0]
    is_lasting = fault.spoiled_the_weights or fault.steps >= LOSS_STAYS
    return not is_lasting, fault.step, fault.phase != "forward", not fault.operator


def _of_a_window(fault: Fault, inspection: Inspection, evidence: Evidence) -> Finding:
    where, rank = classify.where(fault.stack), inspection.rank
    at = f" in {where[0]}" if where else ""
    at += f", in module {fault.module}" if fault.module else ""
    on = f" on rank {rank}" if evidence.has_several_ranks else ""
    opening = f"The numbers first went wrong in step {fault.step}{on}"
    if fault.phase == "earlier":
        summary = f"The weights were not finite before step {fault.step}{on}"
        return about_values(
            "not_finite", summary, f"{_described(fault.output, fault.module)}.", _RESUME, [rank]
        )
    if fault.phase == "update" and fault.operator.endswith(".step"):
        settings = ", ".join(f"{name} {value}" for name, value in fault.settings.items())
        summary = f"{opening}, in {fault.operator}" + (f" in {where[0]}" if where else "")
        said = (
            f"The gradients were finite as backward ended, and no other operator that was checked "
            "shows it. Then "
            f"{_described(fault.output, fault.module)}. Its settings: {settings}."
        )
        remedy = "Lower the learning rate, or look at what else changes the weights or gradients."
        if fault.output and fault.output.dtype == "float16":
            remedy = "Keep the weights in float32 and use autocast: in float16, eps rounds to 0."
    elif not fault.operator:
        summary, said = f"{opening}, in {fault.phase}", "No operator that was checked shows it."
        remedy = _elsewhere(fault, inspection, evidence)
    else:
        in_what = "in the data that reaches" if _is_in_the_data(fault) else "in"
        summary = f"{opening}, {in_what} {_operator(fault)}{at}"
        said, remedy = _about_the_operator(fault, inspection)
    if not fault.steps and not fault.spoiled_the_weights:
        said += " The window ended within that step."
    elif not fault.spoiled_the_weights:
        said += f" The weights were still finite after {counted(fault.steps, 'such step')}."
    finding = about_values(
        "not_finite", summary, said, remedy, [rank], where=where, step=fault.step
    )
    is_lasting = fault.spoiled_the_weights or fault.steps >= min(LOSS_STAYS, inspection.steps)
    return finding if is_lasting else replace(finding, urgency=Urgency.WAS_SURVIVED)


def _is_in_the_data(fault: Fault) -> bool:
    """Tells whether the value was bad before any operator or model had it."""
    is_the_first = fault.phase == "forward" and not fault.module and fault.checked_before is None
    return is_the_first and fault.has_only_data and any(map(_is_spoiled, fault.inputs))


def _operator(fault: Fault) -> str:
    name = fault.operator.strip("_")
    if "CompiledFunction" in name:
        return "the backward of compiled code"
    if fault.phase == "backward":
        plain = name.rpartition("::")[2].rpartition("Backward")[0] or name
        return f"the backward of {plain.lower()} ({name})"
    if fault.phase == "update":
        return f"{name}, between backward and the next forward,"
    return name if " " in name else f"the forward of {name}"


def _about_the_operator(fault: Fault, inspection: Inspection) -> tuple[str, str]:
    shown = sorted(fault.inputs, key=lambda each: not _is_spoiled(each))[:_MOST_INPUTS]
    inputs = "; ".join(_described(each, each.label) for each in shown)
    result = "The gradient that it gives" if fault.phase == "backward" else "Its result"
    said = f"{_described(fault.output, result)}."
    if " " in fault.operator:
        said, remedy = f"{inputs.capitalize()}.", "Clean or leave out that data, before the model."
    else:
        said += f" What it was given: {inputs}." if inputs else ""
        remedy = "Keep its inputs inside its domain and their type's range, as with a clamp or eps."
        if fault.output and fault.output.dtype == "float16":
            remedy += " float16 ends at 65504: compute this part in float32 or bfloat16."
    if "CompiledFunction" in fault.operator:
        remedy = _HIDDEN
    elif " " not in fault.operator and any(map(_is_spoiled, fault.inputs)):
        before = classify.where(fault.checked_before or ())
        remedy = "That input was already bad, so look at where it comes from."
        if fault.checked_before is not None and inspection.met_compiled_code:
            remedy += f" {_HIDDEN}"
        elif fault.checked_before is not None:
            remedy += f" The last check that passed was in {before[0]}." if before else ""
            remedy += f" {_PASSED_OVER}"
    if files := [each.file for each in fault.inputs if each.file]:
        said += f" The inputs are saved in {os.path.dirname(files[0])}."
    return said, remedy


def _elsewhere(fault: Fault, inspection: Inspection, evidence: Evidence) -> str:
    if inspection.met_compiled_code:
        return _HIDDEN
    if fault.phase == "backward" and evidence.has_several_ranks:
        return "The gradient may come from a rank that was not looked at. Capture all ranks."
    if inspection.is_a_watch:
        return _PASSED_OVER
    return "Look at gradient hooks, and at code that changes a tensor outside torch."


def _is_spoiled(summary: TensorSummary) -> bool:
    """Minus infinity may be a mask."""
    if summary.counts is None:
        return not isfinite(float(summary.most))
    return bool(summary.counts["nan"] or summary.counts["inf"])


def _described(summary: TensorSummary | None, name: str) -> str:
    if summary is None:
        return name
    counts = [
        f"{count:,} {word}"
        for key, word in _COUNTED.items()
        if (count := (summary.counts or {}).get(key))
    ]
    # To add 0 takes the sign off a negative zero.
    least, most = float(summary.least) + 0, float(summary.most) + 0
    parts = [f"has {', '.join(counts)}"] if counts else []
    if summary.counts is None or least <= most:
        span = f"is {least:.3g}" if least == most else f"runs from {least:.3g} to {most:.3g}"
        is_mixed = any((summary.counts or {}).get(key) for key in ("nan", "inf", "-inf"))
        parts.append("has NaN" if least != least else f"otherwise {span}" if is_mixed else span)
    return f"{name} ({summary.dtype} {summary.shape}) {' and '.join(parts)}"
