"""A mirror, captures and commands on an object store."""

import json
import shutil
import socket
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import cli, long, wait_for
from rank_harness import free_port


@pytest.fixture(params=[long("file"), pytest.param("s3", marks=pytest.mark.slow)])
def bucket(request, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("store")
    if request.param == "file":
        yield f"file://{folder}"
        return
    if not shutil.which("rclone") or not find_spec("s3fs"):
        pytest.skip("needs s3fs, and rclone 1.65 or later as the S3 server")
    port = free_port()
    (folder / "bucket").mkdir()
    # With no keys, the client would ask a cloud's metadata address for some.
    keys = {
        "ACCESS_KEY_ID": "test-key",
        "SECRET_ACCESS_KEY": "test-secret",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (keys | {"ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    command = [
        "rclone",
        "serve",
        "s3",
        folder,
        "--addr",
        f"127.0.0.1:{port}",
        "--auth-key",
        "test-key,test-secret",
    ]
    with subprocess.Popen([*command, "--config", ""]) as server:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield "s3://bucket"
        server.terminate()


def test_the_verdict_and_a_capture_outlive_the_pod(launch, bucket):
    job = launch(STEPSCOPE_MIRROR=f"{bucket}/job", cold=True).started()
    done = cli("capture", job.control, "--out", f"{bucket}/captures")
    trace = done.stdout.split()[0]
    assert done.returncode == 0 and trace.startswith(bucket) and "Step time" in done.stdout
    job.do("raise KeyError('label')", wait=False)
    assert job.wait() == 1
    shutil.rmtree(job.control)
    assert "KeyError" in cli("report", f"{bucket}/job").stdout
    assert json.loads(cli("jobs", bucket, "--json").stdout)["jobs"][0]["path"] == f"{bucket}/job"
    assert cli("bundle", trace.rpartition("/")[0], "-o", f"{bucket}/a.zip").returncode == 0
    assert "Step time" in cli("report", f"{bucket}/a.zip").stdout
    time.sleep(2)
    assert cli("clean", bucket, "--older-than", "0s", "--yes").returncode == 0
    assert cli("report", trace).returncode == 1


@pytest.mark.long
def test_a_failed_upload_keeps_the_files_and_the_job(launch, unharmed, tmp_path):
    (tmp_path / "file").touch()
    job = launch(STEPSCOPE_MIRROR=(url := f"file://{tmp_path}/file/below")).started()
    outcome = job.outcome(job.ask(prof_dir=url))
    assert Path(outcome["trace"]).exists() and "not uploaded" in outcome["flaw"]
    assert job.output.count("the mirror lags") == 1
    unharmed(job)


def test_a_url_with_a_secret_is_refused_unsaid():
    done = cli("report", "s3://me:s3cr3t@bucket/a")
    assert done.returncode == 1 and "no password" in done.stderr and "s3cr3t" not in done.stderr
