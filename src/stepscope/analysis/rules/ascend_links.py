"""Slow links by Ascend's communication matrix, and a rank's place in the job's parallel groups."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_high

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.ascend import Link
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding
from stepscope.analysis.rules.rule import Rule

_SLOW, _SMALLEST_SHARE = 0.7, 0.05
_ROLES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "cp": "context", "exp": "expert"}
_REMEDIES = {
    "RDMA": "Check the ports, cables and switch between those two nodes, with hccn_tool's -link "
    "and -stat.",
}
_WITHIN_A_NODE = "Have the links between those two cards checked, with npu-smi info -t hccs."


class AscendLinks(Rule):
    kinds = ("slow_link",)
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        """Links are alike if they have one transport, and serve groups of one role."""
        alike = defaultdict(list)
        for digest in evidence.traces:
            for link in digest.ascend.links if digest.ascend else ():
                if link.has_moved_enough:
                    alike[link.transport, link.group].append((digest, link))
        for links in alike.values():
            usual = median_high(link.bytes_per_second for _, link in links)
            slow = [pair for pair in links if pair[1].bytes_per_second < _SLOW * usual]
            if slow:
                digest, link = max(slow, key=lambda pair: _lost_us(pair[0], pair[1], usual))
                if (lost_us := _lost_us(digest, link, usual)) >= _SMALLEST_SHARE * digest.mean_us():
                    yield _finding(digest, link, lost_us, usual, len(slow), len(links))

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        is_of_some = 0 < len(finding.ranks) < min(len(evidence.traces), 3)
        at_fault = [d for d in evidence.traces if d.rank in finding.ranks and is_of_some]
        return finding.with_more(" ".join(filter(None, map(_place, at_fault))))


def _lost_us(digest: Digest, link: Link, usual: float) -> float:
    extra_us = link.transit_us - 1e6 * link.bytes / usual
    return min(extra_us, digest.phase_us("communication")) / len(digest.steps)


def _finding(
    digest: Digest, link: Link, lost_us: float, usual: float, slow: int, alike: int
) -> Finding:
    group = f", in a {link.group} group" if link.group else f" that has rank {digest.rank}"
    return Finding(
        kind="slow_link",
        claim="regression",
        summary=f"The {link.transport} link between {link.ends}{group} is slow",
        evidence=f"It moves {link.bytes_per_second / 1e9:.3g} GB/s, against {usual / 1e9:.3g} GB/s "
        f"on links like it, and loses {ITS_TIME} a step. Of {alike} such links, {slow} "
        "are slow, counting each direction.",
        remedy=_REMEDIES.get(link.transport, _WITHIN_A_NODE),
        share=round(lost_us / (digest.mean_us() or 1), 4),
        ranks=sorted({link.source, link.destination}) if link.group else [digest.rank],
        saving_us=round(lost_us, 1),
        basis=Basis.COLLECTIVES,
        part_of=("exposed_communication", "communication"),
    )


def _place(digest: Digest) -> str:
    groups = digest.ascend.groups if digest.ascend else []
    places = {
        _ROLES[role]: f"{group.ranks.index(digest.rank)} of {len(group.ranks)}"
        for group in groups
        if (role := group.role.removesuffix("_cp")) in _ROLES
        if digest.rank in group.ranks and len(group.ranks) > 1
    }
    listed = ", ".join(f"{place} in its {role} group" for role, place in places.items())
    return listed and f"Rank {digest.rank} is number {listed}."
