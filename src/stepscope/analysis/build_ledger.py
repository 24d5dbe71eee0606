"""Puts the ledger together from whatever evidence there is."""

import dataclasses
from collections.abc import Collection
from math import inf

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger import step, wall
from stepscope.analysis.ledger.accounts import UNKNOWN
from stepscope.analysis.ledger.table import RUN, WINDOW, Ledger, Row
from stepscope.analysis.model.digest import device_step
from stepscope.analysis.model.profile import Profile

_FEWEST_PLAIN_STEPS = 3


def build(evidence: Evidence, slow: Collection[int] = ()) -> Ledger:
    """Builds the ledger. Its step is that of any `slow` ranks, since the others wait for those."""
    ledger, run, window = _step(evidence, slow), evidence.run, evidence.accounts
    ledger.totals[ledger.each] = ledger.step_us, 1
    if not any(row.kind == UNKNOWN for row in ledger.rows):
        rest_us = max(ledger.step_us - sum(row.us for row in ledger.rows), 0)
        ledger.rows.append(Row.exact(UNKNOWN, rest_us, share_of=ledger.each))
    for rank, times in (
        evidence.steps.medians.items() if evidence.steps and evidence.about == "run" else ()
    ):
        ledger.by_rank.setdefault(rank, step.phases_by_the_clocks(times))
    if run is not None:
        ledger.rows += map(dataclasses.replace, run.rows)
        ledger.totals[RUN] = sum(row.us for row in run.rows), run.summary.steps
    if evidence.about == "traces" and window is not None:
        profile = wall.pausing_most(window)
        if len(rows := wall.rows_of(window, profile)) > 1:
            ledger.rows += rows
            ledger.totals[WINDOW] = profile.us, profile.steps
    return ledger


def _step(evidence: Evidence, slow: Collection[int]) -> Ledger:
    traced = step.by_the_traces(evidence.traces, slow) if evidence.traces else None
    if traced and traced.sees_the_device and evidence.accounts and not slow:
        # A host does not show the wait for other ranks, so the devices must.
        slow = step.waiting_least(
            {r: its["communication"] / traced.step_us for r, its in traced.by_rank.items()}
        )
        traced = step.by_the_traces(evidence.traces, slow)
    run, window = evidence.run if evidence.about == "run" else None, evidence.accounts
    counts = [each.count for each in window.profiles.values()] if window else [0]
    if run and run.accounts and not (traced and _tells_more(evidence, max(counts))):
        since = run.present_since
        present = {each.header.rank: each.within(since, inf) for each in run.timelines}
        devices = {t.header.rank: device_step(t.periods_of(since, inf)) for t in run.timelines}
        timed = {rank: device for rank, device in devices.items() if device is not None}
        if (ledger := step.by_the_samples(run.accounts, present, slow, traced, timed)).step_us:
            return ledger
    if window and (max(counts) >= thresholds.FEWEST_SAMPLES or not traced):
        present = {rank: _least_disturbed(profile) for rank, profile in window.profiles.items()}
        return step.by_the_samples(window, present, slow, traced, {})
    if traced is not None:
        return traced
    if evidence.roles and not evidence.steps:
        return step.by_the_roles(evidence.roles.step_us)
    ledger = step.by_the_clocks(evidence.steps.medians if evidence.steps else {}, slow)
    ledger.steps = evidence.steps.count if evidence.steps else 0
    return ledger


def _tells_more(evidence: Evidence, count: int) -> bool:
    """Tells whether a run's capture knows its present step better than the watch does."""
    assert evidence.run is not None and evidence.run.timeline is not None
    return evidence.traces[0].device is not None or count > evidence.run.timeline.profile.count


def _least_disturbed(profile: Profile) -> list[int]:
    plain = [index for index, block in enumerate(profile.blocks) if not block.traced]
    is_enough = sum(profile.blocks[index].steps for index in plain) >= _FEWEST_PLAIN_STEPS
    return plain if is_enough else list(range(len(profile.blocks)))
