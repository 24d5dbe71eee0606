"""The findings on ranks that crashed or were killed: which failed first, and which followed."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from signal import Signals

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.endings import (
    LOST_A_PEER,
    Ending,
    Refusal,
    ended_at,
    first_failures,
    stopped_by,
)
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.rules import out_of_memory
from stepscope.analysis.rules.rule import Rule
from stepscope.base.units import clock, counted, duration, shortened
from stepscope.store.ranks import named_ranks
from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.store.trouble import Crash, FailedFetch

_IN_A_MESSAGE = re.compile(r'File "(.*)", line (\d+), in (.*)')
_FETCH_IT = "Fetch that from the dataset by itself, with no DataLoader, and look at what it gives."
_SHARED_BY_WORKERS = (
    " If it is sound, look for what the workers share, such as a file that was opened before they "
    "were forked."
)
_ending = partial(Finding, share_of=None, basis=Basis.ENDING, urgency=Urgency.HAS_STOPPED_THE_JOB)


class CrashOrKill(Rule):
    kinds = ("crash", "killed", "out_of_memory")
    needs = ("endings",)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        if evidence.endings is None or not (endings := evidence.endings.failed):
            return []
        first, finished = first_failures(endings), evidence.endings.finished
        lost = [e for e in endings if e.status.crash and LOST_A_PEER.search(e.status.crash.message)]
        if not first and lost and finished and all(ending.status.crash for ending in endings):
            return [_about_leaving(finished, lost)]
        first = first or sorted(endings, key=ended_at)
        alike = defaultdict(list)
        for ending in first:
            crash, signal = ending.status.crash, (ending.fatal or [ending.status.signal])[0]
            alike[(crash.kind, *crash.frames[-1:]) if crash else signal].append(ending)
        trends = {each.rank: each.trend for each in evidence.memory if each.holder == "host"}
        refusals = evidence.endings.refusals
        found = [about(same, _who(same), refusals, trends) for same in alike.values()]
        failed = {ending.status.rank for ending in first}
        rest = [ending.status for ending in endings if ending.status.rank not in failed]
        followed = {
            "only lost a peer or got told to stop": [s.rank for s in rest if s.crash],
            "got SIGTERM, as when a launcher ends them": [
                s.rank for s in rest if not s.crash and s.signal == Signals.SIGTERM
            ],
            "ended with no record, as when a launcher ends them": [
                s.rank for s in rest if not s.crash and s.signal != Signals.SIGTERM
            ],
        }
        then = "".join(
            f" Then {named_ranks(ranks)} {how}." for how, ranks in followed.items() if ranks
        )
        return [replace(found[0], evidence=found[0].evidence + then), *found[1:3]]


def about(
    same: Sequence[Ending], who: str, refusals: Sequence[Refusal], trends: Mapping[int, str]
) -> Finding:
    """Tells of processes that ended in one way. `trends` has the growth of each rank's memory."""
    crash = same[0].status.crash
    return _about_crash(same, who, crash, refusals) if crash else _about_kill(same, who, trends)


def _about_leaving(finished: Sequence[Status], lost: Sequence[Ending]) -> Finding:
    first = min(finished, key=lambda status: (status.step, status.updated))
    ranks = [status.rank for status in finished if status.step == first.step]
    return _ending(
        kind="crash",
        summary=f"{named_ranks(ranks).capitalize()} left the job {_after(first)}, while others "
        "still needed it",
        evidence=f"It ended with no exception that could be seen, at {clock(first.updated)}. Then "
        f"{named_ranks(ending.status.rank for ending in lost)} lost the connection, and crashed.",
        remedy="Look in its output for why: a break, less data than the others, a skipped "
        "collective, or a raise of SystemExit.",
        ranks=ranks,
    )


def _who(same: Sequence[Ending]) -> str:
    if same[0].status.world_size == 1:
        return "The job"
    return named_ranks(ending.status.rank for ending in same).capitalize()


def _after(status: Status) -> str:
    if status.takes_no_steps and status.whole_job != status.run:
        return f"{duration(status.last_seen - (status.watched_from or 0))} after its start"
    return (
        f"after step {status.step}"
        if status.last_step_at or status.step
        else "before its first step"
    )


def _about_crash(
    same: Sequence[Ending], who: str, crash: Crash, refusals: Sequence[Refusal]
) -> Finding:
    status = same[0].status
    # A DataLoader raises its worker's error again, with the first traceback as text.
    quoted = [
        Frame(f, file, int(line), "") for file, line, f in _IN_A_MESSAGE.findall(crash.message)
    ]
    lines = [line for line in crash.message.splitlines() if line.strip()] or [""]
    is_passed_on = "Original Traceback" in crash.message or crash.kind.startswith("RayTaskError")
    message = lines[-1] if is_passed_on else lines[0]
    message = re.sub(rf"^(\w+\.)*{re.escape(crash.kind)}: ", "", message)
    brief = shortened(message.rstrip("."), 200)
    in_a_worker = "in DataLoader worker process" in crash.message
    where = classify.where([*crash.frames, *quoted] if in_a_worker else quoted or crash.frames)
    at = f" in {where[0]}" if where else ""
    kind, summary = "crash", f"crashed{at}, with {crash.kind}: {brief}".rstrip(": ")
    evidence = f"That was at {clock(crash.time)}, {_after(status)}, on {status.host}."
    if crash.fetch is not None:
        summary = summary.replace(
            ", with ", f", as it fetched {_fetched(crash.fetch, message)}, with ", 1
        )
    if crash.kind.startswith("RayTaskError"):
        evidence += " Ray passed the error on from a task or an actor, whose line this is."
    remedy = "Start from the full traceback, which is in the job's own output."
    if crash.fetch is not None and crash.fetch.indices:
        remedy = _FETCH_IT + _SHARED_BY_WORKERS * in_a_worker
    if crash.memory is not None:
        kind, summary = "out_of_memory", f"ran out of memory{at}"
        evidence += f" {brief.rstrip('.')}. {out_of_memory.held_by(crash.memory)}"
        remedy = out_of_memory.remedy(crash.memory)
        # By the time of the crash, the tensors that filled the device may have been freed.
        for refusal in (r for r in refusals if r.rank == status.rank and not r.was_survived):
            earlier = out_of_memory.about_a_refusal(refusal)
            evidence, remedy = earlier.evidence, earlier.remedy
    elif signal := stopped_by(crash):
        kind, summary = "killed", f"got stopped{at}, by {signal}"
        remedy = "If nobody meant that, look in the scheduler's log for who sent it."
    elif crash.kind == "SystemExit" and where:
        remedy = "The job chose to exit there. Its own output may say why."
    elif crash.kind == "SystemExit":
        left = "ended" if status.world_size == 1 else "left the job"
        summary = f"{left} {_after(status)}, with {brief}"
        evidence += " It chose to exit, with no exception that could be seen."
        if seen := classify.where(status.stack):
            evidence += f" It was last seen in {seen[0]}."
        remedy = "Its own output may say why. Look for its calls of sys.exit."
    elif same[0].only_followed and LOST_A_PEER.search(crash.message):
        remedy = (
            "The rank that it lost left no record: read the launcher's log, and check its node."
        )
    return _ending(
        kind=kind,
        summary=f"{who} {summary}",
        evidence=evidence,
        remedy=remedy,
        ranks=sorted(ending.status.rank for ending in same),
        where=where,
        call_path=[str(place) for place in where[::-1]],
    )


def _fetched(fetch: FailedFetch, message: str) -> str:
    if not fetch.is_a_batch:
        return f"item {fetch.indices[0]} of {fetch.dataset}"
    # torch.stack names the first entry, and the first that differs from it.
    entries = [int(n) for n in re.findall(r"at entry (\d+)", message)]
    if entries and max(entries) < len(fetch.indices):
        return f"items {' and '.join(fetch.indices[n] for n in entries)} of {fetch.dataset}"
    first = f" (it begins with items {', '.join(fetch.indices[:4])})" if fetch.indices else ""
    return f"a batch of {fetch.dataset}{first}"


def _about_kill(same: Sequence[Ending], who: str, trends: Mapping[int, str]) -> Finding:
    ending, status = same[0], same[0].status
    frames = (ending.fatal and ending.fatal[1]) or status.stack
    where = classify.where(frames)
    at = f" in {where[0]}" if where else ""
    said = [f"It was last seen at {clock(status.updated)}, {_after(status)}, on {status.host}."]
    said += ["It may have gone on for two more seconds."] * (status.ended_at is None)
    remedy = "Look in the scheduler's and the kernel's logs for who ended it."
    if ending.fatal:
        how = f"died of a fatal signal ({ending.fatal[0]})"
        remedy = "Native code failed there. Check the libraries that it calls."
        if "Abort" in ending.fatal[0] and frames[-1:] and "/torch/distributed/" in frames[-1].file:
            remedy = "Read its output. gloo aborts a rank when another gives a call other sizes."
        how += at if ending.fatal[1] else f", last seen{at}" * bool(at)
    else:
        was = "were" if len(same) > 1 else "was"
        how = f"{was} killed"
        if status.signal:
            how += f" by {_signal_name(status.signal)}"
        elif status.state != "dead":
            how = f"stopped writing, and {was} killed or frozen"
        alike = all(classify.where(each.status.stack)[:1] == where[:1] for each in same)
        how += f"{',' if alike else f', rank {status.rank}'} last seen{at}" * bool(at)
        # Fatal signals are noted only from the first step on.
        signals = (
            "SIGKILL or SIGTERM" if status.step else "SIGKILL, SIGTERM or a segmentation fault"
        )
        if status.state == "exited":
            said.append("Lightning handled the signal, and left with no error.")
        elif not status.signal:
            said.append(f"It ran no exit handler, as with a signal such as {signals}.")
    if ending.was_killed_for_memory and status.kills and not ending.fatal:
        said.append(
            f"Its control group counts {counted(status.kills.since or 0, 'kill')} for lack "
            "of memory."
        )
        remedy = (
            "Give the job more memory, or use less: fewer workers, or a smaller prefetch_factor."
        )
    elif status.kills and status.kills.since == 0:
        said.append("Its control group counts no kill for memory.")
    if len(same) > 1:
        said.append("They ended within seconds of each other, so which was first is not known.")
    return _ending(
        kind="killed",
        summary=f"{who} {how}",
        evidence=" ".join([*said, *filter(None, [trends.get(status.rank)])]),
        remedy=remedy,
        ranks=sorted(each.status.rank for each in same),
        where=where,
        call_path=[str(place) for place in where[::-1]],
    )


def _signal_name(number: int) -> str:
    return next((each.name for each in Signals if each == number), f"signal {number}")
