"""What a run does between its steps: evaluation, saving, generation, and compiling again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.pause_finder import Pause
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.model.run_parts import COMPILATION
from stepscope.analysis.rules import user_code
from stepscope.analysis.rules.rule import Rule
from stepscope.base.units import duration
from stepscope.classify import Activity, Origin, Purpose

_SMALLEST_SHARE = 0.05
_GROWS, _ENOUGH_FOR_A_TREND = 2, 15
_BESIDE_GENERATION = (
    "Do it for all samples at once, in parallel processes, or for each sample as soon as it is "
    "generated, so that the devices need not wait."
)
_PHASES = {
    Purpose.GENERATION: ("generation", user_code.FOR_GENERATION),
    Purpose.REWARD: ("the reward", _BESIDE_GENERATION),
    Purpose.WEIGHT_TRANSFER: (
        "the transfer of weights",
        "Send the weights from device to device in large buckets, or only an adapter's.",
    ),
}


class Pauses(Rule):
    kinds = (*user_code.KINDS, "recompilation")
    needs = ("run",)

    def find(self, evidence: Evidence, causes: Sequence[Finding]) -> Iterator[Finding]:
        if evidence.run is None or (timeline := evidence.run.timeline) is None:
            return
        seconds, wall_s = timeline.seconds_by_part, evidence.run.summary.wall_s
        for pause in timeline.pauses:
            if seconds[pause.name] >= _SMALLEST_SHARE * wall_s:
                yield _about_a_pause(timeline, pause, seconds[pause.name], wall_s)
        again_s = sum(
            sample.us / 1e6
            for key, sample in timeline.samples.items()
            if timeline.part.get(key) == COMPILATION and key[1]
        )
        if (again_s := min(again_s, seconds.get(COMPILATION, 0))) >= _SMALLEST_SHARE * wall_s:
            yield Finding(
                kind="recompilation",
                summary="torch.compile goes on compiling after the first step",
                evidence=f"That has taken {duration(again_s)} of the run's {duration(wall_s)}.",
                remedy="Run with TORCH_LOGS=recompiles to see why, and keep shapes steady.",
                share=round(again_s / wall_s, 4),
                ranks=[timeline.header.rank],
                saving_us=round(1e6 * again_s / max(timeline.steps, 1), 1),
                share_of="run",
                basis=Basis.RUN,
            )


def _about_a_pause(timeline: RunTimeline, pause: Pause, seconds: float, wall_s: float) -> Finding:
    owner = owners.outer_owners(pause.samples, timeline)[0]
    kind = user_code.kind_of(replace(owner, samples=pause.samples))
    model = [sample for sample in pause.samples if sample.activity is Activity.MODEL]
    purposes = {each for sample in pause.samples for each in classify.purposes(sample.stack)}
    if model and kind != "checkpoint":
        generates = pause.in_every_step or Purpose.GENERATION in purposes
        kind = "user_code" if generates and Purpose.EVALUATION not in purposes else "evaluation"
    count, function = timeline.count(pause), pause.function
    own = function is not None and classify.origin(function) in (Origin.USER, Origin.PACKAGE)
    where = [classify.place(function)] if function and own else []
    where = [p for p in owner.where if where and p.function == where[0].function] or where
    where += [place for place in owner.where if place not in where]
    if pause.lines and pause.caller:
        where = list(dict.fromkeys([classify.place(pause.caller), *where]))
    inner = f", most of it in {owner.name}" if owner.where[:1] != where[:1] else ""
    inner *= 2 * owner.us > total_us(pause.samples)
    often = f": about {count:,} times, {duration(seconds / count)} each" if count > 1 else ""
    found = Finding(
        kind=kind,
        summary=f"Training pauses in {where[0] if own and not pause.lines else pause.name}",
        evidence=f"It took {duration(seconds)} of the run's {duration(wall_s)}{often}{inner}.",
        remedy=user_code.FOR_THE_MODEL
        if kind == "user_code" and model
        else user_code.remedy(kind, owner),
        share=round(seconds / wall_s, 4),
        ranks=[timeline.header.rank],
        where=where[:3],
        saving_us=round(1e6 * seconds / max(timeline.steps, 1), 1),
        share_of="run",
        basis=Basis.RUN,
        # These two need the device's results, so they cannot run ahead of it.
        is_unconfirmed=timeline.lacks_the_device and kind not in ("checkpoint", "evaluation"),
    )
    if pause.purpose is not None:
        (what, remedy), place = _PHASES[pause.purpose], where[0] if own else pause.name
        found = replace_fields(
            found,
            kind="user_code",
            summary=f"Training waits for {what} in {place}",
            remedy=remedy,
            where=where[:3] if own else [classify.place(function), *where[:2]] if function else [],
            is_unconfirmed=False,
            is_in_every_window=True,
        )
    elif kind == "user_code" and any(p.purpose is Purpose.GENERATION for p in timeline.pauses):
        found = replace_fields(found, remedy=_BESIDE_GENERATION)
    if count < _ENOUGH_FOR_A_TREND or (growth := _growth(timeline, pause)) < _GROWS:
        return found
    return found.with_more(
        f"Its cost for a step grew {growth:.1f} times, from the run's first third to its last.",
        f"Look for something that it does again for all earlier steps. {found.remedy}",
    )


def _growth(timeline: RunTimeline, pause: Pause) -> float:
    """Gives 0 unless it grows from each third of the run to the next."""
    periods, costs = [period for period in timeline.periods if period.steps], []
    for third in range(3):
        part = periods[third * len(periods) // 3 : (third + 1) * len(periods) // 3]
        samples = (sample for period in part for sample in period.samples)
        us = sum(sample[3] for sample in samples if timeline.part.get(sample[:3]) == pause.name)
        costs.append(us / max(sum(period.steps for period in part), 1))
    return costs[2] / costs[0] if 0 < 1.2 * costs[0] < costs[1] < costs[2] / 1.2 else 0
