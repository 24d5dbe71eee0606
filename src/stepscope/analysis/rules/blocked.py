"""What a function that is slow because it waits is waiting for: storage, a peer or a lock."""

from collections import defaultdict
from math import inf

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model import awaited
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.rules.rule import Explanation
from stepscope.classify import Place
from stepscope.store.conditions import Wait

# Of the function's time.
_SMALLEST_SHARE = 0.35


class Blocked(Explanation):
    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        if not finding.where or finding.share_of is None or evidence.run is None:
            return finding
        if finding.kind in ("worker_startup", "start_up"):
            return finding
        changes, is_past = evidence.run.summary.changes, finding.basis is Basis.PAST
        since = changes[-1].step if changes and finding.share_of == "step" and not is_past else 0
        for timeline in evidence.timelines:
            if timeline.header.rank in finding.ranks and (
                found := _longest_wait(timeline, since, finding.where[0])
            ):
                wait, share = found
                target = wait.kind, wait.target, wait.detail
                return finding.with_more(
                    f"For {share:.0%} of its time, it waits for {awaited.words(target)}.",
                    f"{awaited.remedy(target)} {finding.remedy}",
                    because=awaited.in_brief(target),
                )
        return finding


def _longest_wait(timeline: RunTimeline, since: int, place: Place) -> tuple[Wait, float] | None:
    periods, stacks = timeline.periods_of(since, inf), timeline.log.stacks
    if not any(period.waits for period in periods):
        return None
    frames = {frame for stack in stacks.values() for frame in stack}
    function = place.file, place.function
    its = {f for f in frames if ((p := classify.place(f)).file, p.function) == function}
    nodes = {node for node, stack in stacks.items() if not its.isdisjoint(stack)}
    alike = defaultdict(list)
    for wait in (wait for period in periods for wait in period.waits if wait.node in nodes):
        alike[wait.kind, wait.target].append(wait)
    waits = max(alike.values(), key=lambda same: sum(wait.us for wait in same), default=[])
    whole_us = sum(us for period in periods for node, _, _, us in period.samples if node in nodes)
    share = min(sum(wait.us for wait in waits) / (whole_us or inf), 1)
    if share < _SMALLEST_SHARE:
        return None
    return next((wait for wait in reversed(waits) if wait.detail), waits[-1]), share
