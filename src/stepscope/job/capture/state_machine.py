"""The state machine: (state, step, request) in, actions out. No torch, files, clock or threads."""

from dataclasses import dataclass, replace

from stepscope.config.model import AS_SOON_AS_POSSIBLE, Request
from stepscope.protocol.shared_memory import NEVER
from stepscope.store.outcome import WATCH_IS_SET, Kind


@dataclass(frozen=True)
class Pending:
    request: Request
    start: int
    windows_left: int | None
    first: bool = True
    held_by: str | None = None
    # What the user had asked for when a trigger or a single capture came in between.
    then: "Pending | None" = None


@dataclass(frozen=True)
class Open:
    request: Request
    warmup_left: int
    recorded: int = 0


@dataclass(frozen=True)
class State:
    pending: Pending | None = None
    open: Open | None = None


@dataclass(frozen=True)
class Prepare:
    request: Request
    planned: int
    step: int


@dataclass(frozen=True)
class Record:
    step: int


@dataclass(frozen=True)
class Mark:
    step: int


@dataclass(frozen=True)
class Stop:
    """`reason` is None for a window that ran its course, `began` false within the warm-up."""

    recorded: int
    began: bool = True
    reason: str | None = None


@dataclass(frozen=True)
class Note:
    request: Request
    kind: Kind
    message: str
    loud: bool = False


Action = Prepare | Record | Mark | Stop | Note
Result = tuple[State, list[Action]]


def wake_step(state: State) -> int:
    """Returns the number of finished steps until which the machine need not hear of them."""
    if state.open is not None:
        return 0
    return NEVER if state.pending is None else state.pending.start


def on_request(state: State, step: int, request: Request, rank: int) -> Result:
    """Takes a request. The newest request replaces one that still waits. An open window runs on."""
    if request.trigger is not None:
        return _on_trigger(state, step, request)
    actions: list[Action] = []
    if not request.interjects:
        state, actions = drop_pending(state, "a newer request replaced it")
    config, start = request.config, request.start_step

    def ignored(why: str, *, loud: bool) -> Result:
        return state, [*actions, Note(request, "ignored", f"nothing is captured: {why}", loud)]

    if start == 0 and config.is_only_for_the_watch:
        return state, [*actions, Note(request, "ignored", WATCH_IS_SET)]
    if start == 0 and "start_step" in config.given:
        return ignored("start_step is 0", loud=False)
    if start == 0:
        why = 'start_step is left out. Add "start_step": -1 to capture now'
        return ignored(why, loud=not config.sets_the_watch)
    if not config.selects(rank):
        empty = not config.rank_list
        why = "is_rank is true and rank_list is empty" if empty else "not in rank_list"
        return ignored(why, loud=empty)
    if 0 < start <= step and not request.agreed:
        return ignored(_passed(start, step), loud=True)
    when = "at the next step" if start == AS_SOON_AS_POSSIBLE else f"at step {start}"
    actions.append(Note(request, "accepted", f"a window opens {when}"))
    pending = Pending(request, start, config.window_count, then=state.pending)
    return replace(state, pending=_in_turn(pending)), actions


def _in_turn(first: Pending) -> Pending:
    """Lets the next in line go first if it is due first. A series gives way where both overlap."""
    if (second := first.then) is None:
        return first
    if first.request.interjects:
        goes_first = second.start + second.request.config.length <= first.start
    else:
        goes_first = second.start < first.start + first.request.config.length
    if not goes_first:
        return first
    return replace(second, then=_in_turn(replace(first, then=second.then)))


def _on_trigger(state: State, step: int, request: Request) -> Result:
    # It never costs the user a window, nor makes one late.
    assert request.trigger is not None
    waiting, why = state.pending, f"{request.trigger['kind']}: {request.trigger['message']}"
    over_by = max(request.start_step, step + 1) + request.config.period
    if waiting is not None and (waiting.start <= over_by or waiting.request.trigger is not None):
        return state, [Note(request, "ignored", f"a window is about to open anyway ({why})")]
    note = Note(request, "accepted", f"a window opens for {why}", loud=True)
    return replace(state, pending=Pending(request, request.start_step, 1, then=waiting)), [note]


def on_renumber(state: State, step: int) -> Result:
    """Takes the job's own step number, as after a resume."""
    if state.pending is not None and 0 < state.pending.start <= step:
        return drop_pending(state, _passed(state.pending.start, step), loud=True)
    return state, []


def drop_pending(state: State, why: str, *, loud: bool = False) -> Result:
    if state.pending is None:
        return state, []
    what = "no window opens" if state.pending.first else "no more windows open"
    note = Note(state.pending.request, "dropped", f"{what}: {why}", loud)
    state, more = drop_pending(replace(state, pending=state.pending.then), why, loud=loud)
    return state, [note, *more]


def advance(
    state: State, step: int, cut_reason: str | None = None, *, time_is_up: bool = False
) -> Result:
    """Takes one more finished step, which makes `step` in all."""
    window = state.open
    if window is None:
        return state, []
    if window.warmup_left and cut_reason:
        return cut(state, cut_reason)
    if window.warmup_left:
        window = replace(window, warmup_left=window.warmup_left - 1)
        return replace(state, open=window), [] if window.warmup_left else [Record(step)]
    window = replace(window, recorded=window.recorded + 1)
    if window.recorded == window.request.config.most_steps or time_is_up:
        return replace(state, open=None), [Stop(window.recorded)]
    state = replace(state, open=window)
    return cut(state, cut_reason) if cut_reason else (state, [Mark(step)])


def is_due(state: State, step: int) -> bool:
    return state.open is None and state.pending is not None and state.pending.start <= step


def try_open(state: State, step: int, obstacle: str | None) -> Result:
    pending = state.pending
    if pending is None or not is_due(state, step):
        return state, []
    request, config = pending.request, pending.request.config
    if not pending.first and config.every and (obstacle or step > pending.start):
        # A series stays on its grid of steps, where the other ranks are.
        following = pending.start + ((step - pending.start) // config.period + 1) * config.period
        why = obstacle or "that step went by"
        note = Note(request, "skipped", f"no window at step {pending.start}: {why}")
        return replace(state, pending=_in_turn(replace(pending, start=following))), [note]
    if obstacle:
        if obstacle == pending.held_by:
            return state, []
        note = Note(request, "delayed", f"the window waits: {obstacle}", loud=True)
        return replace(state, pending=replace(pending, held_by=obstacle)), [note]
    planned = step if pending.start == AS_SOON_AS_POSSIBLE else pending.start
    actions: list[Action] = [Prepare(request, planned, step)]
    if not config.warmup:
        actions.append(Record(step))
    return State(_next_in_series(pending, planned), Open(request, config.warmup)), actions


def cut(state: State, reason: str) -> Result:
    """Ends the open window early."""
    if state.open is None:
        return state, []
    stop = Stop(state.open.recorded, not state.open.warmup_left, reason)
    return replace(state, open=None), [stop]


def _next_in_series(pending: Pending, planned: int) -> Pending | None:
    if pending.windows_left == 1:
        return pending.then
    left = None if pending.windows_left is None else pending.windows_left - 1
    start = planned + pending.request.config.period
    return _in_turn(Pending(pending.request, start, left, first=False, then=pending.then))


def _passed(start: int, step: int) -> str:
    return f"start_step {start} has passed; the job is at step {step}. Use -1 to capture now"
