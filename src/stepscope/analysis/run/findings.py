"""A run's findings: its pauses, its changes of pace, and what is slow in its ordinary steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from stepscope.analysis.findings import registry, sample_rule, user_code
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.metrics import cores, owners
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity, Origin
from stepscope.analysis.model.profile import EVALUATES, Profile, total_us, up_to_the_model
from stepscope.analysis.run import growth
from stepscope.analysis.run.growth import Growth
from stepscope.analysis.run.pace import Change
from stepscope.analysis.run.timeline import COMPILATION, TRAINING, Pause, RunTimeline
from stepscope.base.units import clock, duration, duration_us
from stepscope.store.run_log import Kind

_SMALLEST_SHARE = 0.05
_FEWEST_SAMPLES = 30
_WAITS = (Activity.BACKWARD, Activity.COMMUNICATION)
_PHASES = {
    Activity.LOADER: "data_loading",
    Activity.MODEL: "forward",
    Activity.BACKWARD: "backward",
    Activity.OPTIMIZER: "optimizer",
    Activity.COMMUNICATION: "communication",
    Activity.GARBAGE_COLLECTION: "garbage_collection",
}
_FOR_A_CHANGE = {
    Activity.LOADER: "Check the storage and the data that it reads, and what else uses them.",
    Activity.GARBAGE_COLLECTION: "Look for Python objects that pile up, or call gc.freeze().",
    Activity.WAITING_FOR_GIL: "Look for a thread that began to work then.",
    Activity.COMMUNICATION: "Look at the network, and for a rank that the others wait for.",
}


def about_pauses(timeline: RunTimeline, seconds: Mapping[str, float]) -> list[Finding]:
    wall_s = sum(seconds.values())
    large = [pause for pause in timeline.pauses if seconds[pause.name] >= _SMALLEST_SHARE * wall_s]
    found = [_about_pause(timeline, pause, seconds[pause.name], wall_s) for pause in large]
    again_s = sum(
        sample.us / 1e6
        for key, sample in timeline.samples.items()
        if timeline.part.get(key) == COMPILATION and key[1]
    )
    if again_s >= _SMALLEST_SHARE * wall_s:
        found.append(
            Finding(
                kind="recompilation",
                summary="torch.compile goes on compiling after the first step",
                evidence=f"That has taken {duration(again_s)} of the run's {duration(wall_s)}.",
                remedy="Run with TORCH_LOGS=recompiles to see why, and keep shapes steady.",
                share=round(again_s / wall_s, 4),
                ranks=[timeline.header.rank],
                saving_us=round(1e6 * again_s / max(timeline.steps, 1), 1),
                share_of="run",
            )
        )
    return found


def _about_pause(timeline: RunTimeline, pause: Pause, seconds: float, wall_s: float) -> Finding:
    owner = owners.owners(list(map(up_to_the_model, pause.samples)), timeline.loop.depth)[0]
    kind = user_code.kind_of(replace(owner, samples=pause.samples))
    runs_the_model = any(sample.activity is Activity.MODEL for sample in pause.samples)
    if kind != "checkpoint" and EVALUATES.search(pause.name.lower()):
        kind = "evaluation"
    count, function = timeline.count(pause), pause.function
    own = function is not None and code.origin(function) in (Origin.USER, Origin.PACKAGE)
    where = [code.place(function)] if function and own else []
    where = [p for p in owner.where if where and p.function == where[0].function] or where
    where += [place for place in owner.where if place not in where]
    if pause.lines and pause.caller:
        where = list(dict.fromkeys([code.place(pause.caller), *where]))
    inner = f", most of it in {owner.name}" if owner.where[:1] != where[:1] else ""
    inner *= 2 * owner.us > total_us(pause.samples)
    generates = kind == "user_code" and runs_the_model
    return Finding(
        kind=kind,
        summary=f"Training pauses in {where[0] if own and not pause.lines else pause.name}",
        evidence=f"It took {duration(seconds)} of the run's {duration(wall_s)}: about {count} "
        f"time(s), {duration(seconds / count)} each{inner}.",
        remedy="Run it on larger batches or less often, or in another process beside training."
        if generates
        else user_code.remedy(kind, owner),
        share=round(seconds / wall_s, 4),
        ranks=[timeline.header.rank],
        where=where[:3],
        saving_us=round(1e6 * seconds / max(timeline.steps, 1), 1),
        share_of="run",
    )


def about_long_steps(timeline: RunTimeline, wall_s: float) -> list[Finding]:
    """What makes steps long and is no pause, such as a wait for data that comes now and then."""
    count = sum(period.long_steps for period in timeline.periods)
    ordinary_steps = sum(period.ordinary_steps for period in timeline.periods)
    training = [s for key, s in timeline.samples.items() if timeline.part.get(key) == TRAINING]
    found = []
    for activity, samples in owners.grouped(training, lambda sample: sample.activity).items():
        long = [sample for sample in samples if sample.step == Kind.LONG_STEP]
        usual_us = (total_us(samples) - total_us(long)) / max(ordinary_steps, 1)
        lost_s = (total_us(long) - count * usual_us) / 1e6
        if not count or lost_s < 2 * _SMALLEST_SHARE * wall_s:
            continue
        owner = owners.owners(list(map(up_to_the_model, long)), timeline.loop.depth)[0]
        phase = _PHASES.get(activity, "other")
        found.append(
            Finding(
                kind=phase if phase in ("data_loading", "garbage_collection") else "long_steps",
                summary=f"Some steps take far longer than the rest, in {owner.name}",
                evidence=f"In {count} long step(s), {phase.replace('_', ' ')} took "
                f"{duration(lost_s)} more than usual{owner.inside}"
                f"{sample_rule.doing(owner.samples)}.",
                remedy=_FOR_A_CHANGE.get(
                    activity, "See what those steps do that the others do not."
                ),
                share=round(lost_s / wall_s, 4),
                ranks=[timeline.header.rank],
                where=owner.where,
                saving_us=round(1e6 * lost_s / max(timeline.steps, 1), 1),
                call_path=owner.call_path,
                share_of="run",
            )
        )
    return found


def about_ordinary_steps(timelines: Sequence[RunTimeline], since_step: int) -> list[Finding]:
    """At the present pace."""
    profiles = [(growth.profile_of(each, since_step, inf), each.header.rank) for each in timelines]
    causes = [
        (cause, rank)
        for profile, rank in profiles
        if profile.count >= _FEWEST_SAMPLES
        for cause in registry.causes(SampledSteps(profile))
    ]
    return registry.across_ranks(causes, name_ranks=timelines[0].header.world_size > 1)


def about_changes(
    changes: Sequence[Change], timelines: Sequence[RunTimeline], ranks: list[int], last_step: int
) -> list[Finding]:
    """Also fills in each change's place. A return to an earlier pace is told with the slowdown."""
    found, starts = list[Finding](), [0, *(c.gradual_until_step or c.step for c in changes)]
    for index, change in enumerate(changes):
        slower = change.after_us > change.before_us
        sides = [
            (
                growth.profile_of(each, starts[index], change.step),
                growth.profile_of(
                    each, change.gradual_until_step or change.step, change.until_step or inf
                ),
                each.header.rank,
            )
            for each in timelines
        ]
        sides = [(old, new, rank) if slower else (new, old, rank) for old, new, rank in sides]
        candidates = [
            (grown, rank)
            for quick, slow, rank in sides
            for grown in growth.between(quick, slow)[:1]
            if grown.us > max(grown.noise_us, 0.4 * abs(change.after_us - change.before_us))
        ]
        # The other ranks grow in their wait for the one that is at fault.
        working = [pair for pair in candidates if not _is_a_wait(pair[0])]
        grown, rank = max(working or candidates, key=lambda pair: pair[0].us, default=(None, None))
        if grown is not None:
            change.where, change.rank, change.phase = grown.owner.where, rank, _phase_of(grown)
            alike = [its_rank for each, its_rank in working if each.name == grown.name]
            ranks = alike if 0 < len(alike) < len(timelines) else ranks
        is_a_return = index and not slower and found and found[-1].saving_us is not None
        if not is_a_return:
            quick, slow, _ = next((side for side in sides if side[2] == rank), (None, None, None))
            crowded = quick is not None and slow is not None and _lost_its_core(quick, slow, change)
            found.append(_about_change(change, grown, ranks, last_step, crowded=crowded))
    return found


def _phase_of(grown: Growth) -> str:
    makes_batches = (
        grown.activity is Activity.OTHER and user_code.kind_of(grown.owner) == "data_loading"
    )
    return "data_loading" if makes_batches else _PHASES.get(grown.activity, "other")


def _is_a_wait(grown: Growth) -> bool:
    in_torch = all(s.stack and code.package(s.stack[-1]) == "torch" for s in grown.owner.samples)
    return in_torch and grown.activity in (*_WAITS, Activity.MODEL)


def _lost_its_core(quick: Profile, slow: Profile, change: Change) -> bool:
    waits_us = [cores.states_us(profile)["waiting_for_a_core"] for profile in (quick, slow)]
    return waits_us[1] - waits_us[0] > abs(change.after_us - change.before_us) / 2


def _about_change(
    change: Change, grown: Growth | None, ranks: list[int], last_step: int, *, crowded: bool
) -> Finding:
    more_us, phase = change.after_us - change.before_us, change.phase.replace("_", " ")
    phase = "the loop's own code" if change.phase == "other" else phase
    at = f"{'at' if change.exact else 'near'} step {change.step} ({clock(change.time)})"
    if change.gradual_until_step is not None:
        at = f"little by little, from before step {change.step} ({clock(change.time)})"
    evidence = f"Most of the difference is in {phase}."
    remedy = "Look at what changed then: the data, a schedule in the job, or the machine's load."
    if crowded:
        evidence += " At the slower pace, the training thread waits that long for a core."
        remedy = "Look for other processes or threads that began to use the job's cores then."
        change.where, grown = [], None
    elif grown is not None:
        old, new = (grown.before_us, grown.after_us)[:: 1 if more_us > 0 else -1]
        doing = sample_rule.doing(grown.owner.samples) * (more_us > 0)
        evidence += (
            f" By the samples, {grown.name} went from {duration_us(old)} to {duration_us(new)} a "
            f"step{doing}."
        )
        remedy = _FOR_A_CHANGE.get(grown.activity, remedy)
    else:
        evidence += " The samples single out no function."
    lasted = 1.0
    if change.until is not None and change.until_step is not None:
        evidence += f" That pace held until step {change.until_step} ({clock(change.until)})."
        lasted = (change.until_step - change.step) / max(last_step, 1)
    return Finding(
        kind="slowdown" if more_us > 0 else "speedup",
        summary=f"Steps went from {duration_us(change.before_us)} to "
        f"{duration_us(change.after_us)} {at}" + (f", in {grown.name}" if grown else ""),
        evidence=evidence,
        remedy=remedy if more_us > 0 else "Nothing, unless the earlier pace comes back.",
        share=round(abs(more_us) / max(change.after_us, change.before_us), 4),
        ranks=ranks,
        where=change.where,
        saving_us=round(more_us * lasted, 1) if more_us > 0 else None,
        call_path=grown.owner.call_path if grown else [],
    )
