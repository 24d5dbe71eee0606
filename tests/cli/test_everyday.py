"""The loop of capture, status and report, as a new user goes through it."""

import gzip
import json
import resource
import shlex
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import traces
from harness import cli, manifest_of, steps_in, write_config

from stepscope.config.loader import from_data, template
from stepscope.errors import ConfigError


@pytest.mark.thorough
def test_capture_waits_for_a_job_that_has_not_stepped(launch, tmp_path):
    job = launch("time.sleep(4)")
    done = cli("capture", job.control, "--no-report")
    assert done.returncode == 0 and len(steps_in(done.stdout.strip())) == 3
    assert "waiting for its first" in done.stderr


def test_capture_makes_no_folder_of_a_mistyped_name(tmp_path):
    done = cli("capture", tmp_path / "typo", "--timeout", 0.5)
    assert done.returncode == 1 and "waiting for a job" in done.stderr
    assert "is not a folder" in done.stderr and not (tmp_path / "typo").exists()


def test_seconds_and_out_hold_for_one_capture_and_status_lists_both(job, tmp_path):
    job.outcome(write_config(job.control, {"prof_dir": "mine", "sample_s": 0}))
    (tmp_path / "shell").mkdir()
    options = ("--seconds", 0.6, "--out", "here", "--light", "--stack", "--cprofile", "--json")
    done = cli("capture", job.control, *options, cwd=tmp_path / "shell")
    answer = json.loads(done.stdout)
    (timed,), (cprofile,) = answer["traces"], answer["cprofiles"]
    assert Path(timed).parents[1] == tmp_path / "shell/here" and Path(cprofile).exists()
    assert 3 < len(steps_in(timed)) <= 61 and not manifest_of(timed)["partial"]
    assert "ignores --stack" in done.stderr

    done = cli("capture", job.control, "--cprofile", "--no-report")
    plain = Path(done.stdout.strip())
    assert plain.parents[1] == tmp_path / "mine" and len(steps_in(plain)) == 3
    assert str(plain.with_name("rank0.prof")) in done.stderr
    folders = [str(Path(timed).parent), str(plain.parent)]
    assert json.loads(cli("status", job.control, "--json").stdout)["captures"] == folders
    assert all(folder in cli("status", job.control).stdout for folder in folders)


def test_top_shows_a_refusal_and_an_edit_of_the_watch_is_no_request(job):
    job.outcome(write_config(job.control, {"steps": 3}))
    assert 'Did you mean "active"?' in cli("top", job.control, "--once").stdout
    config = json.loads(template())
    assert config["hang_s"] == 300 and config["experimental_config"] == {}
    passed = {"start_step": 1}
    for earlier in (None, passed):
        if earlier:
            job.outcome(write_config(job.control, earlier))
        job.outcome(write_config(job.control, (earlier or config) | {"hang_s": 60}))
        assert "start_step" not in cli("status", job.control).stdout


def test_a_series_by_the_clock_needs_its_distance():
    with pytest.raises(ConfigError, match='needs "every"'):
        from_data({"seconds": 1, "repeat": 3})


def test_a_failed_write_names_its_file(tmp_path):
    def small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    trace, page = traces.steady(tmp_path / "t.json", [1000]), tmp_path / "page.html"
    command = [sys.executable, "-B", "-m", "stepscope", "report", trace, "--html", page]
    done = subprocess.run(command, preexec_fn=small_files, capture_output=True, text=True)
    assert done.returncode == 1 and str(page) in done.stderr


def test_the_page_gives_the_command_that_hands_a_typical_step_to_perfetto(browser, tmp_path):
    trace = traces.steady(tmp_path / "my trace.json", [900, 5000, 1000])
    cli("report", trace, "--html", tmp_path / "page.html")
    page = browser(tmp_path / "page.html")
    assert str(trace) in page.find_element("css selector", "#timelines table").text
    command = shlex.split(page.find_element("css selector", "#timelines pre").text)
    environ = {"BROWSER": "true", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True, env=environ
    ) as cut:
        try:
            said = cut.stderr.readline()
            if "cannot listen" in said:
                pytest.skip("Perfetto's port is taken on this machine")
            address = said.partition("?url=")[2].split()[0]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with pytest.raises(urllib.error.HTTPError):
                direct.open(address.rpartition("/")[0] + "/page.html")
            with direct.open(address) as answer:
                assert answer.headers["Access-Control-Allow-Origin"] == "https://ui.perfetto.dev"
                events = json.loads(gzip.decompress(answer.read()))["traceEvents"]
            assert cut.wait(10) == 0
        finally:
            cut.kill()
    assert [e["dur"] for e in events if e["name"].startswith("ProfilerStep")] == [1000]
