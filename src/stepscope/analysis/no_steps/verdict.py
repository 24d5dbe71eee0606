"""The findings on processes that were sampled by the clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from msgspec import Struct

from stepscope.analysis.findings import registry, sample_rule
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.metrics import owners, sampled_flame
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity
from stepscope.analysis.model.digest import Flame
from stepscope.analysis.model.profile import share_in, total_us
from stepscope.analysis.no_steps import stuck
from stepscope.analysis.no_steps.profile import TimedProfile
from stepscope.analysis.readers.sources import rank_from_name
from stepscope.analysis.trouble import places
from stepscope.errors import StepscopeError, describe
from stepscope.store import samples
from stepscope.store.ranks import named_ranks
from stepscope.store.samples import State

_FEWEST_SAMPLES = 20
_MOST_PLACES = 30
_LESS_WAITING = 0.25
_SHARE_OF = "working time"


class SampledPlace(Struct):
    name: str
    share: float
    doing: str
    # It computes outside any module, as both a loss and a metric do.
    unclear: bool


class SampledProcess(Struct):
    rank: int
    pid: int
    seconds: float
    count: int
    can_be_judged: bool
    places: list[SampledPlace]
    flame: Flame
    # Where it stood, if the job did not move.
    stack: list[str] = []


@dataclass
class Verdict:
    processes: list[SampledProcess]
    findings: list[Finding]
    notes: list[str]


def judge(paths: Iterable[Path], problems: list[str]) -> Verdict | None:
    """None unless some of the files hold samples without steps."""
    profiles = {}
    for path in filter(Path.exists, paths):
        try:
            if (stored := samples.read(path)).without_steps:
                profiles[rank_from_name(path)] = TimedProfile(stored)
        except (OSError, StepscopeError) as error:
            problems.append(describe(error))
    if not profiles:
        return None
    profiles = dict(sorted(profiles.items()))
    hang = stuck.about_a_hang(profiles)
    ranks_by_note = defaultdict(list)
    for rank, profile in profiles.items():
        for note in [*(() if hang else _caveats(profile)), *profile.stored.notes]:
            ranks_by_note[note].append(rank)
    return Verdict(
        [_summed_up(rank, profile, hangs=bool(hang)) for rank, profile in profiles.items()],
        [hang] if hang else _findings(profiles),
        [
            note if len(ranks) == len(profiles) else f"{named_ranks(ranks).capitalize()}: {note}"
            for note, ranks in ranks_by_note.items()
        ],
    )


def _findings(profiles: Mapping[int, TimedProfile]) -> list[Finding]:
    judged = {rank: each for rank, each in profiles.items() if each.count >= _FEWEST_SAMPLES}
    causes = [
        (cause, rank)
        for rank, profile in judged.items()
        for cause in registry.causes(SampledSteps(profile))
    ]
    found = registry.across_ranks(causes, name_ranks=len(profiles) > 1)
    found += _about_a_slow_rank(judged, found)
    trains = any(profile.trains for profile in profiles.values())
    for finding in found:
        finding.saving_us, finding.share_of = None, _SHARE_OF
        if not trains and finding.summary.startswith("Training "):
            finding.summary = f"The job {finding.summary.removeprefix('Training ')}"
    return sorted(found, key=lambda finding: -finding.share)


def _about_a_slow_rank(profiles: Mapping[int, TimedProfile], known: list[Finding]) -> list[Finding]:
    """One that waits far less than the others, where no finding of its own says why."""
    waiting = {rank: _waiting_share(profile) for rank, profile in profiles.items()}
    if len(waiting) < 2:
        return []
    rank = min(waiting, key=waiting.__getitem__)
    others = median(share for other, share in waiting.items() if other != rank)
    lost = others - waiting[rank]
    if lost < _LESS_WAITING or any(f.ranks == [rank] and f.share > lost / 2 for f in known):
        return []
    return [
        Finding(
            kind="straggler",
            summary=f"The other ranks wait for rank {rank}",
            evidence=f"They wait in torch for {others:.0%} of the time, and it for "
            f"{waiting[rank]:.0%}. Samples do not tell more work from slower work.",
            remedy="Compare its batches and its device with the others'. A capture with --shapes "
            "of the armed job tells which.",
            share=round(lost, 4),
            ranks=[rank],
        )
    ]


def _waiting_share(profile: TimedProfile) -> float:
    waits = [
        sample
        for sample in profile.doing(*code.COMPUTE)
        if sample.state is State.BLOCKED and code.package(sample.stack[-1]) == "torch"
    ]
    return total_us([*waits, *profile.doing(Activity.COMMUNICATION)]) / profile.step_us


def _caveats(profile: TimedProfile) -> Iterator[str]:
    idle_us = total_us(profile.idle)
    if (idle := idle_us / (idle_us + profile.step_us or 1)) > 0.05:
        stacks = owners.grouped(profile.idle, lambda sample: sample.stack).values()
        at = places.at(max(stacks, key=total_us)[0].stack)
        yield f"It waits for work {idle:.0%} of the time{at}. The shares leave that out."
    if profile.count and not profile.doing(Activity.MODEL) and (still := stuck.standing(profile)):
        yield f"It stayed{places.at(still.frames)}. It is stuck there, or needs longer."
    elif profile.stored.outside and not profile.trains:
        yield "No backward pass or optimizer step was seen in these seconds."
    if share_in(profile.samples, State.UNKNOWN) > 0.1:
        yield "The samples do not tell if a thread runs or is blocked, so causes may be missed."
    if profile.settings.device != "CPU":
        yield "The samples are the host's. Time in which the device was busy anyway is no saving."


def _summed_up(rank: int, profile: TimedProfile, *, hangs: bool) -> SampledProcess:
    still = stuck.standing(profile) if hangs else None
    found = []
    for (activity, unclear), same in owners.grouped(
        profile.samples, lambda sample: (sample.activity, sample in profile.unclear)
    ).items():
        kind = "" if unclear or activity is Activity.OTHER else activity.name.lower()
        for owner in SampledSteps(profile).owners(same):
            doing = sample_rule.doing(owner.samples).partition(" is spent ")[2].partition(",")[0]
            words = ", ".join(filter(None, [kind.replace("_", " "), doing]))
            share = round(owner.us / profile.step_us, 4)
            found += [SampledPlace(owner.name, share, words, unclear)] * (share >= 0.01)
    return SampledProcess(
        rank=rank,
        pid=profile.stored.job.pid,
        seconds=round(profile.seconds, 3),
        count=profile.count,
        can_be_judged=profile.count >= _FEWEST_SAMPLES,
        places=sorted(found, key=lambda place: -place.share)[:_MOST_PLACES],
        flame=sampled_flame.build(profile, "At work"),
        stack=[f"{f.function} ({f.file}:{f.line})" for f in (still.frames if still else ())],
    )
