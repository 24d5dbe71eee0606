"""Orders the findings of all rules, so that one report never contradicts itself.

It joins what several ranks share, drops what another finding explains, keeps the savings within a
step, and turns what is small or welcome into notes. It goes by a finding's fields, never its words.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean

from msgspec.structs import replace

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.finding import SMALLEST_SHARE, Basis, Finding, Urgency
from stepscope.classify import place
from stepscope.store.ranks import named_ranks

_MOST_SLOWDOWNS = 5
# What is left of a cause beside the straggler that it explains must be this large.
_SMALLEST_REST = 0.15
_HOLD_OTHERS_UP = ("straggler", "pipeline_stage")
_UNEVEN_WORK = (*_HOLD_OTHERS_UP, "moving_imbalance", "pipeline_bubble")
_MAY_BE_A_WAIT = ("user_code", "python_in_model")
_MAY_BE_FOR_A_ROLE = (
    *_MAY_BE_A_WAIT,
    "data_loading",
    "exposed_communication",
    "long_steps",
    "waiting_for_thread",
    "evaluation",
)
_OF_A_WINDOW = (Basis.COLLECTIVES, Basis.WINDOW_SAMPLES, Basis.TRACE)


def rank(findings: Sequence[Finding], evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """Gives the findings, the most urgent and then the largest first, and notes."""
    found = [f for f in findings if not f.is_unconfirmed]
    explained_us = sum(sorted(_us(f) for f in found if f.basis in _OF_A_WINDOW)[-1:])
    found = [f for f in found if _is_asked_for(f, evidence, explained_us)]
    notes = [f"{f.summary}. {f.evidence}" for f in found if f.is_a_note]
    found = _without_what_another_role_explains([f for f in found if not f.is_a_note], evidence)
    found = _without_what_a_hang_explains(found)
    found = _without_what_a_slow_rank_explains(_without_weaker_imbalances(found))
    found = _one_for_each_cause(list(_joined_across_ranks(found, evidence.has_several_ranks)))
    found = list(_within_a_step(sorted(_without_explained_time(found), key=_order), evidence))
    kept, slowdowns = [], 0
    for finding in sorted(found, key=_order):
        slowdowns += finding.kind == "slowdown"
        if finding.share < SMALLEST_SHARE:
            notes.append(
                f"{finding.summary}, but under {SMALLEST_SHARE:.0%} is to be gained there."
            )
        elif finding.kind != "slowdown" or slowdowns <= _MOST_SLOWDOWNS:
            kept.append(finding)
    if slowdowns > _MOST_SLOWDOWNS:
        notes.append(f"Of {slowdowns} slowdowns, the {_MOST_SLOWDOWNS} largest are findings.")
    return kept, notes


def suspects(findings: Sequence[Finding], evidence: Evidence) -> list[Finding]:
    """Gives what would be a finding if the device idled meanwhile. No saving is known."""
    if any(digest.device for digest in evidence.traces) or any(f.kind == "hang" for f in findings):
        return []
    found = [replace(f, is_unconfirmed=False) for f in findings if f.is_unconfirmed]
    return [replace(each, saving_us=None) for each in rank(found, evidence)[0]]


def _order(finding: Finding) -> tuple[int, float, int, float]:
    """Of two that save as much, the one on better evidence comes first."""
    has_saving = finding.saving_us is not None
    return finding.urgency, -(finding.saving_us or 0), finding.basis * has_saving, -finding.share


def _is_asked_for(finding: Finding, evidence: Evidence, explained_us: float) -> bool:
    """The report on a capture has only those findings of its run that dwarf what it can show.

    `explained_us` is the largest saving that the capture itself has found.
    """
    run = evidence.run
    if evidence.about == "run" or run is None or finding.basis not in (Basis.RUN, Basis.PAST):
        return True
    if finding.share_of == "run":
        return run.is_mostly_pauses or finding.is_in_every_window
    if finding.kind != "slowdown":
        return False
    if run.lost_before_the_capture_us > 2 * explained_us:
        return True
    # To a trace, a device that has slowed looks as healthy as any busy one.
    is_the_devices = run.summary.changes[-1].cause in ("device_work", "device_speed")
    return run.capture_came_in_quicker_steps or (is_the_devices and finding.basis is Basis.RUN)


def _without_what_another_role_explains(found: list[Finding], evidence: Evidence) -> list[Finding]:
    """The trainers' own findings would blame the place where they wait."""
    if (Basis.ANOTHER_ROLE, Urgency.HAS_STOPPED_THE_JOB) in {(f.basis, f.urgency) for f in found}:
        found = [f for f in found if f.basis is not Basis.ENDING]
    if evidence.roles is None or not any(f.basis is Basis.ROLES for f in found):
        return found
    places = (place(frame) for stack in evidence.roles.stacks_of_the_wait for frame in stack)
    waits_in = {(each.file, each.function) for each in places}

    def is_the_wait(finding: Finding) -> bool:
        is_placed_there = any((p.file, p.function) in waits_in for p in finding.where[:1])
        return finding.kind in _MAY_BE_FOR_A_ROLE and (is_placed_there or not finding.where)

    return [f for f in found if f.basis not in _OF_A_WINDOW or not is_the_wait(f)]


def _without_what_a_hang_explains(found: list[Finding]) -> list[Finding]:
    if (hang := next((f for f in found if f.kind == "hang"), None)) is None:
        return found
    if endings := [f for f in found if f.basis is Basis.ENDING and f.kind != "hang"]:
        last = endings[0].summary
        hang = replace(hang, evidence=f"{hang.evidence} In the end: {last[0].lower()}{last[1:]}.")
    rest = [f for f in found if f.basis not in (Basis.ENDING, Basis.CLOCK_SAMPLES)]
    return [hang, *(finding for finding in rest if finding.kind != "hang")]


def _without_weaker_imbalances(found: list[Finding]) -> list[Finding]:
    """Matched collectives tell waiting from work, and step times only guess at it.

    A slowdown on the straggler alone is the same news, with the moment at which it began.
    """
    matched = {f.kind for f in found if f.basis is Basis.COLLECTIVES and f.kind in _UNEVEN_WORK}
    found = [f for f in found if f.basis is not Basis.STEPS or not matched]
    for straggler in [f for f in found if f.kind == "straggler" and f.basis is Basis.STEPS]:
        for index, other in enumerate(found):
            is_the_same = other.kind == "slowdown" and other.ranks == straggler.ranks
            if is_the_same and other.basis is Basis.RUN and _us(other) > _us(straggler) / 2:
                found[index] = replace(other, evidence=f"{other.evidence} {straggler.summary}.")
                found.remove(straggler)
                break
    return found


def _without_what_a_slow_rank_explains(found: list[Finding]) -> list[Finding]:
    of_ranks = [f for f in found if f.basis is not Basis.ROLES]
    for slow in [f for f in of_ranks if f.kind in _HOLD_OTHERS_UP and f.saving_us]:
        causes = [f for f in found if f.basis.is_of_one_rank]
        rest = (_beside(slow, f, causes) if f.basis.is_of_one_rank else f for f in found)
        found = list(filter(None, rest))
    return found


def _beside(slow: Finding, finding: Finding, causes: Sequence[Finding]) -> Finding | None:
    """Gives what is left of one rank's finding once the slow rank has been told."""
    is_its_own = finding.ranks[0] in slow.ranks
    on_the_other_side = [
        _us(other)
        for other in causes
        if (other.ranks[0] in slow.ranks) != is_its_own and other.kind == finding.kind
        if other.has_the_place_of(finding) or not (other.where or finding.where)
    ]
    theirs_us, is_told = max(on_the_other_side, default=0), finding.has_the_place_of(slow)
    if is_told and slow.kind == "pipeline_stage":
        return None
    if is_its_own and (is_told or on_the_other_side):
        rest = _capped(finding, max(theirs_us, _us(finding) - _us(slow)))
    elif not is_its_own and finding.is_blocked and finding.kind in _MAY_BE_A_WAIT:
        rest = _capped(finding, theirs_us)  # All beyond that is the wait for the slow rank.
    else:
        # What only one side has cannot gain the job more than the other side waits.
        return finding if on_the_other_side else _capped(finding, _us(slow))
    return rest if rest is finding or rest.share >= _SMALLEST_REST else None


def _joined_across_ranks(found: list[Finding], name_ranks: bool) -> Iterator[Finding]:
    alike: dict[object, dict[int, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in found:
        if finding.basis.is_of_one_rank:
            # A trace has one measure of each kind, whichever place its samples add.
            function = finding.where[0].function if finding.where else ""
            key = finding.basis, finding.kind, function * (finding.basis is not Basis.TRACE)
            alike[key][finding.ranks[0]].append(finding)
        else:
            yield finding
    for by_rank in alike.values():
        # Two lines of one function on one rank stay two findings.
        for row in zip_longest(*by_rank.values()):
            same: list[Finding] = list(filter(None, row))
            worst, ranks = max(same, key=lambda f: f.share), sorted(f.ranks[0] for f in same)
            yield replace(
                worst,
                summary=worst.summary + f" on {named_ranks(ranks)}" * name_ranks,
                evidence=f"On rank {worst.ranks[0]}, {worst.evidence}.",
                share=round(fmean(f.share for f in same), 4),
                saving_us=worst.saving_us and round(fmean(map(_us, same)), 1),
                ranks=ranks,
            )


def _one_for_each_cause(found: list[Finding]) -> list[Finding]:
    """Two sources may have seen one cause. The better one stays, and gains what the other adds."""
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda finding: finding.basis):
        index = next((i for i, other in enumerate(kept) if _is_one_cause(other, finding)), None)
        if index is None:
            kept.append(finding)
        elif (first := kept[index]).covers == finding.kind and finding.where:
            kept[index] = replace(
                first,
                summary=f"{first.summary}, from {finding.where[0]}",
                remedy=finding.remedy,
                where=finding.where,
                call_path=finding.call_path,
            )
        elif first.kind == "slowdown" and finding.remedy not in first.remedy:
            kept[index] = replace(first, remedy=f"{first.remedy} {finding.remedy}")
        elif not first.where:
            kept[index] = replace(first, where=finding.where, call_path=finding.call_path)
    return kept


def _is_one_cause(better: Finding, other: Finding) -> bool:
    if other.basis in (better.basis, Basis.PAST) or better.kind in _HOLD_OTHERS_UP:
        return False
    if better.basis in (Basis.ANOTHER_ROLE, Basis.ROLES):
        return False
    if None in (better.share_of, other.share_of):
        return better.kind == other.kind
    if not set(better.ranks) & set(other.ranks):
        return False
    if better.covers == other.kind and not better.where:
        return True
    # A trace's place is only where the host stood meanwhile, and its rules subtract the causes.
    if not better.where or not other.where or other.basis is Basis.TRACE:
        return better.kind == other.kind
    # One may name a function and the other its caller, but then each has both among its places.
    ours, theirs = ([place.function for place in each.where] for each in (better, other))
    return ours[0] in theirs and theirs[0] in ours


def _without_explained_time(found: list[Finding]) -> Iterator[Finding]:
    for finding in found:
        causes = [f for f in found if finding.kind in f.explains and f.share >= SMALLEST_SHARE]
        if finding.kind in _HOLD_OTHERS_UP:
            # What other ranks have too is not why this one is late.
            causes = [cause for cause in causes if set(cause.ranks) <= set(finding.ranks)]
        rest = _capped(finding, _us(finding) - sum(map(_us, causes)))
        if rest is finding or rest.share >= _SMALLEST_REST:
            yield rest


def _within_a_step(found: list[Finding], evidence: Evidence) -> Iterator[Finding]:
    """Causes overlap, as a wait for a core does with all others. The larger one keeps the time."""
    left: defaultdict[object, float] = defaultdict(lambda: 1)
    ranks, step_us = {rank for f in found for rank in f.ranks} or {0}, evidence.window_step_us
    for finding in found:
        if finding.share_of is not None and finding.basis is not Basis.PAST:
            is_traced = finding.basis in _OF_A_WINDOW and step_us is not None
            share = max(_us(finding) / step_us if is_traced and step_us else 0, finding.share)
            accounts = [(finding.share_of, is_traced, rank) for rank in finding.ranks or ranks]
            if share > (most := min(left[account] for account in accounts)):
                finding, share = _scaled(finding, most / share), most
            for account in accounts:
                left[account] -= share
        yield finding


def _us(finding: Finding) -> float:
    return finding.saving_us or 0


def _capped(finding: Finding, most_us: float) -> Finding:
    return _scaled(finding, most_us / _us(finding)) if _us(finding) > max(most_us, 0) else finding


def _scaled(finding: Finding, factor: float) -> Finding:
    saving_us = finding.saving_us and int(finding.saving_us * max(factor, 0))
    return replace(finding, share=round(finding.share * max(factor, 0), 4), saving_us=saving_us)
