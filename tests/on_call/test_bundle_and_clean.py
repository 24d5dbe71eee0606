"""One file for a colleague, and old data removed."""

import json
import os
import shutil
import time
import zipfile

import pytest
from harness import TRAIN, cli, long
from recordings import recording
from stored_roles import status, store

from stepscope.analysis import analyse
from stepscope.errors import StepscopeError
from stepscope.store import bundle
from stepscope.store.status import Lineage


@pytest.mark.parametrize("options", [[], long(["--traces"])])
def test_a_bundle_gives_the_findings_of_its_capture(tmp_path, options):
    source, packed = recording("dataset"), tmp_path / "a.zip"
    assert cli("bundle", source, "-o", packed, *options).returncode == 0
    assert analyse(packed).findings == analyse(source).findings
    names = zipfile.ZipFile(packed).namelist()
    assert "report.html" in names and any(".trace.json" in name for name in names) == bool(options)
    assert cli("diff", packed, packed).returncode == 0
    assert "exists" in cli("bundle", source, "-o", packed).stderr


@pytest.mark.long
def test_a_job_that_trained_when_it_was_packed_is_not_killed_later(job, tmp_path):
    job.capture(active=2), time.sleep(3)
    assert cli("bundle", job.control, "-o", tmp_path / "a.zip").returncode == 0
    job.kill()
    job.control.rename(tmp_path / "gone")  # Its monitor may still be writing there.
    report = analyse(tmp_path / "a.zip")
    assert report.run.steps > 2 and "killed" not in [each.kind for each in report.findings]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"../out": b""}, "leads out"),
        ({"/out": b""}, "leads out"),
        ({"zeros": bytes(70 << 20)}, "times its size"),
        ({bundle.MANIFEST: b'{"version": 1, "created": 0, "subject": "../.."}'}, "damaged"),
        ({bundle.MANIFEST: b'{"version": 2}'}, "Upgrade"),
        ({"a.json": b"{}"}, "has not made it"),
        (None, "no zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused(tmp_path, files, words):
    with zipfile.ZipFile(
        path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=6
    ) as archive:
        for name, content in (files or {}).items():
            archive.writestr(name, content)
    if files is None:
        path.write_bytes(b"PK")
    with pytest.raises(StepscopeError, match=words):
        analyse(path)


@pytest.mark.thorough
def test_a_name_that_is_not_unicode_stops_no_command(launch, tmp_path):
    name = os.fsdecode("测试".encode("gbk"))
    (folder := tmp_path / name).mkdir()
    shutil.copy(TRAIN, script := folder / f"{name}.py")
    job = launch(command=[script], folder=folder).started()
    trace = job.capture(active=1, sample_s=0.3)
    job.do(f"raise ValueError({name!a})", wait=False)
    job.wait()
    for number, path in enumerate((job.control, trace.parent)):
        commands = [("bundle", path, "-o", f"{number}.zip"), ("report", f"{number}.zip", "--json")]
        commands += [("report", path, "--html", "a.html", "--csv", "a", "--parquet", "b")]
        for words in [*commands, ("jobs", job.control, "--html", "b.html", "--prometheus", "c")]:
            done = cli(*words, cwd=tmp_path)
            assert done.returncode == 0 and "Unicode" not in done.stdout, (words, done.stderr)


def test_clean_leaves_notes_in_an_ascend_result_and_a_job_that_may_be_suspended(tmp_path):
    result = tmp_path / "20200101-000000-abcdef-step000010/rank0_1_ascend_pt"
    ours = ["ASCEND_PROFILER_OUTPUT/kernel_details.csv", "FRAMEWORK/torch.op_range"]
    ours += ["PROF_000001_2020_AB/device_0/data/stars_soc.data.0.slice_0", "profiler_info_0.json"]
    theirs = ["ASCEND_PROFILER_OUTPUT/kernel_details_sorted.csv", "mine/notes.md", "notes.json"]
    for path in (result / name for name in ours + theirs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
        os.utime(path, (0, 1e9))
    store(tmp_path / "control", status(2, "a", steps=9, updated=time.time() - 86400))
    assert cli("clean", tmp_path, "--max-size", "0", "--yes").returncode == 0
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {tmp_path / "control/status/node-2.json", *(result / name for name in theirs)}


def test_clean_removes_only_what_is_old_ours_and_over(tmp_path):
    over = status(2, "a", steps=9, state="exited", kin=Lineage())
    live = status(3, "b", steps=9, kin=Lineage())
    control, ours = store(tmp_path / "control", over, live), {}
    for each in (over, live):
        names = [f"control/samples/{each.run}-rank0.jsonl", f"{each.run}-step000001/rank0.digest"]
        ours[each.pid] = [tmp_path / name for name in names]
    theirs = [ours[2][0].with_suffix(".txt"), ours[2][1].with_name("notes"), tmp_path / "model.pt"]
    for path in [*ours[2], *ours[3], *theirs]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")
    assert json.loads(cli("clean", tmp_path, "--json").stdout)["items"] == []
    for path in (before := set(tmp_path.rglob("*"))):
        os.utime(path, (0, time.time() - 40 * 86400))
    assert over.run in cli("clean", tmp_path).stdout and set(tmp_path.rglob("*")) == before
    assert cli("clean", tmp_path, "--max-size", "50", "--yes").returncode == 2
    assert cli("clean", tmp_path, "--max-size", "0", "--yes").returncode == 0
    assert before - set(tmp_path.rglob("*")) == {*ours[2], control / "status/node-2.json"}
