"""Where a failure began, by CANN's logs. The first rank to time out has only waited longest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.ascend import Failure, ProcessLog
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.rules.rule import Rule
from stepscope.util.wording import clock, named_ranks, shortened

_ANOTHER_NODE = "Until that is mended, run the job without that node."
_OWN_FAULTS = {
    "memory": ("the card's memory failed", f"Have that card checked. {_ANOTHER_NODE}"),
    "network": (
        "an RDMA transfer failed",
        "Check that card's port, its peer's and the switch, with hccn_tool's -link and -stat. A "
        "peer that has died looks the same.",
    ),
    "mismatch": (
        "HCCL refused a call that differs from its peer's",
        "Make every rank call the same collectives in the same order, with the same sizes.",
    ),
    "copy": (
        "a copy between cards met a bad address",
        "Look for a tensor or a group that is freed while a collective runs. A peer that has died "
        "looks the same.",
    ),
    "kernel": (
        "a kernel failed",
        "Check that operator's inputs, such as an index out of range. ASCEND_LAUNCH_BLOCKING=1 "
        "gives its true line. If it happens on one card only, have that card checked.",
    ),
}
# The nodes' clocks may differ by this much.
_AT_ONCE_S = 10
# Like failures that are this near are in the same step, and their order is chance.
_TOGETHER_S = 0.1
_UNEVEN_CALLS = ("send", "rec", "alltoall")
_ending = partial(Finding, share_of=None, basis=Basis.ENDING, urgency=Urgency.HAS_STOPPED_THE_JOB)
Failed = tuple[ProcessLog, Failure]


class CannErrors(Rule):
    kinds = ("device_error", "hang")
    needs = ("cann_logs",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        # A run has its own findings on how it ended, which these logs explain.
        if evidence.about != "run":
            yield from filter(None, [_verdict(evidence.cann_logs)])

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        is_an_ending = evidence.about == "run" and finding.basis is Basis.ENDING
        if not is_an_ending or (verdict := _verdict(evidence.cann_logs)) is None:
            return finding
        waited = {log.rank for log in evidence.cann_logs if log.has_timed_out}
        is_the_same = bool(set(verdict.ranks) & set(finding.ranks))
        is_a_symptom = waited.issuperset(finding.ranks) and bool(verdict.ranks)
        if is_a_symptom or (is_the_same and verdict.kind == "device_error"):
            return replace(
                verdict,
                evidence=f"{verdict.evidence} {finding.summary}. {finding.evidence}",
                where=finding.where if is_the_same else [],
            )
        return finding.with_more(f"By CANN's logs: {verdict.summary}.")


def _verdict(logs: Sequence[ProcessLog]) -> Finding | None:
    failed = sorted(((log, log.failure) for log in logs if log.failure), key=lambda f: f[1].time)
    waiting = [each for each in failed if each[0].has_timed_out]
    own = [each for each in failed if not each[0].has_timed_out]
    if own and (not waiting or own[0][1].time < waiting[0][1].time + _AT_ONCE_S):
        return _about_a_fault(own, waiting)
    return _about_a_time_out(waiting, logs) if waiting else None


def _who(logs: Iterable[ProcessLog]) -> str:
    logs = list(logs)
    unranked = [f"process {log.pid}" for log in logs if log.rank is None][:3]
    ranked = [named_ranks(ranks)] if (ranks := _ranks(logs)) else []
    return " and ".join(ranked + unranked)


def _ranks(logs: Iterable[ProcessLog]) -> list[int]:
    return sorted({log.rank for log in logs if log.rank is not None})


def _are_together(first: Failure, other: Failure) -> bool:
    is_alike = (other.kind, other.kernel) == (first.kind, first.kernel)
    return is_alike and other.time - first.time <= _TOGETHER_S


def _about_a_fault(own: Sequence[Failed], waiting: Sequence[Failed]) -> Finding:
    failure = own[0][1]
    what, remedy = _OWN_FAULTS[failure.kind]
    if failure.kind == "kernel" and failure.kernel:
        what = f"the kernel {shortened(failure.kernel, 60)} failed"
    said = [f"CANN logged at {clock(failure.time)}: {shortened(failure.text, 200).rstrip('.')}."]
    first = [log for log, its in own if _are_together(failure, its)]
    if later := [(log, its) for log, its in own if not _are_together(failure, its)]:
        delay_s = later[0][1].time - failure.time
        said.append(f"Then {_who(log for log, _ in later)} failed too, {delay_s:.3g} s later.")
    if waiting:
        said.append(f"Later, {_who(each for each, _ in waiting)} only timed out.")
    return _ending(
        kind="device_error",
        summary=f"It began on {_who(first)}{' at once' if len(first) > 1 else ''}: {what}"
        + (f" ({shortened(failure.reason, 80)})" if failure.reason else ""),
        evidence=" ".join(said),
        remedy=remedy,
        ranks=_ranks(first),
    )


def _about_a_time_out(waiting: Sequence[Failed], logs: Sequence[ProcessLog]) -> Finding:
    first = waiting[0][1]
    said = f"From {clock(first.time)}, {_who(log for log, _ in waiting)} gave up waiting"
    names = list(dict.fromkeys(failure.call for _, failure in waiting if failure.call))
    said += f" in {' or '.join(names[:3])}." if names else "."
    if beat := next((failure.heartbeat for _, failure in waiting if failure.heartbeat), ""):
        said += f" HCCL's heartbeat points to {beat}."
    found = partial(_ending, kind="hang", evidence=said)
    look_there = "Read that rank's own output: it has died, is stuck, or skipped the call."
    groups = dict.fromkeys(failure.group for _, failure in waiting if failure.group)
    for group in groups:
        members = [log for log in logs if group in log.groups]
        silent = [log for log in members if not log.has_timed_out]
        size = max((log.groups[group][1] for log in members), default=0)
        unseen = sorted(set(range(size)) - {log.groups[group][0] for log in members})
        # Once one rank has failed, the launcher may end the others before they time out.
        if 0 < len(silent) + len(unseen) <= max(size // 4, 1):
            is_the_job = all(log.rank == log.groups[group][0] for log in members)
            within = "" if is_the_job else f" of the group {group}"
            who = _who(silent) or f"{named_ranks(unseen)}{within}, which left no log,"
            return found(
                summary=f"HCCL timed out: {who} never made the call",
                remedy=look_there,
                ranks=_ranks(silent) or (unseen if is_the_job else []),
            )
    for group in groups:
        calls = [(log, f.call) for log, f in waiting if f.group == group and f.call]
        # Sends and receives differ by design, and so may the sizes of an all-to-all.
        calls = [each for each in calls if not any(w in each[1].lower() for w in _UNEVEN_CALLS)]
        if len(counts := Counter(call for _, call in calls).most_common()) > 1:
            odd = [log for log, call in calls if call != counts[0][0]]
            is_a_tie = counts[0][1] == counts[1][1]
            return found(
                summary=f"HCCL timed out: {_who(odd)} called {counts[1][0]}, where "
                f"{_who(log for log, call in calls if call == counts[0][0])} called {counts[0][0]}",
                remedy=_OWN_FAULTS["mismatch"][1],
                ranks=_ranks([log for log, _ in calls] if is_a_tie else odd),
            )
    if beat:
        return found(summary=f"HCCL timed out, waiting for {beat}", remedy=look_there)
    peers = Counter((f.peer, f.group) for _, f in waiting if f.peer is not None).most_common(1)
    hint = "".join(f" The peer most waited for is number {p} of its group." for (p, _), _ in peers)
    return found(
        summary="HCCL timed out, and no rank stands out, so this is inconclusive",
        evidence=said + hint,
        remedy="Report on the logs of all nodes together. If they are all here, check the network, "
        "and whether a rank took longer than HCCL_EXEC_TIMEOUT to come.",
    )
