"""The findings on ranks that crashed or were killed: which failed first, and which followed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from signal import Signals

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.model.incidents import (
    LOST_A_PEER,
    Ending,
    Refusal,
    ended_at,
    first_failures,
    stopped_by,
)
from stepscope.analysis.read.torch_dumps import Snapshot
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.run.changes import throughput
from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.store.trouble import Crash, FailedFetch, Held, MemoryUse, ModuleMemory
from stepscope.util.wording import clock, counted, duration, named_ranks, shortened, size

# What held the memory when it ran out.


_ACTIVATIONS, _FRAGMENTS = "activations and other tensors", "fragments"
_SAVED = "saved activations"
# Of the memory in use.
_NOTABLE = 0.02
_REMEDIES = {
    "parameters": "Shard the model (FSDP, ZeRO 3), or keep it in a 16-bit type.",
    "gradients": "Shard the gradients (FSDP, ZeRO 2), or step the optimizer within backward.",
    "optimizer state": "Shard the optimizer's state (ZeRO 1), or use an optimizer with less of it.",
    _ACTIVATIONS: "Use smaller batches or activation checkpointing, and look for kept tensors.",
    _SAVED: "Use smaller batches or activation checkpointing, or torch.no_grad() where no "
    "backward pass follows.",
    _FRAGMENTS: "Set expandable_segments:True in the allocator's settings, or keep shapes steady.",
}


class OutOfMemoryRule(Rule):
    kinds = ("out_of_memory",)
    needs = ("endings", "snapshots")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        yield from map(about_a_refusal, evidence.endings.refusals[:1] if evidence.endings else ())
        for snapshot in evidence.snapshots:
            if snapshot.refused_bytes is not None:
                yield _about_a_snapshot(snapshot, snapshot.refused_bytes)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """Adds the size of an ordinary batch.

        With the shapes of the largest variables, this tells a batch that was unusual.
        """
        usual = throughput(evidence.run.work, 1) if evidence.run else None
        if finding.kind != "out_of_memory" or usual is None:
            return finding
        tokens = usual.tokens_per_step
        each = f" of {tokens / usual.samples_per_step:,.0f} tokens" if tokens else ""
        return finding.with_more(
            f"An ordinary step had {counted(round(usual.samples_per_step), 'sample')}{each}."
        )


def _parts(used: MemoryUse) -> dict[str, int]:
    known = {
        "parameters": used.parameters,
        "gradients": used.gradients,
        "optimizer state": used.optimizer_state,
        _SAVED: used.activations,
    }
    rest = {
        _ACTIVATIONS: max(used.allocated - sum(known.values()), 0),
        _FRAGMENTS: max(used.reserved - used.allocated, 0),
    }
    return dict(sorted((known | rest).items(), key=lambda part: -part[1]))


def held_by(used: MemoryUse) -> str:
    rest = "other tensors" if used.activations else _ACTIVATIONS
    rest = "all else in the process" if used.device == "CPU" else rest
    parts = [
        f"{name.replace(_ACTIVATIONS, rest)} {size(n)}" for name, n in _parts(used).items() if n
    ]
    asked = f" It asked for {size(used.requested)} more." if used.requested else ""
    said = f"Of {size(used.reserved)} on {used.device}: {', '.join(parts)}.{asked}"
    least = _NOTABLE * used.allocated
    if held := [f"{_named(e)} {size(e.bytes)} ({e.what})" for e in used.largest if e.bytes > least]:
        said += f" The largest variables: {'; '.join(held[:3])}."
    if modules := [each for each in used.modules if sum(_of_a_module(each).values()) > least]:
        said += f" By module: {'; '.join(map(_module_in_words, modules[:3]))}."
    return said


def _named(held: Held) -> str:
    return held.name + (f" in {held.function}" if held.function else "")


def _of_a_module(module: ModuleMemory) -> dict[str, int]:
    sizes = module.parameters, module.gradients, module.optimizer_state, module.activations
    return dict(zip(("parameters", "gradients", "optimizer state", _SAVED), sizes, strict=True))


def _module_in_words(module: ModuleMemory) -> str:
    parts = (f"{name} {size(n)}" for name, n in _of_a_module(module).items() if n)
    return f"{module.name} has {', '.join(parts)}"


def _memory_remedy(used: MemoryUse) -> str:
    parts = _parts(used)
    if used.requested and parts[_FRAGMENTS] > max(used.requested, used.reserved / 10):
        return _REMEDIES[_FRAGMENTS]
    if used.requested and used.requested > used.reserved:
        return "One tensor is larger than all the rest. Check its shape, or make it in pieces."
    # A CPU's rest is mostly Python and its libraries, so a part that has a name goes before it.
    known = {name: n for name, n in parts.items() if name not in (_ACTIVATIONS, _FRAGMENTS)}
    most = max(known, key=known.__getitem__)
    if used.largest and (held := used.largest[0]).bytes > max(known[most], used.allocated / 10):
        return (
            f"Freeing {_named(held)} would give back the most, {size(held.bytes)}: keep less in "
            "it, delete it sooner, or work in pieces."
        )
    is_most = known[most] > parts[_ACTIVATIONS] / (4 if used.device == "CPU" else 1)
    module = max(used.modules, key=lambda each: _of_a_module(each)[most], default=None)
    if not is_most or module is None:
        return _REMEDIES[most if is_most else _ACTIVATIONS]
    return f"{_REMEDIES[most]} The module with the most {most} is {module.name}."


def about_a_refusal(refusal: Refusal) -> Finding:
    event, where = refusal.event, classify.where(refusal.event.frames)
    went_on = " The job went on." if refusal.was_survived else ""
    return Finding(
        kind="out_of_memory",
        summary=f"Rank {refusal.rank} ran out of memory" + (f" in {where[0]}" if where else ""),
        evidence=f"The allocator refused {counted(event.count, 'request')}, the last saved at "
        f"{clock(event.time)}, after step {event.step}.{went_on} {held_by(event.memory)}"
        + (f" Its snapshot is {refusal.snapshot}." if refusal.snapshot else ""),
        remedy=_memory_remedy(event.memory),
        ranks=[refusal.rank],
        where=where,
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.WAS_SURVIVED if refusal.was_survived else Urgency.HAS_STOPPED_THE_JOB,
    )


def _about_a_snapshot(snapshot: Snapshot, refused: int) -> Finding:
    largest = next((each for each in snapshot.peak_by_stack if each.where), None)
    most = f" At the peak, {largest.where[0]} held {size(largest.bytes)}." if largest else ""
    return Finding(
        kind="out_of_memory",
        summary=f"Device {snapshot.device} was refused {size(refused)}",
        evidence=f"{size(snapshot.unused_bytes)} of {size(snapshot.reserved_bytes)} are reserved "
        f"but unused, in blocks of at most {size(snapshot.largest_free_bytes)}.{most}",
        remedy=_REMEDIES[_FRAGMENTS if snapshot.unused_bytes > refused else _ACTIVATIONS],
        where=largest.where if largest else [],
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.WAS_SURVIVED,
    )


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
        remedy = _FETCH_IT + (_SHARED_BY_WORKERS if in_a_worker else "")
    if crash.memory is not None:
        kind, summary = "out_of_memory", f"ran out of memory{at}"
        evidence += f" {brief.rstrip('.')}. {held_by(crash.memory)}"
        remedy = _memory_remedy(crash.memory)
        # By the time of the crash, the tensors that filled the device may have been freed.
        for refusal in (r for r in refusals if r.rank == status.rank and not r.was_survived):
            earlier = about_a_refusal(refusal)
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
    if status.ended_at is None:
        said.append("It may have gone on for two more seconds.")
    remedy = "Look in the scheduler's and the kernel's logs for who ended it."
    if ending.fatal:
        how = f"died of a fatal signal ({ending.fatal[0]})"
        remedy = "Native code failed there. Check the libraries that it calls."
        if "Abort" in ending.fatal[0] and frames[-1:] and "/torch/distributed/" in frames[-1].file:
            remedy = "Read its output. gloo aborts a rank when another gives a call other sizes."
        how += at if ending.fatal[1] else (f", last seen{at}" if at else "")
    else:
        was = "were" if len(same) > 1 else "was"
        how = f"{was} killed"
        if status.signal:
            how += f" by {_signal_name(status.signal)}"
        elif status.state != "dead":
            how = f"stopped writing, and {was} killed or frozen"
        alike = all(classify.where(each.status.stack)[:1] == where[:1] for each in same)
        if at:
            how += f"{',' if alike else f', rank {status.rank}'} last seen{at}"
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
