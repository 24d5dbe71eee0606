"""Steps that did something more than train, such as an evaluation or a checkpoint."""

from statistics import median

from stepscope.analysis.metrics import owners
from stepscope.analysis.model.digest import Step, Symptom
from stepscope.analysis.model.profile import Profile
from stepscope.base.units import duration_us

_TIMES_AS_LONG = 2
_FEWEST_OTHERS = 2
# A longer batch, or a wait for data, is part of training.
_TRAINING = ("data_loading", "backward", "optimizer")


def set_apart(steps: list[Step], profile: Profile | None, gap: Symptom | None) -> list[str]:
    """Marks the unusual steps, and returns a note on the longest."""
    others = sorted(steps, key=lambda step: step.duration_us)[: len(steps) // 2 + 1]
    if len(steps) <= _FEWEST_OTHERS:
        return []
    usual_us = median(step.duration_us for step in others)
    usual_training_us = median(map(_training_us, others))
    for step in steps:
        more_us = step.duration_us - usual_us
        trained_more = _training_us(step) - usual_training_us > more_us / 5
        step.set_apart = (
            step.duration_us > _TIMES_AS_LONG * others[-1].duration_us and not trained_more
        )
    if not (apart := [step for step in steps if step.set_apart]):
        return []
    longest = max(apart, key=lambda step: step.duration_us)
    more = f", and {len(apart) - 1} more like it" * (len(apart) > 1)
    in_the_gap = [f", with the host in {call}" for call in gap.culprits[:1]] if gap else []
    where = _mostly_in(longest, profile) or "".join(in_the_gap)
    return [
        f"Step {longest.step} took {duration_us(longest.duration_us)}{where}"
        f", against {duration_us(usual_us)} for the others. The step time leaves it out{more}."
    ]


def _training_us(step: Step) -> float:
    return sum(step.phases_us.get(phase, 0) for phase in _TRAINING)


def _mostly_in(step: Step, profile: Profile | None) -> str:
    if profile is None:
        return ""
    samples = [s for s in profile.samples if s.traced and s.step == step.step]
    found = owners.outer_owners(samples, profile)
    large = found and found[0].where and 2 * len(found[0].samples) > len(samples)
    return f", mostly in {found[0].name}" if large else ""
