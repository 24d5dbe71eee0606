"""What a released version offered still works, and what it stored still opens.

Each `format-N` folder was written by that release, with `write_sample.py`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import cli, load_trace, long
from surface import surface
from write_sample import COMMANDS

from stepscope.analysis import analyse
from stepscope.store.control import ControlFolder
from stepscope.store.stacks import read_dump

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name
)
# What the files measured. The words around it, and the conclusions, may get better.
# So may the line between the model and the loop around it.
STEPS = [
    *(f"ranks/steps/{key}" for key in ("step", "duration_us", "device", "peak_memory_bytes")),
    *(f"ranks/steps/phases_us/{key}" for key in ("data_loading", "optimizer", "communication")),
]
FACTS = {
    "report": ["operators", "ranks/memory/peak_bytes", "straggler/rank", *STEPS],
    "report_of_the_run": ["history"],
    "report_of_the_bundle": ["history", "roles/name", "roles/working_s"],
    "jobs": ["jobs/health", "jobs/processes", "jobs/step", "jobs/finding/kind"],
    "status": ["processes", "problems"],
    "top": ["processes", "stragglers"],
    "stacks": ["runs/groups/ranks", "runs/silent_ranks"],
    "check": ["valid"],
}


@pytest.fixture
def stored(release, tmp_path):
    folder = shutil.copytree(release, tmp_path / "stored")
    # A capture finds its step log by the path in its manifest.
    for manifest in folder.glob("captures/*/rank*.manifest"):
        moved = json.loads(manifest.read_text()) | {"control": str(folder / "control")}
        manifest.write_text(json.dumps(moved))
    # Such a dump is dated by its file's time, which git does not keep.
    for frozen in folder.glob("control/stacks/*.frozen.txt"):
        os.utime(frozen, (0, 0))
    return folder


def key_paths(value, path=""):
    if isinstance(value, list):
        return {path, *(found for item in value for found in key_paths(item, path))}
    items = value.items() if isinstance(value, dict) else ()
    return {path, *(found for key, item in items for found in key_paths(item, f"{path}/{key}"))}


def at(value, path):
    if isinstance(value, list):
        return [at(item, path) for item in value]
    key, _, rest = path.partition("/")
    return at(value[key], rest) if rest else value[key]


def as_far_as(old, new):
    """`new` without the keys that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in new if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def test_names_arguments_flags_keys_and_variables_stay(release):
    old, new = json.loads((release / "surface.json").read_text()), json.loads(json.dumps(surface()))
    for name, parameters in old["python"].items():
        # A new keyword may come before `**kwargs`.
        now = sorted(
            new["python"][name], key=lambda p: p[1] == "KEYWORD_ONLY" and p not in parameters
        )
        assert now[: len(parameters)] == parameters, name
        assert all(default is not None for _, _, default in now[len(parameters) :]), name
    for command, flags in old["flags"].items():
        assert set(flags) <= set(new["flags"][command]), command
    # Without device time, the answers about a job on a device were wrong.
    defaults = old["config_defaults"] | dict.fromkeys(
        old["config_defaults"].keys() & {".device_time"}, True
    )
    assert as_far_as(defaults, new["config_defaults"]) == defaults
    assert set(old["variables"]) <= set(new["variables"])


@pytest.mark.parametrize("name", [long(n) if n == "doctor" else n for n in COMMANDS])
def test_commands_print_the_same_keys_and_facts(release, stored, name):
    if (old := json.loads((release / "printed.json").read_text()).get(name)) is None:
        pytest.skip("that release had no such command")
    new = json.loads(cli(*COMMANDS[name], "--json", cwd=stored).stdout)
    assert key_paths(old) - key_paths(new) == set()
    for process in old["processes"] if name in ("status", "top") else ():
        process.pop("since_last_step_s", None)  # It grows with the age of the sample.
    for path in FACTS.get(name, ()):
        assert as_far_as(at(old, path), at(new, path)) == at(old, path), path


@pytest.mark.parametrize("removed", ["*.digest", "*.json.gz"])
def test_a_trace_and_a_digest_each_open_alone(release, stored, removed):
    for path in stored.glob(f"captures/*/{removed}"):
        path.unlink()
    old = json.loads((release / "printed.json").read_text())["report"]
    report = analyse(stored / "captures")
    assert report.problems == [] and report.history is not None
    for path in STEPS:
        assert at(report.to_dict(), path) == at(old, path), path


def test_every_kind_of_stored_stacks_opens_without_our_own_threads(release):
    processes = json.loads((release / "printed.json").read_text())["status"]["processes"]
    run = next(each["run"] for each in processes if each["step"])
    # Only some samples have a stack that was read while the GIL was held.
    frozen = ["frozen.txt"] * len(list(release.glob(f"control/stacks/{run}-rank0.frozen.txt")))
    for kind in ("asked.json", "hang.json", *frozen):
        threads = read_dump(ControlFolder(release / "control"), run, 0, kind)["threads"]
        assert [thread["training"] for thread in threads if thread["frames"]] == [True], kind


def test_a_capture_of_today_has_the_keys_that_one_had_then(release, job):
    (old,) = release.glob("captures/*")
    new = job.capture(gzip=True, cprofile=True).parent
    manifests = [json.loads((folder / "rank0.manifest").read_text()) for folder in (old, new)]
    headers = [load_trace(folder / "rank0.pt.trace.json.gz")["stepscope"] for folder in (old, new)]
    assert set(manifests[0]) <= set(manifests[1]) and set(headers[0]) <= set(headers[1])
    assert manifests[1]["cprofile"] == manifests[0]["cprofile"]


@pytest.mark.parametrize("name", ["report", "report_of_the_run"])
@pytest.mark.parametrize("removed", ["nothing", "*.json.gz"])
def test_what_was_found_first_is_still_found(release, stored, name, removed):
    for path in stored.glob(f"captures/*/{removed}"):
        path.unlink()
    old = json.loads((release / "printed.json").read_text())[name]
    new = analyse(stored / COMMANDS[name][1]).to_dict()
    assert new["problems"] == [] and not any("left out" in note for note in new["notes"])
    for first in old["findings"][:1]:
        keys = {"kind", "ranks", "where"} & first.keys()
        assert any(all(each[key] == first[key] for key in keys) for each in new["findings"])
    if old.get("run"):
        assert [new["run"][key] for key in ("steps", "median_us")] == [
            old["run"][key] for key in ("steps", "median_us")
        ]
