"""Jobs that turn to NaN: what the watch says of them, and what a look inside their steps does."""

import json

import numpy as np
import pytest
from harness import TRAIN, cli, long, shared_data, wait_for, write_config
from rank_harness import forked_ranks
from receiver import Receiver

from stepscope.analysis import analyse

# The distance of a pair of equal samples is 0, and its root has no gradient.
ROOT_OF_ZERO = """
pause, last_step, clips = 0.002, 60, False
def distance(a, b):
    return (a - b).pow(2).sum(1).sqrt()
def train_step():
    global step
    left, right = torch.randn(2, 4, 8).to(next(model.parameters()).device)
    if step == 40 and os.environ.get("RANK", "1") == "1":
        right[0] = left[0]
    if step in (20, 50):
        torch.save({"step": step}, f"{os.getpid()}.part")
        os.replace(f"{os.getpid()}.part", f"at{step}.pt")
    if step in (30, 45):
        torch.save({"step": step}, "last.pt")
    optimizer.zero_grad()
    distance(*model(torch.cat((left, right))).chunk(2)).mean().backward()
    if clips:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    step += 1
model[1].p = 0
"""
ATTENTION = """
pause, last_step = 0.002, 60
class Attention(torch.nn.Module):
    def forward(self, x):
        hidden = torch.ones(4, 4, dtype=torch.bool).triu(1 - (step == bad_step))
        return (x @ x.T).masked_fill(hidden, float("-inf")).softmax(-1) @ x
model.insert(1, Attention())
"""
SCALED = """
pause, last_step = 0, 120
scaler = torch.amp.GradScaler("cpu", 2.0**30)
def train_step():
    global step
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(4, 8)).float().pow(2).mean()
        loss = loss + (0 * loss).sqrt() if step >= bad_step else loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    os.write(losses, f"{loss.item()}\\n".encode())
    step += 1
"""
ON_THE_DEVICE = "optimizer = torch.optim.SGD(model.to('sim').parameters(), 0.1, foreach=False)\n"
WATCH = {"start_step": -1, "numerics": "watch"}


def ended(launch, tmp_path, setup, config=None, **options):
    if config:
        write_config(tmp_path / "control", config)
    job = launch(setup, **options)
    assert job.wait() == 0, job.output
    return job, analyse(job.control)


def only_fault(report):
    [fault] = [fault for each in report.inspections for fault in each.faults]
    return fault


@pytest.mark.parametrize(
    ("clips", "first_step", "began"),
    [(False, 41, "backward or the update of step 40"), (True, 40, "began in backward")],
)
def test_the_watch_tells_when_and_from_which_checkpoint(launch, tmp_path, clips, first_step, began):
    job, report = ended(launch, tmp_path, f"{ROOT_OF_ZERO}clips = {clips}")
    finding = report.findings[0]
    assert (finding.kind, finding.claim, finding.step) == ("not_finite", "defect", first_step)
    assert began in finding.summary and json.dumps(WATCH) in finding.remedy
    assert f"{tmp_path}/at20.pt, saved before step 20" in finding.evidence
    assert "last.pt, saved before step 30, has since been written over" in finding.evidence
    assert report.history.ranks[0].curves["loss"].not_finite_from == [41]
    assert finding.summary in cli("top", job.control).stdout


def test_the_values_are_the_jobs_own(launch, tmp_path):
    job, report = ended(launch, tmp_path, f"{SCALED}bad_step = 999")
    curves = report.history.ranks[0].curves
    assert [f for f in report.findings if f.claim != "cost"] == []
    assert dict(curves["loss"].points) == pytest.approx(
        {step: float(loss) for step, loss in enumerate(job.losses) if step}, rel=1e-5
    )
    values, scale = job.statuses()[0]["values"], curves["scale"].points[-1][1]
    assert values["skips"] == round(29 - np.log2(scale)) > 10
    assert values["last"]["learning_rate"] == 1e-3 and curves["grad_norm"].not_finite_from


@pytest.mark.parametrize("bad_step", [1, long(50)])
def test_a_scale_that_collapses(launch, tmp_path, bad_step):
    _, report = ended(launch, tmp_path, f"{SCALED}bad_step = {bad_step}", WATCH)
    finding = report.findings[0]
    assert finding.kind == "not_finite" and "has fallen" in finding.evidence
    assert finding.step == bad_step and "SqrtBackward0" in finding.summary


@pytest.mark.parametrize("clips", [True, long(False)])
def test_on_a_device_nothing_waits(launch, tmp_path, simulated_device, clips):
    setup = f"""{ROOT_OF_ZERO}{ON_THE_DEVICE}clips = {clips}
for name in ("item", "tolist", "cpu", "__bool__", "__float__"):
    def spy(self, *args, name=name, original=getattr(torch.Tensor, name)):
        assert not self.device.type == "sim", name
        return original(self, *args)
    setattr(torch.Tensor, name, spy)
"""
    job, report = ended(launch, tmp_path, setup, cold=True, PYTHONPATH=simulated_device)
    finding = report.findings[0]
    assert "no longer read" not in job.output and finding.step == 41 - clips
    assert (
        "began in backward" if clips else "it is not known"
    ) in finding.summary + finding.evidence


def test_the_cheap_watch_keeps_the_first_bad_step(launch, tmp_path):
    _, report = ended(launch, tmp_path, ROOT_OF_ZERO, WATCH | {"save_tensors": True})
    finding, fault = report.findings[0], only_fault(report)
    assert (finding.kind, finding.where[0].function, finding.where[0].line) == (
        "not_finite",
        "distance",
        4,
    )
    assert (fault.step, fault.phase, fault.operator) == (40, "backward", "SqrtBackward0")
    [result] = [each for each in fault.inputs if each.label == "its result"]
    assert result.counts["zero"] == 1 and result.file.endswith(".input.1.ND.npy")
    assert (np.load(result.file) == 0).tolist() == [True, False, False, False]
    assert analyse(next(tmp_path.glob("*-step*"))).findings[0].summary == finding.summary


@pytest.mark.long
def test_the_cheap_watch_on_a_device(launch, tmp_path, simulated_device):
    setup = ROOT_OF_ZERO + ON_THE_DEVICE
    _, report = ended(launch, tmp_path, setup, WATCH, cold=True, PYTHONPATH=simulated_device)
    fault = only_fault(report)
    assert (fault.step, fault.operator, fault.inputs[1].least) == (40, "SqrtBackward0", 0)


@pytest.mark.parametrize("bad_step", [long(0), 20])
def test_a_mask_is_no_fault_until_it_hides_a_whole_row(launch, tmp_path, bad_step):
    _, report = ended(launch, tmp_path, f"{ATTENTION}bad_step = {bad_step}", WATCH)
    fault = only_fault(report)
    assert (fault.step, fault.phase, fault.operator) == (bad_step, "forward", "softmax")
    assert fault.module == "Sequential.1" and fault.inputs[0].counts["-inf"] == 10


@pytest.mark.long
def test_a_nan_that_the_loss_leaves_out_is_still_the_forwards(launch, tmp_path):
    setup = """
        pause, last_step = 0.002, 30
        def train_step():
            global step
            batch = (torch.rand(4, 8) - torch.tensor([[step == 20], [0], [0], [0]])).log()
            model(batch)[1:].mean().backward()
            optimizer.step()
            step += 1
    """
    fault = only_fault(ended(launch, tmp_path, setup, WATCH)[1])
    assert (fault.step, fault.phase, fault.operator) == (20, "forward", "log")


@pytest.mark.parametrize("bad_step", [0, long(20)])
def test_an_update_that_spoils_the_weights(launch, tmp_path, bad_step):
    setup = f"""
        pause, last_step = 0.002, 40
        def between_steps():
            optimizer.param_groups[0]["lr"] = float("nan") if step == {bad_step} else 1e-3
        between_steps()
    """
    _, report = ended(launch, tmp_path, setup, WATCH)
    fault = only_fault(report)
    assert (fault.step, fault.phase, fault.operator) == (bad_step, "update", "Adam.step")


@pytest.mark.parametrize("line", [long(7), 9, long(12)])
def test_the_jobs_own_changes_in_place_are_not_the_optimizers(launch, tmp_path, line):
    setup = f"""
        pause, last_step = 0.002, 30
        def train_step():
            global step
            by = lambda line: float(step != 20 or line != {line})
            output = model(torch.randn(4, 8))
            output[0] /= by(7)
            output.pow(2).mean().backward()
            model[0].weight.grad.div_(by(9))
            optimizer.step()
            with torch.no_grad():
                model[0].weight.div_(by(12))
            step += 1
    """
    finding = ended(launch, tmp_path, setup, WATCH)[1].findings[0]
    assert (finding.step, finding.where[0].line) == (20, line) and "data" not in finding.summary


@pytest.mark.long
def test_once_the_weights_are_gone_so_is_the_source(launch):
    job = launch("model[0].weight.data[0, 0] = float('nan')").started()
    report = analyse(job.capture(active=2, numerics=True).parent)
    assert only_fault(report).phase == "earlier" and report.findings[0].where == []
    assert json.dumps(WATCH) in report.findings[0].remedy


@pytest.mark.long
def test_the_rank_on_which_it_began(launch, tmp_path):
    setup = f"""{ROOT_OF_ZERO}
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
pause = 0.05
"""
    _, report = ended(
        launch, tmp_path, "", WATCH, command=forked_ranks(2, setup=setup, script=TRAIN)
    )
    assert report.findings[0].ranks == [1] and report.findings[0].where[0].function == "distance"


@pytest.mark.long
def test_the_shared_job(launch, tmp_path):
    write_config(tmp_path / "control", WATCH)
    # Its fault is at step 400, which a busy machine does not reach in the job's own 30 seconds.
    source = shared_data("failing/jobs/root_of_zero.py").read_text()
    (script := tmp_path / "root_of_zero.py").write_text(source.replace("t0 + 30", "t0 + 300"))
    job = launch(command=[script])
    capture = job.until(lambda: next(tmp_path.glob("*-step*/rank0_numerics"), None))
    finding = analyse(capture.parent).findings[0]
    assert (finding.step, finding.where[0].function) == (399, "contrastive")


def test_it_alerts_once(launch):
    with Receiver() as chat:
        job = launch(f"{ROOT_OF_ZERO}last_step = 10**6", STEPSCOPE_ALERT_URL=chat.url)
        job.until(lambda: chat.messages, "the alert")
        job.finish()
        wait_for(lambda: chat.messages[1:], "its end")
    assert chat.seen("event", "kind") == [("incident", "not_finite"), ("ended", "ended")]


def test_a_newer_request_ends_the_watch(launch, tmp_path):
    watch = write_config(tmp_path / "control", WATCH)
    job = launch().started()
    job.until_state("watching")
    assert job.capture(active=2).name == "rank0.pt.trace.json"
    assert analyse(job.trace(watch).parent).findings == []
    assert job.value("torch._C._len_torch_function_stack()") == 0


def test_no_tensor_is_kept(launch, tmp_path):
    setup = """
        import gc
        from torch.multiprocessing.reductions import StorageWeakRef
        gc.disable()
        pause, last_step = 0.01, 30
        def train_step():
            global step
            output = model(torch.randn(4, 8)).exp()
            loss = output.mean()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            held = [StorageWeakRef(each.untyped_storage()) for each in (output, loss, norm)]
            del output, loss, norm
            assert all(each.expired() for each in held), step
            optimizer.step()
            step += 1
    """
    _, report = ended(launch, tmp_path, setup, {"start_step": 9, "active": 5, "numerics": True})
    assert report.inspections[0].backward_passes == 5
