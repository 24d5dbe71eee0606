"""Generation as a part of the run, and steps with no optimizer."""

from importlib.util import find_spec

import pytest
from harness import TESTS, cli, long, steps_in

from stepscope.analysis import analyse

BY_HAND = TESTS / "jobs/by_hand.py"


def after(job, steps):
    job.until(lambda: (job.status() or {}).get("step", 0) > steps)
    return job


@pytest.mark.long
@pytest.mark.parametrize(("every", "reward"), [(1, "judge"), (8, "collect")])
def test_generation_is_a_part_of_the_run_however_often_it_comes(launch, every, reward):
    report = analyse(after(launch(command=[BY_HAND, "reinforce", every]), 150).control)
    purposes = {part.name: part.purpose for part in report.run.parts}
    expected = {"play": "generation", "training": None, "start-up": None}
    if every > 1:  # In every step, the reward is a row of the step, and so within training.
        expected[reward] = None
    assert any(row.name.startswith(reward) for row in report.ledger.rows)
    # A busy machine may hold up any line for a moment.
    assert expected.items() <= purposes.items() and sum(map(report.run.share, expected)) > 0.95
    assert report.run.share("play") > 0.35
    first = report.findings[0]
    assert first.where[0].function == "play" and "less often" not in first.remedy


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs trl")
@pytest.mark.parametrize(("every", "fault"), [(1, "none"), (4, "none"), (1, "reward")])
def test_grpo(launch, every, fault):
    job = launch(command=[TESTS / "jobs/grpo.py", every, fault], cold=True, HF_HUB_OFFLINE=1)
    assert job.wait() == 0, job.output
    report = analyse(job.control)
    seconds = {part.purpose or part.name: part.seconds for part in report.run.parts}
    assert seconds["generation"] > seconds["training"] / 2
    named = "check_answers" if fault == "reward" else "GenerationMixin.generate"
    assert report.findings[0].where[0].function == named


@pytest.mark.parametrize("case", ["no_optimizer", long("unused_optimizer")])
def test_backward_passes_are_the_steps_where_no_optimizer_takes_any(launch, case):
    job = after(launch(command=[BY_HAND, case]), 10)
    assert job.status()["driver"].startswith("backward passes")
    assert len(steps_in(job.capture(active=2))) == 2
    (job.folder / "stop").touch()
    assert job.wait() == 0
    assert "each backward pass counts as a step" in cli("report", job.control).stdout


@pytest.mark.parametrize(("case", "steps"), [("late_optimizer", 7), long("long_accumulation", 1)])
@pytest.mark.thorough
def test_an_optimizer_that_steps_in_the_end_keeps_its_own_numbers(launch, case, steps):
    job = launch(command=[BY_HAND, case])
    assert job.wait() == 0 and "stepscope:" not in job.output
    assert (job.status()["step"], job.status()["driver"]) == (steps, "SGD (optimizer 1)")
    if steps > 1:
        run = analyse(job.control).run
        assert min(job.status()["recent"]["wall_us"]) > 3e5 and run.median_us > 3e5
        assert [part.name for part in run.parts if part.count] == []
