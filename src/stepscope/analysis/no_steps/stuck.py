"""Whether a job that was sampled from outside stood still, and who holds it up."""

from collections import Counter
from collections.abc import Mapping

from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity, Origin, Stack
from stepscope.analysis.model.profile import share_in, threads_of
from stepscope.analysis.no_steps.profile import TimedProfile
from stepscope.analysis.trouble import hangs
from stepscope.analysis.trouble.hangs import Standing
from stepscope.store.samples import State
from stepscope.store.trouble import WorkerStack

_STILL = 0.95
_AWAKE = 0.02


def about_a_hang(profiles: Mapping[int, TimedProfile]) -> Finding | None:
    ranks = {rank: found for rank, each in profiles.items() if (found := standing(each))}
    outside = next(iter(profiles.values())).stored.outside
    if outside is None or len(ranks) < len(profiles):
        return None
    waits = len(ranks) > 1 and any(each.seems_to_wait for each in ranks.values())
    if not waits and not all(map(_is_asleep, profiles.values())):
        return None
    seconds = max(profile.seconds for profile in profiles.values())
    heading = f"The job did not move in the {seconds:.0f} s that were sampled"
    finding = hangs.about_a_hang(
        ranks, 0 if outside.world_size > len(ranks) else len(ranks), heading
    )
    if finding is not None:
        finding.evidence += " A wait that is only long would look the same."
    return finding


def standing(profile: TimedProfile) -> Standing | None:
    """None unless it stayed in one function of the user's, doing one thing."""
    samples, outside = [*profile.samples, *profile.idle], profile.stored.outside
    if not samples or outside is None:
        return None
    stack = Counter(sample.stack for sample in samples).most_common(1)[0][0]
    here = [sample for sample in samples if _own_calls(sample.stack) == _own_calls(stack)]
    doing = {code.activity(sample.stack) for sample in samples} - {Activity.OTHER}
    if len(here) < _STILL * len(samples) or doing - {code.activity(stack)}:
        return None
    awaits = bool(stack) and (stack[-1].file, stack[-1].line) in outside.waits
    workers = [
        WorkerStack(worker.pid, list(Counter(s.stack for s in its).most_common(1)[0][0]))
        for worker in profile.stored.workers
        for *_, its in threads_of(worker)
        if its and code.activity(stack) is Activity.LOADER
    ]
    return Standing(list(stack), line=".wait()" * awaits, workers=workers)


def _own_calls(stack: Stack) -> list[tuple[str, str]]:
    return [code.function_of(frame) for frame in stack if code.origin(frame) is Origin.USER]


def _is_asleep(profile: TimedProfile) -> bool:
    """Not a server that listens, and not a main thread that waits for a busy one."""
    samples = [*profile.samples, *profile.idle]
    is_quiet = profile.plain_period.cpu.process / profile.seconds < _AWAKE
    runs = share_in(samples, State.PYTHON, State.NATIVE) >= 1 - _STILL
    return is_quiet and not runs and not code.listens(samples[0].stack)
