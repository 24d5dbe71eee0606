from importlib.util import find_spec

import pytest
from harness import TESTS, long, manifest_of, names, steps_in, write_config
from rank_harness import forked_ranks, free_port, torchrun

SCRIPT = TESTS / "jobs/frameworks.py"
ON_CPU = {"DS_ACCELERATOR": "cpu", "RAY_USAGE_STATS_ENABLED": 0, "MASTER_ADDR": "127.0.0.1"}
# For the rest, the launcher or the order of imports is part of the case.
WARM = ("zero", "fork", "in_backward")


def slow(name, package, ranks=1, updates_per_step=1, **environ):
    marks = [
        pytest.mark.slow,
        pytest.mark.skipif(not find_spec(package), reason=f"needs {package}"),
    ]
    label = "-".join([name, *environ.values()])
    return pytest.param(name, ranks, updates_per_step, environ, marks=marks, id=label)


def run(launch, name, ranks=1, **environ):
    by_torchrun = ranks > 1 and name not in ("spawn", "fork", "ray")
    launcher = forked_ranks if name in WARM else torchrun
    command = launcher(ranks, script=SCRIPT, setup=name) if by_torchrun else [SCRIPT, name]
    job = launch(
        command=command, cold=name not in WARM, MASTER_PORT=free_port(), **ON_CPU, **environ
    )
    assert job.process.wait() == 0, job.output
    return job


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "ranks", "updates_per_step", "environ"),
    [
        long("ddp", 2, 1, {}),
        long("zero", 2, 1, {}),
        ("fork", 2, 1, {}),
        ("in_backward", 1, 4, {}),
        slow("spawn", "torch", 2),
        slow("fsdp2", "torch", 2),
        slow("compiled", "torch", updates_per_step=None),
        ("lightning", 1, 1, {}),
        slow("lightning_gan", "lightning", updates_per_step=2),
        slow("trainer", "transformers"),
        slow(
            "generate",
            "transformers",
            updates_per_step=0,
            STEPSCOPE_STEP="transformers:GPT2LMHeadModel.forward",
        ),
        slow("accelerate", "accelerate"),
        *(slow("deepspeed", "deepspeed", 2, 2, ZERO_STAGE=stage) for stage in "123"),
        slow("ray", "ray", 2),
    ],
)
def test_one_tick_for_each_update_and_exactly_the_steps_asked_for(
    launch, tmp_path, name, ranks, updates_per_step, environ
):
    write_config(tmp_path / "control", {"start_step": 5, "active": 3, "prof_dir": str(tmp_path)})
    job = run(launch, name, ranks, **environ)
    assert [steps_in(trace) for trace in job.traces()] == [[5, 6, 7]] * ranks, job
    assert len({trace.parent for trace in job.traces()}) == 1
    assert [(s["rank"], s["step"]) for s in job.statuses()] == [(rank, 12) for rank in range(ranks)]
    for trace in job.traces() if updates_per_step is not None else []:
        ranges = names(trace, "user_annotation")
        updates = [
            r for r in ranges if r.startswith(("Optimizer.step#AdamW", "Optimizer.step#SGD"))
        ]
        assert len(updates) == 3 * updates_per_step
    if name == "zero":
        assert job.statuses()[0]["driver"].startswith("ZeroRedundancyOptimizer")


@pytest.mark.slow
def test_a_resumed_trainer_tells_its_global_step(launch, tmp_path):
    pytest.importorskip("transformers")
    run(launch, "trainer")
    write_config(tmp_path / "control", {"start_step": 5})
    job = run(launch, "resumed_trainer")
    assert (job.status()["step"], job.status()["global_step"]) == (12, 24)
    assert manifest_of(job.traces()[0])["first_global_step"] == 17
