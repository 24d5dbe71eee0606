"""Whatever the loop does beside training: its own code, saving, logging and evaluation."""

import re
from collections.abc import Iterator

from stepscope.analysis.findings import sample_rule
from stepscope.analysis.findings.sample_rule import SampleRule, cause, is_large, time_taken
from stepscope.analysis.metrics import cores, owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity
from stepscope.analysis.model.digest import Cause
from stepscope.analysis.model.profile import Sample, saves, total_us
from stepscope.base.units import duration_us
from stepscope.store.samples import State

_SPREAD_SHARE = 0.35
_MAKES_BATCHES = re.compile(
    r"__(next|iter|getitem)__$|batches$|collate|loader|prefetch"
    r"|(get|next|load|make|read|fetch|sample|build)_?(batch|data)",
    re.IGNORECASE,
)
_LOGGERS = {"logging", "loguru", "mlflow", "tensorboard", "tensorboardX", "tqdm", "wandb"}
_SUMMARIES = {
    "checkpoint": "Training pauses to save in {}",
    "data_loading": "Training waits for data from {}",
    "evaluation": "Training pauses to evaluate in {}",
    "logging": "Training waits for logging in {}",
    "user_code": "The loop spends its time in {}",
}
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
    name = "user_code"

    def causes(self, sampled: SampledSteps) -> Iterator[Cause]:
        if (evaluation := sampled.profile.doing(Activity.EVALUATION)) and is_large(
            sampled, total_us(evaluation)
        ):
            largest = sampled.owners(evaluation)[0]
            largest.samples = evaluation
            yield _about(sampled, "evaluation", largest, total_us(evaluation))
        small = []
        for owner in sampled.owners(sampled.profile.doing(Activity.OTHER)):
            if is_large(sampled, lost_us := _own_us(sampled, owner)):
                yield _about(sampled, kind_of(owner), owner, lost_us)
            elif owner.is_users and owner.where:
                small.append((owner, lost_us))
        if is_large(sampled, lost_us := sum(us for _, us in small), _SPREAD_SHARE):
            yield _spread(sampled, small, lost_us)


def _own_us(sampled: SampledSteps, owner: Owner) -> float:
    """A line that calls the model also frees its tensors, and tends to lose its core just then."""
    lost_us, profile = sampled.exposed_us(owner.samples), sampled.profile
    lines = {sample.stack[-1] for sample in owner.samples if sample.stack and sample.runs}
    if any(not lines.isdisjoint(sample.stack) for sample in profile.doing(*code.COMPUTE)):
        return max(lost_us - cores.states_us(profile)["waiting_for_a_core"], 0)
    return lost_us


def kind_of(owner: Owner) -> str:
    def mostly(samples: Iterator[Sample]) -> bool:
        return 2 * total_us(samples) > owner.us

    if mostly(s for s in owner.samples if saves(s.stack)):
        return "checkpoint"
    if mostly(s for s in owner.samples if _LOGGERS & set(map(code.package, s.stack))):
        return "logging"
    names = [frame.function for frame in owner.path[1:]]
    return "data_loading" if any(map(_MAKES_BATCHES.search, names)) else "user_code"


def _about(sampled: SampledSteps, kind: str, owner: Owner, lost_us: float) -> Cause:
    taken = time_taken(sampled, owner.samples, lost_us)
    if (other := _thread_waited_for(sampled, owner)) is not None:
        found = cause(
            sampled,
            "data_loading" if kind == "data_loading" else "waiting_for_thread",
            lost_us,
            other,
            summary=f"Training waits for another thread, which is in {other.name}",
            evidence=f"{taken} goes to the wait in {owner.name}. Meanwhile that thread is the only "
            f"one at work{other.inside}{sample_rule.doing(other.samples)}",
            remedy="Use more such threads, so that their waits overlap."
            if sample_rule.is_blocked(other.samples)
            else "Make that work faster, or move it to other processes.",
        )
        found.where = [*other.where[:2], *owner.where[:1]]
        return found
    doing = "" if kind == "evaluation" else sample_rule.doing(owner.samples)
    return cause(
        sampled,
        kind,
        lost_us,
        owner,
        summary=_SUMMARIES[kind].format(owner.name),
        evidence=f"{taken} goes to {owner.name}{owner.inside}{doing}",
        remedy=remedy(kind, owner),
    )


def remedy(kind: str, owner: Owner) -> str:
    if kind == "user_code" and sample_rule.is_blocked(owner.samples):
        return (
            "Do it less often, or on a thread of its own, so that training need not wait. If it "
            "waits for a lock, shorten what other threads do while they hold that."
        )
    if kind == "user_code":
        return "Do it less often or on less data, vectorise it, or move it to another process."
    stack = owner.samples[0].stack
    packages = {code.package(frame).removeprefix("pytorch_") for frame in stack}
    settings = [
        name for (of, package), name in _SETTINGS.items() if of == kind and package in packages
    ]
    by_framework = kind == "evaluation" or not owner.is_users
    return _REMEDIES[kind] + (f" See {settings[0]}." if settings and by_framework else "")


def _thread_waited_for(sampled: SampledSteps, owner: Owner) -> Owner | None:
    """None unless one function stands out among what the other threads did meanwhile."""
    waits = [s for s in owner.samples if s.state is State.BLOCKED and code.is_a_wait(s.stack)]
    if 2 * total_us(waits) < owner.us:
        return None
    meanwhile = [s for wait in waits for s in sampled.profile.others_by_time.get(wait.time_ns, ())]
    found = owners.owners(
        [s for s in meanwhile if not code.is_a_wait(s.stack)], owners.nothing_is_the_loop
    )
    found = [other for other in found if other.where and 2 * len(other.samples) > len(waits)]
    found = [other for other in found if not sample_rule.is_blocked(other.samples)] or found
    return found[0] if len(found) == 1 else None


def _spread(sampled: SampledSteps, small: list[tuple[Owner, float]], lost_us: float) -> Cause:
    largest = sorted(small, key=lambda pair: -pair[1])[:3]
    listed = ", ".join(f"{owner.name} {duration_us(us)}" for owner, us in largest)
    found = cause(
        sampled,
        "user_code",
        lost_us,
        None,
        summary="The loop spends its time in many small things beside training",
        evidence=f"{duration_us(lost_us)} {sampled.profile.each} goes to {len(small)} places, "
        f"led by {listed}",
        remedy="Do them every so many steps rather than in each.",
    )
    found.where = [owner.where[0] for owner, _ in largest]
    return found
