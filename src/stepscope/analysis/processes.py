"""Where processes that were sampled by the clock spent their time."""

from collections.abc import Iterator

from msgspec import Struct

from stepscope import classify
from stepscope.analysis.ledger.accounts import Accounts
from stepscope.analysis.metrics import owners, sampled_flame
from stepscope.analysis.metrics.standstill import state_if_still
from stepscope.analysis.metrics.timed_profile import TimedProfile
from stepscope.analysis.model.digest import Flame
from stepscope.analysis.model.profile import main_state, may_wait_for_the_device, share_in, total_us
from stepscope.analysis.thresholds import FEWEST_SAMPLES
from stepscope.classify import Activity
from stepscope.store.samples import State

_MOST_PLACES = 30
_DOING = {
    State.PYTHON: "holding the GIL",
    State.NATIVE: "computing in native code",
    State.BLOCKED: "blocked",
}


class SampledPlace(Struct):
    name: str
    share: float
    doing: str
    # It computes outside any module, as both a loss and a metric do.
    unclear: bool


class SampledProcess(Struct):
    rank: int
    pid: int
    seconds: float
    count: int
    can_be_judged: bool
    places: list[SampledPlace]
    flame: Flame
    # Where it stood, if the job did not move.
    stack: list[str] = []
    on_a_device: bool = False


def caveats(profile: TimedProfile) -> Iterator[str]:
    idle_us = total_us(profile.idle)
    if (idle := idle_us / (idle_us + profile.us or 1)) > 0.05:
        stacks = owners.grouped(profile.idle, lambda sample: sample.stack).values()
        at = classify.at(max(stacks, key=total_us)[0].stack)
        yield f"It waits for work {idle:.0%} of the time{at}. The shares leave that out."
    if profile.count and not profile.doing(Activity.MODEL) and (still := state_if_still(profile)):
        yield f"It stayed{classify.at(still.frames)}. It is stuck there, or needs longer."
    elif profile.stored.outside and not profile.trains:
        yield "No backward pass or optimizer step was seen in these seconds."
    if share_in(profile.samples, State.UNKNOWN) > 0.1:
        yield "The samples do not tell if a thread runs or is blocked, so causes may be missed."
    if profile.settings.device != "CPU":
        yield "The samples are the host's. Any line that calls torch may only wait for the device."


def summed_up(profile: TimedProfile, accounts: Accounts, *, hangs: bool) -> SampledProcess:
    still = state_if_still(profile) if hangs else None
    found = []
    for account in accounts.all:
        kind = "" if account.owner or account.call else account.name
        for owner in owners.outer_owners(account.by_rank.get(profile.rank, ()), accounts):
            words = ", ".join(filter(None, [kind, _DOING.get(main_state(owner.samples))]))
            unclear = not kind and may_wait_for_the_device(owner.samples)
            share = round(owner.us / profile.us, 4)
            found += [SampledPlace(owner.name, share, words, unclear)] * (share >= 0.01)
    return SampledProcess(
        rank=profile.rank,
        pid=profile.stored.job.pid,
        seconds=round(profile.seconds, 3),
        count=profile.count,
        can_be_judged=profile.count >= FEWEST_SAMPLES,
        places=sorted(found, key=lambda place: -place.share)[:_MOST_PLACES],
        flame=sampled_flame.build(profile, "At work"),
        stack=[f"{f.function} ({f.file}:{f.line})" for f in (still.frames if still else ())],
        on_a_device=profile.settings.device != "CPU",
    )
