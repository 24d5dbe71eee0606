"""The table of patches, against what really changes in a job."""

import json

import pytest
from harness import TESTS, cli, long, write_config

from stepscope.job.patch_table import OPTIMIZER_STEP, PATCHES


def listed(*whens):
    names = {name for row in PATCHES if row.when in whens for name in row.names}
    return {"torch.optim.sgd.SGD.step" if name == OPTIMIZER_STEP else name for name in names}


@pytest.mark.parametrize("watch", [True, long(False)])
def test_the_table_has_all_that_changes(launch, tmp_path, watch):
    config = {"watch": watch, "start_step": 10, "active": 4, "with_stack": True, "sample_s": 0}
    write_config(tmp_path / "control", config)
    job = launch(command=[TESTS / "jobs/patched.py", tmp_path / "control"], PROF_CONFIG_PATH="")
    assert job.wait() == 0, job.output
    stages = {name: set(names) for name, names in json.loads(job.output.splitlines()[-1]).items()}
    idle = listed("always", *["with the watch"] * watch)
    assert stages["start-up"] - listed("always") == listed("until the first step")
    assert stages["idle"] <= idle and stages["after"] == stages["idle"]
    assert stages["idle"] < stages["window"] <= idle | listed("in a window", "with the watch")
    # The rest are for other releases, or for packages and settings that this job lacks.
    elsewhere = (
        "torch_npu",
        "megatron",
        "deepspeed",
        "hydra",
        "safetensors",
        "torch.distributed.checkpoint",
        "lightning",
        "pytorch_lightning",
        "ray",
        "socket.socket.listen",  # It is inherited, so the job finds no earlier value to compare.
        "torch.xpu",
        "torch.distributed.fsdp",
        "<",
        "multiprocessing",
    )
    for why in ("before torch 2.3", "on Ascend, where torch_npu has replaced"):
        elsewhere += next(row.names for row in PATCHES if why in row.why)
    assert {n for n in idle - stages["idle"] if not n.startswith(elsewhere)} == set()


@pytest.mark.long
def test_doctor_prints_it(tmp_path):
    shown = cli("doctor", tmp_path).stdout
    assert all(name in shown for name in listed("with the watch", "in a window"))
