"""What a finding from stack samples consists of, and when samples are enough to make one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import sqrt

from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model.digest import Cause, Digest
from stepscope.analysis.model.profile import Sample, share_in
from stepscope.base.units import duration_us
from stepscope.store.samples import State

SMALLEST_SHARE = 0.15
_SMALLEST_US = 500
# Even if chance has added this many standard errors, this share must remain.
_ERRORS, _CERTAIN_SHARE = 1.5, 0.08
# With fewer, the samples cannot rule anything out.
_ENOUGH_SAMPLES = 40


class SampleRule(ABC):
    name: str

    @abstractmethod
    def causes(self, sampled: SampledSteps) -> Iterator[Cause]:
        """They are stored in the digest."""


def has_enough_samples(digest: Digest) -> bool:
    return digest.sampled is not None and digest.sampled.count >= _ENOUGH_SAMPLES


def is_large(sampled: SampledSteps, lost_us: float, smallest_share: float = SMALLEST_SHARE) -> bool:
    share, count = lost_us / sampled.profile.step_us, sampled.profile.count
    if share < smallest_share or lost_us < _SMALLEST_US or share * count < 4:
        return False
    return share - _ERRORS * sqrt(max(share * (1 - share), 0) / count) >= _CERTAIN_SHARE


def cause(
    sampled: SampledSteps,
    kind: str,
    lost_us: float,
    owner: Owner | None,
    *,
    summary: str,
    evidence: str,
    remedy: str,
) -> Cause:
    return Cause(
        kind=kind,
        summary=summary,
        evidence=evidence,
        remedy=remedy,
        share=round(min(lost_us / sampled.profile.step_us, 1), 4),
        saving_us=round(lost_us, 1),
        where=[] if owner is None else owner.where,
        call_path=[] if owner is None else owner.call_path,
    )


def time_taken(sampled: SampledSteps, samples: Sequence[Sample], lost_us: float) -> str:
    """Such as "52.0 ms a step", and how often it comes if not in every step."""
    pauses, steps = sampled.profile.pauses(samples), sampled.profile.steps
    each_step = f"{duration_us(lost_us)} {sampled.profile.each}"
    if not pauses:
        return each_step + " with the device idle" * sampled.sees_the_device
    each = duration_us(lost_us * steps / pauses)
    if pauses == 1:
        return f"{each}, once in the {steps} sampled steps ({each_step} if it recurs that often),"
    return f"{each} in {pauses} of {steps} sampled steps, or {each_step},"


def is_blocked(samples: Sequence[Sample]) -> bool:
    return share_in(samples, State.BLOCKED) > 0.5


def doing(samples: Sequence[Sample]) -> str:
    words = {
        State.PYTHON: "holding the GIL, in Python or a library",
        State.NATIVE: "computing in native code",
        State.BLOCKED: "blocked, on a file, a socket, a lock or a sleep",
    }
    state = max(words, key=lambda state: share_in(samples, state))
    share = share_in(samples, state)
    return f"; {share:.0%} of that is spent {words[state]}" if share >= 0.5 else ""
