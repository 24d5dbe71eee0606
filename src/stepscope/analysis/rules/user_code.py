"""Whatever the loop does beside training: its own code, saving, logging and evaluation."""

from collections.abc import Iterator
from dataclasses import replace

from stepscope import classify
from stepscope.analysis.metrics import cores, owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.model.profile import Sample, total_us
from stepscope.analysis.rules import sample_rule
from stepscope.analysis.rules.sample_rule import SampleRule, cause, is_large, time_taken
from stepscope.base.units import duration_us
from stepscope.classify import Activity, Purpose
from stepscope.store.samples import State

_SPREAD_SHARE = 0.35
_SUMMARIES = {
    "checkpoint": "{who} pauses to save in {place}",
    "data_loading": "{who} waits for data from {place}",
    "evaluation": "{who} pauses to evaluate in {place}",
    "logging": "{who} waits for logging in {place}",
    "user_code": "The loop spends its time in {place}",
}
KINDS = tuple(_SUMMARIES)
FOR_THE_MODEL = "Run it on larger batches or less often, or in another process beside training."
FOR_GENERATION = (
    "Generate with an inference engine such as vLLM or SGLang, in larger batches and with a KV "
    "cache, and cap the length. Give generation more of the devices, or let it run a step ahead of "
    "training."
)
_WITH_NO_TRAINING = "Make it faster, or let it overlap with the work on other samples or requests."
_REMEDIES = {
    "checkpoint": "Save less often, or in the background (torch.distributed.checkpoint can).",
    "data_loading": "Prepare the data once beforehand, or make batches ahead of time in a "
    "DataLoader's workers.",
    "evaluation": "Evaluate less often or on fewer batches, or from checkpoints in another job.",
    "logging": "Log less often, or hand the records to a thread (logging.handlers.QueueHandler).",
}
_SETTINGS = {
    ("checkpoint", "transformers"): "save_steps",
    ("evaluation", "transformers"): "eval_steps",
    ("logging", "transformers"): "logging_steps",
    ("checkpoint", "lightning"): "ModelCheckpoint's every_n_train_steps",
    ("evaluation", "lightning"): "val_check_interval",
    ("logging", "lightning"): "log_every_n_steps",
}


class UserCode(SampleRule):
    kinds = (*KINDS, "waiting_for_thread")

    def on_a_rank(self, sampled: SampledSteps) -> Iterator[Finding]:
        evaluation = sampled.profile.doing(Activity.EVALUATION)
        if evaluation and is_large(sampled, lost_us := sampled.beside_training_us(evaluation)):
            yield _about_the_model(sampled, evaluation, lost_us)
        small = []
        found = owners.outer_owners(sampled.profile.doing(Activity.OTHER), sampled.profile)
        timed = [(owner, _own_us(sampled, owner)) for owner in found]
        for owner, lost_us in timed:
            callers_us = [us for each, us in timed if owner.helper and each.helper == owner.helper]
            if is_large(sampled, lost_us) or _shares_a_large_helper(sampled, lost_us, callers_us):
                yield _about(sampled, kind_of(owner), owner, lost_us)
            elif owner.is_users and owner.where:
                small.append((owner, lost_us))
        if is_large(sampled, lost_us := sum(us for _, us in small), _SPREAD_SHARE):
            yield _spread(sampled, small, lost_us)


def _shares_a_large_helper(sampled: SampledSteps, own_us: float, callers_us: list[float]) -> bool:
    """Callers that have like parts of one slow helper are all named, however small each is."""
    is_like_them = len(callers_us) > 1 and own_us > max(callers_us) / 4
    return is_like_them and is_large(sampled, sum(callers_us))


def _own_us(sampled: SampledSteps, owner: Owner) -> float:
    """A line that calls the model also frees its tensors, and tends to lose its core just then."""
    lost_us, profile = sampled.exposed_us(owner.samples), sampled.profile
    lines = {sample.stack[-1] for sample in owner.samples if sample.stack and sample.runs}
    if any(not lines.isdisjoint(sample.stack) for sample in profile.doing(*classify.COMPUTE)):
        return max(lost_us - cores.states_us(profile)["waiting_for_a_core"], 0)
    return lost_us


def kind_of(owner: Owner) -> str:
    return "user_code" if owner.purpose is None else owner.purpose.value


def _about_the_model(sampled: SampledSteps, samples: list[Sample], lost_us: float) -> Finding:
    """In every step, an evaluation looks the same as a rollout or a teacher's forward pass."""
    owner = replace(owners.outer_owners(samples, sampled.profile)[0], samples=samples)
    purposes = {each for sample in samples for each in classify.purposes(sample.stack)}
    is_rare = sampled.profile.pauses(samples) or sampled.profile.stored.without_steps
    if Purpose.EVALUATION in purposes or (is_rare and Purpose.GENERATION not in purposes):
        return _about(sampled, "evaluation", owner, lost_us)
    return cause(
        sampled,
        "user_code",
        lost_us,
        owner,
        summary=f"The loop runs the model for longer than it trains it, in {owner.name}",
        evidence=f"{time_taken(sampled, samples, lost_us)} goes to {owner.name}, with no "
        "backward pass to match",
        remedy=FOR_GENERATION if Purpose.GENERATION in purposes else FOR_THE_MODEL,
    )


def _about(sampled: SampledSteps, kind: str, owner: Owner, lost_us: float) -> Finding:
    taken = time_taken(sampled, owner.samples, lost_us)
    if (other := _thread_waited_for(sampled, owner)) is not None:
        return cause(
            sampled,
            "data_loading" if kind == "data_loading" else "waiting_for_thread",
            lost_us,
            other,
            summary=f"{sampled.profile.subject} waits for another thread, which is in {other.name}",
            evidence=f"{taken} goes to the wait in {owner.name}. Meanwhile that thread is the only "
            f"one at work{other.inside}{sample_rule.doing(other.samples)}",
            remedy="Use more such threads, so that their waits overlap."
            if sample_rule.is_blocked(other.samples)
            else "Make that work faster, or move it to other processes.",
            where=[*other.where[:2], *owner.where[:1]],
        )
    trains = not sampled.profile.stored.without_steps or sampled.profile.doing(Activity.BACKWARD)
    doing = "" if kind == "evaluation" else sample_rule.doing(owner.samples)
    return cause(
        sampled,
        kind,
        lost_us,
        owner,
        summary=_SUMMARIES[kind].format(who=sampled.profile.subject, place=owner.name),
        evidence=f"{taken} goes to {owner.name}{owner.inside}{doing}",
        remedy=_WITH_NO_TRAINING if kind == "user_code" and not trains else remedy(kind, owner),
    )


def remedy(kind: str, owner: Owner) -> str:
    if kind == "user_code" and sample_rule.waits_for_another(owner.samples):
        return sample_rule.FOR_THE_OTHER
    if kind == "user_code" and sample_rule.is_blocked(owner.samples):
        return (
            "Do it less often, or on a thread of its own, so that training need not wait. If it "
            "waits for a lock, shorten what other threads do while they hold that."
        )
    if kind == "user_code":
        return "Do it less often or on less data, vectorise it, or move it to another process."
    stack = owner.samples[0].stack
    packages = {classify.package(frame).removeprefix("pytorch_") for frame in stack}
    settings = [
        name for (of, package), name in _SETTINGS.items() if of == kind and package in packages
    ]
    by_framework = kind == "evaluation" or not owner.is_users
    return _REMEDIES[kind] + (f" See {settings[0]}." if settings and by_framework else "")


def _thread_waited_for(sampled: SampledSteps, owner: Owner) -> Owner | None:
    """Gives None unless one function stands out among what the other threads did meanwhile."""
    waits = [s for s in owner.samples if s.state is State.BLOCKED and classify.is_a_wait(s.stack)]
    if 2 * total_us(waits) < owner.us:
        return None
    meanwhile = [s for wait in waits for s in sampled.profile.others_by_time.get(wait.time_ns, ())]
    found = owners.owners(
        [s for s in meanwhile if not classify.is_a_wait(s.stack)],
        sampled.profile,
        owners.nothing_is_the_loop,
    )
    found = [other for other in found if other.where and 2 * len(other.samples) > len(waits)]
    found = [other for other in found if not sample_rule.is_blocked(other.samples)] or found
    return found[0] if len(found) == 1 else None


def _spread(sampled: SampledSteps, small: list[tuple[Owner, float]], lost_us: float) -> Finding:
    largest = sorted(small, key=lambda pair: -pair[1])[:3]
    listed = ", ".join(f"{owner.name} {duration_us(us)}" for owner, us in largest)
    return cause(
        sampled,
        "user_code",
        lost_us,
        None,
        summary="The loop spends its time in many small things beside training",
        evidence=f"{duration_us(lost_us)} {sampled.profile.each} goes to {len(small)} places, "
        f"led by {listed}",
        remedy="Do them every so many steps rather than in each.",
        where=[owner.where[0] for owner, _ in largest],
    )
