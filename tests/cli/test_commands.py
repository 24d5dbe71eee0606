import json
import os
import pty
import subprocess
import sys

import pytest
from harness import ROOT, cli, manifest_of, python, steps_in, write_config


def test_capture_status_and_doctor(job):
    (job.control / "profiler_config.json").write_text('{"prof_dir": "mine", "every": 9} // note')
    done = cli("capture", job.control, "--steps", 2, "--ranks", "0,2-3", "--shapes", "--json")
    (trace,) = json.loads(done.stdout)["traces"]
    assert done.returncode == 0 and "/mine/" in trace and len(steps_in(trace)) == 2
    assert manifest_of(trace)["config"]["record_shapes"]
    assert "// note" in next(job.control.glob("*.bak")).read_text()

    status = cli("status", job.control).stdout
    assert "Adam (optimizer 1)" in status and trace in status
    doctor = cli("doctor", job.control)
    assert doctor.returncode == 0 and "close path" in doctor.stdout

    for options, why in [(["--at", 1], "has passed"), (["--ranks", 5], "has only rank 0")]:
        done = cli("capture", job.control, *options)
        assert done.returncode == 1 and why in done.stderr
    assert "no trace yet" in cli("capture", job.control, "--at", 10**9, "--timeout", 2).stderr


@pytest.mark.thorough
def test_capture_shows_progress_on_a_terminal(job):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "stepscope", "capture", job.control, "--steps", "60"]
    capture = subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while b"recording at step" not in shown:
        shown += os.read(ours, 4096)
    assert capture.wait() == 0


def test_with_no_job_the_commands_say_so(tmp_path):
    done = cli("capture", tmp_path, "--timeout", 0.3)
    assert done.returncode == 1 and "no running job watches" in done.stderr
    assert "No job has stepped" in cli("status", tmp_path).stdout
    doctor = cli("doctor", tmp_path)
    assert doctor.returncode == 1 and "must be set before launch" in doctor.stdout
    assert "is not a folder" in cli("status", tmp_path / "typo").stderr


def test_check(tmp_path):
    assert "as soon as possible" in cli("check", ROOT / "configs/now.jsonc").stdout
    write_config(tmp_path, {"actve": "\x1b[2J"})
    done = cli("check", tmp_path)
    assert done.returncode == 1 and 'Did you mean "active"?' in done.stderr
    assert "\x1b" not in done.stderr
    assert json.loads(cli("check", tmp_path, "--json").stdout)["valid"] is False


@pytest.mark.parametrize(
    "arguments",
    [[], ["status"], ["capture", ".", "--steps", "0"], ["capture", ".", "--ranks", "3-1"]],
)
def test_bad_usage_exits_with_2(arguments, tmp_path):
    assert cli(*arguments, cwd=tmp_path).returncode == 2


def test_the_cli_works_with_no_torch(tmp_path):
    code = f"""
        import sys
        sys.modules["torch"] = None
        from stepscope.cli import main
        assert main(["status", "."]) == main(["check", {str(ROOT / "configs/now.jsonc")!r}]) == 0
    """
    assert "valid" in python(code, cwd=tmp_path).stdout


@pytest.mark.thorough
def test_demo(tmp_path):
    done = cli("demo", cwd=tmp_path)
    assert done.returncode == 0 and "Step time" in done.stdout
    assert "Tokens.__getitem__ (demo_job.py:" in done.stdout
    assert len(steps_in(done.stdout.splitlines()[0])) == 3
