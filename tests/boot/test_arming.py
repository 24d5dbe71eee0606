import json
import os
import sys

import pytest
from harness import ROOT, TRAIN, cli, python, steps_in, warm_python, write_config

from stepscope.util.environment import read_mode

LOADED = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
TEMPLATE = ROOT / "sitecustomize_template"


def loaded(before="", **environ):
    return set(python(before + LOADED, **environ).stdout.split())


def test_unarmed_imports_nothing():
    assert "stepscope" not in loaded()
    assert loaded(PYTHONPATH=TEMPLATE) - loaded() <= {"sitecustomize"}


def test_armed_imports_only_itself_until_the_job_imports_torch(tmp_path):
    assert loaded(PROF_CONFIG_PATH=tmp_path) - loaded() == {"stepscope"}
    assert "pydantic" not in loaded("import torch;", PROF_CONFIG_PATH=tmp_path)


@pytest.mark.parametrize(
    ("environ", "mode", "complaint"),
    [
        ({"PROF_CONFIG_PATH": "/a", "MSMONITOR_USE_DAEMON": "1"}, "/a", None),
        ({"MSMONITOR_USE_DAEMON": "1"}, "daemon", None),
        ({"MSMONITOR_USE_DAEMON": "0"}, None, None),
        ({"KINETO_USE_DAEMON": "1"}, "daemon", "deprecated"),
        ({"MSMONITOR_USE_DAEMON": "0", "KINETO_USE_DAEMON": "1"}, None, "deprecated"),
        ({"MSMONITOR_USE_DAEMON": "yes"}, None, "MSMONITOR_USE_DAEMON is 'yes', expected 1 or 0"),
        ({"PROF_CONFIG_PATH": "/a", "STEPSCOPE_DISABLE": "1"}, None, None),
    ],
)
def test_modes(environ, mode, complaint):
    found, complaints = read_mode(environ)
    assert (found and (found.folder or "daemon")) == mode
    assert [complaint in text for text in complaints] == ([True] if complaint else [])


def test_a_bad_value_is_reported_once_for_a_tree_of_processes():
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'pass'])"
    assert python(code, MSMONITOR_USE_DAEMON="maybe").stderr.count("expected 1 or 0") == 1


def test_an_unusable_path_is_one_error_and_training_runs(launch, tmp_path, true_losses):
    (tmp_path / "file").touch()
    job = launch("last_step = 20", PROF_CONFIG_PATH=tmp_path / "file")
    assert job.wait() == 0
    assert job.output.count("stepscope:") == 1
    assert "file is not a folder" in job.output
    assert job.losses == true_losses(20)


def test_a_process_that_never_steps_shows_no_thread_and_leaves_no_file(tmp_path):
    code = """
        import threading, torch
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        count = lambda batch: threading.active_count()
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=count)
        print(threading.active_count(), *loader)
    """
    assert warm_python(code, PROF_CONFIG_PATH=tmp_path / "control").stdout.split() == ["1", "1"]
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
    assert not os.listdir(os.environ["STEPSCOPE_LOCAL_DIR"])


def test_the_template_arms_without_the_pth_and_runs_what_it_shadows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); mine = 1")
    code = "from stepscope.util.environment import armed; print(sitecustomize.mine, armed.folder)"
    path = os.pathsep.join(map(str, [TEMPLATE, tmp_path, TEMPLATE]))
    done = python(
        "import sitecustomize;" + code, flags=["-S"], PYTHONPATH=path, PROF_CONFIG_PATH="/a"
    )
    assert done.stdout.split() == ["theirs", "1", "/a"]


@pytest.mark.long
def test_run_arms_a_second_time_harmlessly(tmp_path):
    write_config(tmp_path / "here", {"start_step": 3, "active": 2})
    job = [sys.executable, TRAIN, "last_step = 9; os.makedirs('away'); os.chdir('away')"]
    assert cli("run", "--dir", "here", "--", *job, cwd=tmp_path).returncode == 0
    assert [steps_in(trace) for trace in tmp_path.glob("*/rank0.pt.trace.json")] == [[3, 4]]
    assert (
        json.loads(cli("status", tmp_path / "here", "--json").stdout)["processes"][0]["step"] == 9
    )


def test_run_keeps_the_exit_code(tmp_path):
    assert cli("run", "--", "sh", "-c", "exit 7", cwd=tmp_path).returncode == 7
    assert "cannot run no-such" in cli("run", "--", "no-such", cwd=tmp_path).stderr
    assert cli("run", cwd=tmp_path).returncode == 2
