import json

import pytest
from harness import TESTS, cli, names, steps_in


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_unmodified_trainer_is_captured_twice_with_identical_losses(launch, tmp_path):
    pytest.importorskip("transformers")
    command = [TESTS / "jobs/finetune_distilgpt2.py"]
    plain = launch(command=command, folder=tmp_path / "plain", PROF_CONFIG_PATH="")
    assert plain.process.wait() == 0, plain.output
    job = launch(command=command, folder=tmp_path / "armed").started()

    def capture(*options):
        return json.loads(cli("capture", job.control, "--json", *options).stdout)["traces"][0]

    first, second = capture("--steps", 2, "--shapes"), capture("--steps", 3, "--at", 22, "--stack")
    assert job.wait() == 0
    assert steps_in(first) == [steps_in(first)[0], steps_in(first)[0] + 1]
    assert steps_in(second) == [22, 23, 24]
    for trace in first, second:
        assert names(trace, "user_annotation").count("Optimizer.step#AdamW.step") == len(
            steps_in(trace)
        )
        assert bool(names(trace, "python_function")) == (trace == second)
    assert len(job.losses) == 30 and job.losses == plain.losses
