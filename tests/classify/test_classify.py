"""What a stack is doing goes by the code that it calls, and never by the user's names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepscope import classify
from stepscope.classify import Activity, Purpose
from stepscope.monitor.watch.triggers import Overrun
from stepscope.store.samples import Frame

CALL = "torch.nn.modules.module:Module._call_impl"
TEMPTING = """forward backward closure evaluate validation_step get_batch Uploader.run rollout
generate save_checkpoint save_pretrained load_data log_metrics Net.forward _worker_loop wait"""


def stack(*calls):
    """Each call is "module:function" of a library, or the name of a function of the user's."""
    return tuple(
        Frame(name, f"/site-packages/{module}.py", 1, module)
        if module
        else Frame(name, "/job/train.py", 1, "train")
        for module, _, name in (call.rpartition(":") for call in ("main", *calls))
    )


def verdicts(frames):
    return (
        classify.activity(frames),
        classify.purposes(frames),
        classify.may_wait_for_ranks(frames),
        classify.worker_depth(frames),
    )


@given(
    st.lists(st.sampled_from(TEMPTING.split()), min_size=1, max_size=3),
    st.sampled_from(
        [(), (CALL,), ("torch.optim.optimizer:wrapper",), ("torch.serialization:save",)]
    ),
    st.booleans(),
)
def test_the_users_names_change_nothing(names, library, is_outside):
    def around(own):
        return stack(*own, *library) if is_outside else stack(*library, *own)

    assert verdicts(around(names)) == verdicts(around(["work"] * len(names)))


@pytest.mark.parametrize(
    ("calls", "activity"),
    [
        (("torch.optim.lbfgs:LBFGS.step", "objective"), Activity.OTHER),
        (("torch.optim.lbfgs:LBFGS.step", "objective", CALL), Activity.MODEL),
        (("torch.optim.optimizer:wrapper", "Lion.step"), Activity.OPTIMIZER),
        (("torch.autograd.function:Function.apply", "Op.forward"), Activity.MODEL),
        ((CALL, "torchmetrics.metric:Metric.forward"), Activity.OTHER),
        ((CALL, "Net.forward", CALL, "torchvision.transforms.v2:Resize.forward"), Activity.MODEL),
    ],
)
def test_activities(calls, activity):
    assert classify.activity(stack(*calls)) is activity


@pytest.mark.parametrize(
    ("call", "purposes"),
    [
        ("torch.serialization:save", {Purpose.CHECKPOINT}),
        ("torch.serialization:load", set()),
        ("transformers.trainer:Trainer.evaluation_loop", {Purpose.EVALUATION}),
        ("transformers.trainer:Trainer._maybe_log_save_evaluate", set()),
        ("lightning.pytorch.loops.evaluation_loop:_EvaluationLoop.run", {Purpose.EVALUATION}),
        ("transformers.generation.utils:GenerationMixin.generate", {Purpose.GENERATION}),
        ("numpy._core.memmap:memmap.__getitem__", {Purpose.DATA}),
        ("PIL.Image:Image.save", set()),
        ("wandb.sdk.wandb_run:Run.log", {Purpose.LOGGING}),
    ],
)
def test_purposes(call, purposes):
    assert classify.purposes(stack(call)) == purposes


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        ("torch.distributed.distributed_c10d:barrier", True),
        ("torch.autograd.graph:_engine_run_backward", True),
        ("torch.distributed.checkpoint.filesystem:_write_item", False),
        ("torch.nn.modules.linear:Linear.forward", False),
    ],
)
def test_who_may_wait_for_other_ranks(call, waits):
    assert classify.may_wait_for_ranks(stack(call)) == waits


@pytest.mark.parametrize(("outer", "named"), [(("evaluate",), "evaluate"), ((), "Net.forward")])
def test_a_slow_step_is_put_down_to_the_users_function(outer, named):
    overrun = Overrun(7)
    for layer in ("linear:Linear.forward", "conv:Conv2d.forward"):
        overrun.add(stack(*outer, CALL, "Net.forward", CALL, f"torch.nn.modules.{layer}"), 1000)
    frame, share = overrun.owner(stack())
    assert (frame.function, share) == (named, 1)
