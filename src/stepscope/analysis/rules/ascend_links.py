"""Slow links by Ascend's communication matrix, and a rank's place in the job's parallel groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_high

import numpy as np

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import Link, Packets, Transfer
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.rule import MOST_CULPRITS, Measurements, Rule, TraceRule
from stepscope.util.wording import size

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


# Packets that HCCL moves more slowly than it could. Each has one cause, the first that fits.


# These limits are those of the vendor's advisor. RDMA waits this long before it sends again.
_RESENT_AFTER_NS = 4e9
_ALIGNMENT = 512
_SMALL_BYTES, _SMALL_OVER_RDMA = 16e6, 1e6
_CONTENDED = 0.8
# In bytes a nanosecond. RDMA's is that of the slowest port, at 100 Gbit/s.
_USUAL_RATES = {"HCCS": 18.0, "RDMA": 12.0}


def _is_small(packets: Packets) -> bool:
    return packets.bytes < (_SMALL_OVER_RDMA if packets.transport == "RDMA" else _SMALL_BYTES)


def _cause(packets: Packets, rate: float, *, is_beside_compute: bool) -> str | None:
    if packets.transport == "RDMA":
        if packets.ns - packets.number * packets.bytes / rate >= 0.99 * _RESENT_AFTER_NS:
            return "retransmission"
    elif packets.bytes > _ALIGNMENT and packets.bytes % _ALIGNMENT:
        return "misaligned_packets"
    if _is_small(packets):
        return "small_packets"
    is_slow = packets.number * packets.bytes < _CONTENDED * rate * packets.ns
    is_contended = is_slow and is_beside_compute and packets.transport != "RDMA"
    return "bandwidth_contention" if is_contended else None


def _best_rates(transfers: Iterable[Transfer]) -> dict[str, float]:
    rates = dict(_USUAL_RATES)
    for packets in (each for transfer in transfers for each in transfer.packets if each.ns > 0):
        rate = 0.0 if _is_small(packets) else packets.number * packets.bytes / packets.ns
        rates[packets.transport] = max(rates.get(packets.transport, 0), rate)
    return rates


class _PacketRule(TraceRule):
    only_on_ascend = True
    part_of: tuple[str, ...] = ("exposed_communication", "communication")

    def measure(self, measured: Measurements) -> Symptom | None:
        # A call gains no more than the time in which it ran with no compute beside it.
        trace, kernels = measured.timeline.trace, measured.timeline.device
        transfers = trace.ascend.transfers
        starts = np.array([each.start_ns for each in transfers], np.int64)
        calls = Spans(starts, starts + np.array([each.elapsed_ns for each in transfers], np.int64))
        exposed = (measured.phases["communication"] & measured.timeline.in_true_steps).within(calls)
        computing = kernels.spans(trace.of_kind(kernels, Kind.COMPUTE)).within(calls)
        rates, lost, culprits = _best_rates(transfers), np.zeros(len(starts)), Counter[str]()
        for index, call in enumerate(transfers):
            # The links of a call work at the same time.
            share = call.transit_ns / max(sum(each.ns for each in call.packets), 1)
            is_beside_compute = computing[index] > call.transit_ns / 4
            for packets in call.packets:
                rate = rates.get(packets.transport)
                if rate and _cause(packets, rate, is_beside_compute=is_beside_compute) == self.kind:
                    extra_ns = share * max(packets.ns - packets.number * packets.bytes / rate, 0)
                    lost[index] += extra_ns
                    culprits[self._named(call, packets)] += round(min(extra_ns, exposed[index]))
        if not (lost := np.minimum(lost, exposed)).any():
            return None
        rows = np.flatnonzero(trace.named(kernels, vocabulary.ASCEND_COLLECTIVE))
        # The vendor's table rounds a call's start.
        own = np.searchsorted(kernels.start[rows], starts - 1000)
        known = own < len(rows)
        places = measured.places_of_kernels(rows[own[known]], lost[known])
        names = [name for name, _ in culprits.most_common(MOST_CULPRITS)]
        return Symptom(micro(lost.sum()), int((lost > 0).sum()), names, places)

    def _named(self, call: Transfer, packets: Packets) -> str:
        length = f"{packets.bytes:,} bytes" if "misaligned" in self.kind else size(packets.bytes)
        return f"{vocabulary.collective_name(call.name)} ({length} over {packets.transport})"


class Retransmission(_PacketRule):
    kind = "retransmission"
    summary = "RDMA transfers stall for seconds, as when lost packets are sent again"
    evidence = "calls ({count} a step) lose {lost}: {culprits}"
    remedy = (
        "Have the ports and switches of this rank's node checked for drops, with hccn_tool's "
        "-stat. Set HCCL_RDMA_TC and HCCL_RDMA_SL to the switch's lossless queue."
    )


class MisalignedPackets(_PacketRule):
    kind = "misaligned_packets"
    summary = "Collectives send sizes that are no multiple of 512 bytes"
    evidence = "calls ({count} a step) lose {lost} against the link's full rate: {culprits}"
    remedy = "Pad the tensor or the bucket, so that each rank's part is a multiple of 512 bytes."


class SmallPackets(_PacketRule):
    kind = "small_packets"
    part_of = ("small_collectives", "exposed_communication", "communication")
    summary = "Collectives send packets too small to fill the link"
    evidence = "calls ({count} a step) lose {lost} against its full rate: {culprits}"
    remedy = (
        "Send fewer and larger ones: larger buckets, more gradient accumulation, or less sharding "
        "of the parameters."
    )


class BandwidthContention(_PacketRule):
    kind = "bandwidth_contention"
    summary = "Collectives slow down while kernels use the memory beside them"
    evidence = "calls ({count} a step) then outlast that compute by {lost}: {culprits}"
    remedy = "Try these calls without the overlap, and compare the two with stepscope diff."
