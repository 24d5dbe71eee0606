"""Matches the calls of all ranks, and says how well that went."""

from dataclasses import dataclass

from stepscope.analysis.across import matching
from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.matching import Matches
from stepscope.analysis.model.calls import BATCHED, RECEIVE, SEND, Column
from stepscope.analysis.model.digest import Digest
from stepscope.base.units import duration_us

_NOTABLE_OFFSET_NS = 1_000_000


@dataclass
class Collectives:
    calls: JobCalls
    matches: Matches
    can_be_replayed: bool


def merge(digests: list[Digest], notes: list[str]) -> Collectives | None:
    ranks = {digest.rank for digest in digests}
    if not any(digest.exchange for digest in digests) or len(ranks) < len(digests):
        return None
    calls = JobCalls(digests)
    matches = matching.match(calls)
    matched = float((matches.of_call >= 0).mean())
    sees_work = all(digest.has_operators or digest.device for digest in calls.digests)
    # A message that is matched wrongly misleads the replay, and gaps show that some are.
    guessed = calls.named(SEND, RECEIVE) & (calls.column(Column.PEER) < 0)
    is_sound = not guessed.any() or (matches.of_call[guessed] >= 0).mean() >= 0.95
    # In Ascend's tables, a batch of messages tells neither its peers nor what the host did.
    are_tables = all(digest.ascend and not digest.has_operators for digest in digests)
    sees_work &= not (are_tables and calls.named(BATCHED).any())
    if len(digests) > 1 and (matched < 0.9 or not is_sound):
        notes.append(f"Only {matched:.0%} of the collectives have a match on another rank.")
    if (apart_ns := int(calls.offsets.max() - calls.offsets.min())) > _NOTABLE_OFFSET_NS:
        notes.append(
            f"The ranks' clocks are up to {duration_us(apart_ns / 1000)} apart, and are "
            "aligned by the collectives' ends."
        )
    return Collectives(calls, matches, bool(matched >= 0.5 and sees_work and is_sound))
