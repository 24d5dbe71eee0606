"""The analysis on public training programs: the open part of `benchmarks/yardstick`."""

import functools
import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from harness import ROOT, cli

from stepscope.analysis import analyse
from stepscope.fleet.jobs import is_slowed

YARDSTICK = ROOT / "benchmarks/yardstick"
# The least share of the answers that must be right.
FLOORS = {
    "healthy, with no regression or defect": 1,
    "healthy, with no remedy that does not fit": 1,
    "equal code passes diff": 1,
    "10% is listed": 0.8,
    "20% or more is listed": 0.9,
    "20% or more leads, after the program's own larger costs": 0.9,
    "20% or more fails diff": 0.6,
    "the interval holds the true saving": 0.85,
}


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yardstick")

    @functools.cache
    def unpacked(program):
        with tarfile.open(YARDSTICK / f"recordings/open/{program}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder / program

    return lambda program, run: unpacked(program) / run / "control"


@pytest.mark.thorough
def test_the_score_holds():
    printed = subprocess.check_output([sys.executable, YARDSTICK / "score.py"], text=True)
    lines = re.findall(r"(\d+) of +(\d+) \(.*?\) +(.*)", printed)
    shares = {what: int(hits) / int(tries) for hits, tries, what in lines}
    assert [what for what, floor in FLOORS.items() if shares[what] < floor] == [], printed


def test_only_a_language_model_is_told_of_an_inference_engine(control):
    classic, language = (
        analyse(control(program, "healthy-1")).findings[0]
        for program in ("cleanrl_ppo", "trl_grpo")
    )
    assert classic.where[0].file.endswith("ppo.py") and "vLLM" not in classic.remedy
    assert "vLLM" in language.remedy and classic.claim == language.claim == "cost"


@pytest.mark.parametrize(
    ("program", "row"), [("examples_word_language_model", "evaluate"), ("pyg_gcn", "test")]
)
def test_an_ordinary_evaluation_is_a_row_and_no_finding(control, program, row):
    report = analyse(control(program, "healthy-1"))
    assert report.findings == [] and row in [each.name.split()[0] for each in report.ledger.rows]


def test_a_busy_machine_is_told_once_with_its_processes_and_after_the_jobs_own_cost(control):
    own, machine = analyse(control("lightning_autoencoder", "healthy-neighbour")).findings
    assert (own.kind, machine.kind) == ("data_loading", "cpu_contention")
    assert "The busiest are python (process " in machine.evidence
    assert not is_slowed(own) and not is_slowed(machine)


@pytest.mark.parametrize("program", ["lightning_autoencoder", "peft_lora_trainer"])
def test_under_a_framework_the_place_is_not_the_call_of_fit(control, program):
    place = analyse(control(program, "planted-40")).findings[0].where[0]
    assert place.file.endswith("planted.py")


def test_a_generator_that_was_read_as_it_yielded_keeps_its_callers(control):
    (finding,) = analyse(control("peft_lora_trainer", "planted-40")).findings
    assert finding.where[0].function == "tally"


def test_a_slow_collate_function_has_a_row_beside_the_dataset(control):
    capture = next(control("kubeflow_mnist_ddp", "planted-10").parent.glob("captures/*/*"))
    named = {f.where[0].function for f in analyse(capture).findings if f.kind == "data_loading"}
    assert named == {"tally", "ToTensor.__call__"}


def test_a_wait_for_another_rank_is_no_pause_of_this_one(control):
    assert analyse(control("trainer_masked_lm_two_ranks", "healthy-1")).findings == []


def test_diff_takes_several_launches_a_side(control, tmp_path):
    sides = {"base": ("healthy-1", "healthy-2"), "change": ("planted-20", "planted-40")}
    for side, runs in sides.items():
        for run in runs:
            source = control("examples_dcgan", run)
            shutil.copytree(source, tmp_path / side, dirs_exist_ok=True)
            (tmp_path / side / "status/bundled.json").rename(tmp_path / side / f"status/{run}.json")
    folders = [tmp_path / side for side in sides]
    diff = json.loads(cli("diff", *folders, "--launches", 2, "--json").stdout)
    assert diff["launches"] == [2, 2] and diff["slower_pct"]["measured"] > 20
    refused = cli("diff", *folders, "--launches", 3)
    assert refused.returncode == 1 and "holds 2 runs, not 3" in refused.stderr
