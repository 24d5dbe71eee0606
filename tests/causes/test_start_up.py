"""The time before the first step, and what a step does many times though it needs it once."""

import json
import textwrap

import pytest
from harness import cli
from rank_harness import forked_ranks, until_ranks

from stepscope.analysis import analyse
from stepscope.analysis.ledger import start_up
from stepscope.control.start_up import age_s
from stepscope.store.control import ControlFolder

STARTS_SLOWLY = """
import os, sys, time
import slow_library
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return time.sleep(0.002) or 0

def tokenise():
    time.sleep(999)

if "early" in sys.argv:
    tokenise()
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
for _ in torch.utils.data.DataLoader(Rows()):
    if os.path.exists("resumed"):
        optimizer.step()
"""
RESTARTS_ITS_WORKERS = """
import time, torch

if __name__ == "__main__":
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    loader = torch.utils.data.DataLoader(range(30), num_workers=1, multiprocessing_context="spawn")
    while True:
        for _ in loader:
            optimizer.step()
            time.sleep(0.01)
"""


@pytest.fixture
def starting(launch, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "slow_library.py").write_text(
        "import time\ntime.sleep(0.03)\nimport wave\ntime.sleep(0.6)\nimport colorsys"
    )
    path = f"import sys; sys.path.append({str(library)!r})"
    (script := tmp_path / "starts.py").write_text(path + STARTS_SLOWLY)
    return lambda *arguments: launch(command=[script, *arguments], cold=True)


def finding_of(job, kind):
    found = analyse(job.control).findings if job.statuses(starting=True) else []
    return next((each for each in found if each.kind == kind), None)


@pytest.mark.long
def test_batches_that_are_never_trained_on_are_found_before_the_first_step_and_after(starting):
    job = starting()
    before = job.until(lambda: finding_of(job, "start_up"))
    assert before.where[0].line == 19 and "never trained on" in before.summary
    (job.control.parent / "resumed").touch()
    job.started()
    report = job.until(lambda: (found := analyse(job.control)).start_up and found.run and found)
    parts = {(p.what, *(at.line for at in p.where[:1])): p.seconds for p in report.start_up.parts}
    assert parts[start_up.BATCHES, 19] >= 5 and parts[start_up.IMPORTS, 3] >= 0.6
    rows = [row for row in report.ledger.rows if row.kind == "start-up"]
    assert sum(row.us for row in rows) / 1e6 == pytest.approx(report.start_up.age_s, abs=0.01)


@pytest.mark.long
def test_a_job_with_no_model_is_sampled_by_report_and_by_capture(starting):
    job = starting("early")

    def place():
        printed = cli("report", job.control, "--json").stdout
        parts = json.loads(printed)["start_up"]["parts"] if printed else [{"where": []}]
        return [each["function"] for each in parts[0]["where"][:1]] == ["tokenise"]

    job.until(place)
    job.until(lambda: age_s(ControlFolder(job.control)) > 15)
    captured = cli("capture", job.control)
    assert captured.returncode == 1 and "tokenise (starts.py:14)" in captured.stdout


@pytest.mark.long
def test_the_runs_report_tells_workers_that_start_from_workers_that_fetch(launch, tmp_path):
    (script := tmp_path / "restarts.py").write_text(RESTARTS_ITS_WORKERS)
    job = launch(command=[script], cold=True)
    finding = job.until(lambda: finding_of(job, "worker_startup"), timeout=120)
    assert "persistent_workers" in finding.remedy


@pytest.mark.parametrize(("context", "reductions"), [("nullcontext()", 3), ("net.no_sync()", 1)])
def test_the_reductions_of_the_same_gradients_are_counted(launch, tmp_path, context, reductions):
    (script := tmp_path / "accumulates.py").write_text(
        textwrap.dedent(f"""
        import time, torch
        from contextlib import nullcontext
        torch.distributed.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        while True:
            for last in (False, False, True):
                with nullcontext() if last else {context}:
                    output = net(torch.ones(4))
                    output.register_hook(lambda _: torch.distributed.all_reduce(torch.ones(1)))
                    output.sum().backward()
            optimizer.step()
            time.sleep(0.01)
        """)
    )
    job = until_ranks(launch(command=forked_ranks(2, script=script)), 2)
    assert job.until(lambda: analyse(job.control).work)[-1].reductions == reductions


def test_the_runs_report_names_anomaly_mode_however_little_the_samples_see_of_it(launch):
    job = launch("torch.autograd.set_detect_anomaly(True); pause = 0.1").started()
    assert job.until(lambda: finding_of(job, "debug_mode")).share_of is None
