"""What the ranks' calls say together."""

from dataclasses import dataclass, field

from stepscope.analysis.across import lanes, matching, totals
from stepscope.analysis.across.findings import Waiting
from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.lanes import Lanes
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.history import History
from stepscope.analysis.metrics.efficiency import MeanCollective
from stepscope.analysis.model.calls import RECEIVE, SEND, Column
from stepscope.analysis.model.digest import Digest
from stepscope.base.units import duration_us

# Those of the kinds that a rule on single ranks would also give.
KINDS = ("straggler", "exposed_communication")
_NOTABLE_OFFSET_NS = 1_000_000


@dataclass
class Merged:
    collectives: list[MeanCollective] = field(default_factory=list)
    # None where the calls could not be matched.
    findings: list[Finding] | None = None
    lanes: Lanes | None = None
    notes: list[str] = field(default_factory=list)


def merge(digests: list[Digest], past: History | None) -> Merged:
    ranks = {digest.rank for digest in digests}
    if not any(digest.exchange for digest in digests) or len(ranks) < len(digests):
        return Merged()
    calls = JobCalls(digests)
    matches = matching.match(calls)
    merged, matched = Merged(totals.by_name(calls, matches)), float((matches.of_call >= 0).mean())
    sees_work = all(digest.has_operators or digest.device for digest in calls.digests)
    # A message that is matched wrongly misleads the replay, and gaps show that some are.
    guessed = calls.named(SEND, RECEIVE) & (calls.column(Column.PEER) < 0)
    is_sound = not guessed.any() or (matches.of_call[guessed] >= 0).mean() >= 0.95
    if matched >= 0.5 and sees_work and is_sound:
        merged.findings = Waiting(calls, matches, past).findings()
    if len(digests) > 1 and (matched < 0.9 or not is_sound):
        merged.notes.append(f"Only {matched:.0%} of the collectives have a match on another rank.")
    if (apart_ns := int(calls.offsets.max() - calls.offsets.min())) > _NOTABLE_OFFSET_NS:
        merged.notes.append(
            f"The ranks' clocks are up to {duration_us(apart_ns / 1000)} apart, and are "
            "aligned by the collectives' ends."
        )
    suspects = [rank for finding in merged.findings or () for rank in finding.ranks[:2]]
    merged.lanes = lanes.of_a_typical_step(calls, matches, suspects)
    return merged
