"""Calls that run the model without training it, and steps that stall."""

import re
from collections.abc import Sequence

from stepscope.analysis.advisers import user_code
from stepscope.analysis.advisers.cost import NO_KNOWN_CAUSE, Advice, Cost, doing
from stepscope.analysis.ledger.accounts import LONG_STEPS
from stepscope.analysis.ledger.step import only_waits
from stepscope.analysis.model.profile import Sample, runs_the_model
from stepscope.classify import Purpose

FOR_TEXT = (
    "Generate with an inference engine such as vLLM or SGLang, in larger batches and with a KV "
    "cache, and cap the length. Give generation more of the devices, or let it run a step ahead of "
    "training."
)
FOR_THE_MODEL = "Run the model there on larger batches, or in another process beside training."
LONG_SUMMARY = "Some steps take far longer than the rest"
FOR_LONG_STEPS = "Capture enough steps to hold a long one. That names the code."
_WAITS_FOR = {
    Purpose.REWARD: (
        "the reward",
        "Do it for all samples at once, in parallel processes, or for each sample as soon as it "
        "is generated, so that the devices need not wait.",
    ),
    Purpose.WEIGHT_TRANSFER: (
        "the transfer of weights",
        "Send the weights from device to device in large buckets, or only an adapter's.",
    ),
}
_OF_A_LANGUAGE_MODEL = re.compile(r"(transformers|trl)\.generation\.|transformers\.models\.")


def generates_text(samples: Sequence[Sample]) -> bool:
    """Tells whether the samples run a language model.

    An inference engine serves only the models that such libraries define.
    """
    modules = {frame.module for sample in samples for frame in sample.stack}
    return any(map(_OF_A_LANGUAGE_MODEL.match, modules))


def generation(cost: Cost) -> Advice | None:
    if (call := cost.call) is None or call.purpose in (None, Purpose.EVALUATION):
        return None
    if call.purpose in _WAITS_FOR:
        what, remedy = _WAITS_FOR[call.purpose]
    elif generates_text(cost.samples):
        what, remedy = "generation", FOR_TEXT
    else:
        what, remedy = "a loop that feeds the model its own output", FOR_THE_MODEL
    where = user_code.places(cost)
    summary = f"Training waits for {what} in {where[0]}"
    return Advice("user_code", summary, user_code.goes_to(cost), remedy, cost.owner, where)


def model_without_training(cost: Cost) -> Advice | None:
    """Advises on a call that runs the model without training it.

    Only a library's name for it shows that it evaluates. It may as well collect data.
    """
    runs_it = runs_the_model(cost.samples)
    if (call := cost.call) is None or not (cost.kind == "evaluation" or runs_it):
        return None
    where, remedy = user_code.places(cost), FOR_THE_MODEL
    summary = f"The loop runs the model without training it, in {where[0]}"
    if call.purpose is Purpose.EVALUATION:
        summary = f"Training pauses to evaluate in {where[0]}"
        remedy = "Evaluate less often or on fewer batches." + user_code.setting_for(cost)
    elif cost.kind == "evaluation":
        remedy = f"If that is an evaluation, run it less often or on fewer batches. {remedy}"
    elif cost.kind != "user_code":
        return None
    return Advice(cost.kind, summary, user_code.goes_to(cost), remedy, cost.owner, where)


def stalls(cost: Cost) -> Advice | None:
    """Advises on steps that stall.

    On a device, a line of torch's operators may only be where the host waits.
    """
    if cost.kind != LONG_STEPS:
        return None
    summary, evidence, samples = LONG_SUMMARY, user_code.goes_to(cost), cost.samples
    if cost.profile.on_a_device and only_waits(samples):
        evidence += ". The host may compute there, or only wait for the device"
        return Advice(LONG_STEPS, summary, evidence, FOR_LONG_STEPS)
    summary += f", in {cost.owner.name}"
    return Advice(LONG_STEPS, summary, evidence + doing(samples), NO_KNOWN_CAUSE, cost.owner)
