"""The finding on a hang: who holds the job up, where, and what the others wait in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model import incidents
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.model.incidents import Operation, RankRecord, RankState, StalledRanks
from stepscope.analysis.ranks import wait_graph
from stepscope.analysis.ranks.wait_graph import Culprit, Waits
from stepscope.analysis.rules.rule import Rule
from stepscope.store.samples import Frame
from stepscope.store.trouble import Awaited, WorkerStack
from stepscope.util.wording import duration, named_ranks

MOST_GROUPS = 4
_IN_NATIVE_CODE = (
    ", waiting for a lock or a thread of native code that a fork has likely left behind"
)
_PLURALS = {"is": "are", "has": "have", "waits": "wait"}
_VERBS = re.compile(r"(?:^|(?<= and ))(?:is|has|waits)\b")
_REMEDIES = {
    "absent": "Check that line for a lock, a file, an endless loop, or a branch that only this "
    "rank takes.",
    "differs": "Make every rank call the same collectives in the same order, with the same sizes. "
    "Where the ranks decide something, let them agree on it first.",
    "unfinished": "Check that rank's device and its link, in the kernel's and the driver's logs.",
    "cycle": "Make the ranks enter their collectives, sends and receives in one order. The one "
    "that skipped or swapped a call may be any that waits here.",
    "missing": "Read that rank's own output. It has died, is frozen, or never got this far.",
    "gone": "Give every rank the same number of steps and of collectives.",
    "together": "Check the network between the ranks, and their devices.",
    "unrecorded": "Launch with TORCH_NCCL_TRACE_BUFFER_SIZE=2000, or TORCH_HCCL_TRACE_BUFFER_SIZE "
    "on Ascend. The flight recorder then tells which rank the others wait for. It cannot be read "
    "safely with the watchdog off, or on Ascend once the job has captured a graph.",
    "fork": 'Start the workers with multiprocessing_context="spawn" or "forkserver", or make that '
    "lock anew in a worker_init_fn.",
    "blocked": "Look at why that does not answer or let go, and give the call a time-out.",
    "no_thread": "Look in the job's output for the exception that ended the thread, and pass such "
    "errors on to whoever waits. A time-out would make this an error too.",
    "thread": "If the thread that should end this wait is among those, look at why it stands. If "
    "not, it has ended: look for its exception in the job's output.",
    "logged": "Log that on every rank, or with rank_zero_only=True and without sync_dist.",
    "worker": "Look at what that worker waits for. The DataLoader's timeout makes it an error.",
}


class Hang(Rule):
    kinds = ("hang",)
    needs = ("standstills", "endings")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        return filter(None, map(_about, evidence.standstills))


def _about(standstill: StalledRanks) -> Finding | None:
    ranks, heading = standstill.ranks, _heading(standstill)
    is_unsure = standstill.seconds is not None and standstill.after_step is None
    world = range(max(standstill.world_size, max(ranks, default=0) + 1))
    waits = wait_graph.follow(_records(ranks), world)
    if not waits.waiting and not waits.culprits and not heading:
        return None
    if not waits.culprits:
        waits.culprits = _by_their_stacks(ranks, world, waits)
    _prefer_those_outside_collectives(waits, ranks)
    missing = [rank for rank in waits.culprits if rank not in ranks]
    if len(missing) > max(len(world) / 2, 1) and not heading:
        waits.culprits = {r: culprit for r, culprit in waits.culprits.items() if r in ranks}
    told = defaultdict(list)
    for rank, culprit in sorted(waits.culprits.items()):
        told[_told(culprit, ranks.get(rank))].append(rank)
    clauses = [f"{named_ranks(same)} {_for(same, text)}" for (text, _), same in told.items()]
    others = _the_others(ranks, waits, set(world) - ranks.keys() - waits.culprits.keys())
    first = min(waits.culprits, default=None)
    frames = [] if first is None else _frames(waits.culprits[first], ranks.get(first))
    if first is not None and first in ranks and ranks[first].handling:
        others.insert(0, f"rank {first} is handling an exception, {ranks[first].handling}")
    if told and next(iter(told))[1] == "thread" and first is not None:
        places = dict.fromkeys(classify.at(each).strip() for each in ranks[first].threads or ())
        others.insert(0, f"its other threads are {'; '.join(places)}")
    others += _parting(first, frames, ranks, waits) if first is not None else []
    said = " ".join(f"{_capital(text)}." for text in [*clauses[1:MOST_GROUPS], *others])
    key = next(iter(told))[1] if told else _with_no_culprit(ranks)
    logging = [(rank, each.on_behalf_of) for rank, each in ranks.items() if each.on_behalf_of]
    if logging and len(logging) < len(ranks):
        clauses.insert(0, f"only {named_ranks(dict(logging))} reduces {logging[0][1]}")
        said, key = " ".join([*(f"{_capital(text)}." for text in clauses[1:2]), said]), "logged"
    cause = clauses[0] if clauses else "no rank stands out, so this is inconclusive"
    return Finding(
        kind="hang",
        summary=f"{heading or 'The job hung'}: {cause}",
        evidence=(
            said
            or ("It is the job's only rank." if len(world) == 1 else "No rank waits for another.")
        )
        + (" A wait that is only long would look the same." if is_unsure else ""),
        remedy=_REMEDIES.get(key) or incidents.awaited_remedy((key, "", "")),
        basis=Basis.ENDING,
        urgency=Urgency.HAS_STOPPED_THE_JOB,
        share_of=None,
        ranks=sorted(waits.culprits),
        where=classify.where(frames),
    )


def _for(ranks: list[int], text: str) -> str:
    """Puts the verbs of a text about one rank into the plural, if there are several."""
    return _VERBS.sub(lambda verb: _PLURALS[verb[0]], text) if len(ranks) > 1 else text


def _with_no_culprit(ranks: Mapping[int, RankState]) -> str:
    """Gives the key of the remedy."""
    states = ranks.values()
    if any(each.on_a_device for each in states) and not any(e.has_collectives for e in states):
        return "unrecorded"
    places = {classify.at(each.frames) for each in states if each.frames}
    return "differs" if len(places) > 1 else "together"


def _heading(standstill: StalledRanks) -> str:
    if standstill.seconds is None:
        return ""
    if standstill.after_step is None:
        return f"The job did not move in the {standstill.seconds:.0f} s that were sampled"
    since = (
        f"after step {standstill.after_step}" if standstill.after_step else "before its first step"
    )
    stood = "stood" if standstill.is_over else "has stood"
    return f"The job {stood} still for {duration(standstill.seconds)}, {since}"


def _records(ranks: Mapping[int, RankState]) -> dict[int, RankRecord]:
    records = {rank: each.record for rank, each in ranks.items() if each.record is not None}
    for rank, each in ranks.items():
        record = records.get(rank, RankRecord())
        if each.peer is not None and all(operation.peer is None for operation in record.unfinished):
            name = each.frames[-1].function
            record.unfinished.append(Operation("", "", 0, name, each.peer, "", each.frames))
            records[rank] = record
    return records


def _by_their_stacks(
    ranks: Mapping[int, RankState], world: range, waits: Waits
) -> dict[int, Culprit]:
    """Finds the culprits where the flight recorder does not tell them."""
    if len(world) == 1:
        return {rank: Culprit("absent", None) for rank in ranks}
    idle = [
        r for r in world if r not in waits.waiting and not (r in ranks and ranks[r].seems_to_wait)
    ]
    if len(idle) == len(world) and any(rank not in ranks for rank in world):
        idle = list(ranks)
    return {rank: Culprit("absent", None) for rank in idle}


def _prefer_those_outside_collectives(waits: Waits, ranks: Mapping[int, RankState]) -> None:
    # A wait that is not on record, such as for a receive of gloo's, still shows in the stack.
    stuck = [
        r
        for r, each in ranks.items()
        if (each.frames or each.has_finished) and not each.seems_to_wait
    ]
    stuck = [rank for rank in stuck if rank not in waits.waiting or waits.culprits.get(rank)]
    in_a_cycle = any(culprit.fault == "cycle" for culprit in waits.culprits.values())
    if in_a_cycle:
        stuck = [r for r, each in ranks.items() if each.frames and not each.seems_to_wait]
    if not stuck:
        return
    for rank, culprit in list(waits.culprits.items()):
        if culprit.fault in ("absent", "cycle") and rank in ranks and ranks[rank].seems_to_wait:
            del waits.culprits[rank]
            for other in stuck:
                waits.culprits[other] = Culprit(
                    "absent", getattr(waits.culprits.get(other), "awaited", None)
                )
                waits.waiting.pop(other, None)


def _busy_workers(state: RankState) -> list[WorkerStack]:
    busy = [worker for worker in state.workers if classify.fetches(tuple(worker.frames))]
    return busy or [w for w in state.workers if not classify.is_a_wait(tuple(w.frames))]


def _in_the_worker(frames: list[Frame]) -> list[Frame]:
    return list(classify.in_the_worker(tuple(frames)))


def _finished(state: RankState) -> str:
    return f"has finished, after step {state.finished_after}," if state.has_finished else ""


def _frames(culprit: Culprit, state: RankState | None) -> list[Frame]:
    if state is None:
        return []
    if workers := _busy_workers(state):
        return _in_the_worker(workers[0].frames)
    called_from = culprit.own.frames if culprit.own else []
    # A host runs ahead of its device, so it has left the call in which that stands.
    is_ahead = culprit.fault in ("differs", "cycle") and state.on_a_device
    return called_from if (is_ahead and called_from) or not state.frames else state.frames


def _parting(
    rank: int, frames: list[Frame], ranks: Mapping[int, RankState], waits: Waits
) -> list[str]:
    """Finds the last call that a culprit and another rank share, and what each runs below it."""
    for other in sorted(ranks, key=lambda each: each in waits.culprits):
        culprit = waits.culprits.get(other) or Culprit("differs", None, waits.waiting.get(other))
        theirs = _frames(culprit, ranks[other])
        pairs = enumerate(zip(frames, theirs, strict=False))
        depth = next((n for n, (one, another) in pairs if one[:3] != another[:3]), None)
        if depth is not None and frames[depth][:2] == theirs[depth][:2]:
            place = classify.place(classify.with_modules(frames)[depth])
            return [
                f"they part in {place.function} ({place.file}): rank {rank} is at "
                f"{_below(frames[depth:])}, and rank {other} at {_below(theirs[depth:])}"
            ]
    return []


def _below(frames: list[Frame]) -> str:
    """Names the first function of the user's and the innermost module, or else the first call."""
    line, *calls = classify.with_modules(frames)
    own = [frame for frame in calls if classify.origin(frame) is classify.Origin.USER]
    public = [frame for frame in calls if not classify.is_a_wrapper(frame)]
    named = dict.fromkeys([*own[:1], *[*filter(classify.is_a_layer, calls)][-1:]] or public[:1])
    return f"line {line.line}" + "".join(f", in {classify.place(f).function}" for f in named)


def _told(culprit: Culprit, state: RankState | None) -> tuple[str, str]:
    """Says what the rank does, and gives the key of the remedy."""
    awaited, own = culprit.awaited, culprit.own
    never = f" and has not entered {_named(awaited)}" if awaited else ""
    if awaited and not awaited.group:
        never = f" and has not answered another rank's {awaited.name}"
    if state is None:
        return f"left no record{never}", "missing"
    at = classify.at(_frames(culprit, state))
    if state.has_finished:
        return f"{_finished(state)}{never}", "gone"
    if culprit.fault == "differs" and own and awaited:
        if own.name == awaited.name:
            return f"gave {own.sizes} to {own}{at}, where others gave {awaited.sizes}", "differs"
        return f"entered {own}{at}, where others entered {awaited.name}", "differs"
    if culprit.fault == "cycle" and own:
        return (
            f"waits in {_named(own)}{at}, while others wait for it in {_named(awaited)}",
            "cycle",
        )
    is_held_by_its_device = state.on_a_device and state.seems_to_wait
    if culprit.fault == "unfinished" and own and (not state.frames or is_held_by_its_device):
        return f"never finished {_named(own)}{at}, though nothing holds that up", "unfinished"
    if workers := _busy_workers(state):
        stack = " > ".join(
            str(classify.place(frame)) for frame in _in_the_worker(workers[0].frames)[-4:]
        )
        on, key = _blocked_on(workers[0].target), _remedy_for(workers[0].target, "worker")
        if _has_inherited_a_lock(workers[0]):
            on += " that it inherited, locked, through a fork" if on else _IN_NATIVE_CODE
            key = "fork"
        which = f"which is{at or ' stuck'} ({stack}){on}"
        return f"waits for DataLoader worker {workers[0].pid}, {which}", key
    if not state.frames:
        last = classify.at(state.record.last_frames) if state.record else ""
        return f"never entered {_named(awaited)}" + (
            f"; its last collective was{last}" if last else ""
        ), "absent"
    if state.waits_for_its_device:
        return f"waits for its device{at}{never}", "unfinished"
    how = "is frozen (it holds the GIL, or is suspended)" if state.frozen else "is stuck"
    on, key = _blocked_on(state.target), _remedy_for(state.target, "absent")
    if not on and state.threads is not None and _waits_for_a_thread(state.frames):
        on, key = ", and no other thread of yours is left to end that wait", "no_thread"
        if state.threads:
            on, key = ", waiting for another thread", "thread"
    comma = "," if never and "," in at + on else ""
    return f"{how}{at}{on}{comma}{never}", key


def _waits_for_a_thread(frames: list[Frame]) -> bool:
    # A library may have threads of its own, so the wait must be one that the user has written.
    callers = [f for f in frames if classify.package(f) not in ("queue", "threading")]
    is_users = bool(callers) and classify.origin(callers[-1]) is classify.Origin.USER
    return is_users and callers[-1] is not frames[-1]


def _remedy_for(target: Awaited | None, otherwise: str) -> str:
    if target is None:
        return otherwise
    return target[0] if target[0] in ("full_pipe", "empty_pipe", "child", "workers") else "blocked"


def _blocked_on(target: Awaited | None) -> str:
    return "" if target is None else f", waiting for {incidents.describe_awaited(target)}"


def _has_inherited_a_lock(worker: WorkerStack) -> bool:
    # A wait for a queue or an event is also one on a lock, but has a frame of Python's.
    has_a_holder = worker.target is not None and bool(worker.target[2])
    is_a_wait = classify.is_a_wait(tuple(worker.frames))
    return worker.is_alone_after_a_fork and not has_a_holder and not is_a_wait


def _named(operation: Operation | None) -> str:
    if operation is None:
        return "what the others wait in"
    return str(operation) if operation.group else f"a {operation.name} with rank {operation.peer}"


def _the_others(ranks: Mapping[int, RankState], waits: Waits, unseen: set[int]) -> list[str]:
    alike = defaultdict(list)
    for rank, each in ranks.items():
        if rank in waits.culprits:
            continue
        operation = waits.waiting.get(rank)
        at = classify.at(each.frames or (operation.frames if operation else []))
        what = f"waiting in {_named(operation)}," if operation else "standing"
        alike[_finished(each) or f"{what}{at}".rstrip(",")].append(rank)
    largest = sorted(alike.items(), key=lambda item: -len(item[1]))
    said = [f"{named_ranks(same)}: {text}" for text, same in largest[:MOST_GROUPS]]
    if rest := [rank for _, same in largest[MOST_GROUPS:] for rank in same]:
        said.append(f"{named_ranks(rest)}: waiting in {len(largest) - MOST_GROUPS} other places")
    return said + ([f"{named_ranks(unseen)}: no record"] if unseen else [])


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
